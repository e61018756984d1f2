#include "checkpoint/stream.h"

#include <algorithm>

#include "checkpoint/tiles.h"
#include "model/memory_model.h"
#include "quant/error_sums.h"

namespace bitsmith {

namespace {

struct TileBuffers {
  RowBuffer exact, rounded;
};

Quantized quantize_tile(const TensorChoice& choice, AffineSpec spec, DType source_type, TileBuffers& buffers,
                        Backend& backend) {
  const ConstRows exact = buffers.exact.view();
  const bool as_mlx_does = choice.method == Method::kRtn || choice.method == Method::kClip;
  if (!as_mlx_does || source_type == choice.type) return quantize_matrix(exact, spec, choice.type, choice.method);
  // MLX sees the weights after a cast to the model's type. The error still counts from the source's own values.
  const Rows rounded = buffers.rounded.resize(exact.rows, exact.cols);
  round_rows(exact, choice.type, rounded);
  Quantized result = quantize_matrix(rounded, spec, choice.type, choice.method);
  if (!result.sums.finite()) return result;
  backend.decode(result.matrix.view(), 0, rounded);
  result.sums = compare_rows(exact, rounded);
  return result;
}

}  // namespace

void write_tensor(const TensorChoice& choice, ModelWriter& writer, Backend& backend, Progress* progress) {
  const TensorInfo& tensor = choice.tensor;
  const ModelFiles& source = writer.source();
  if (!tensor.is_matrix()) {
    std::vector<float> values = source.values(tensor);
    for (float& value : values) value -= tensor.offset_in_mlx();
    const ConstRows rows(values.data(), tensor.rows, tensor.cols);
    tensor.integers.empty() ? writer.write(tensor, 0, 0, rows)
                            : writer.copy(tensor, 0, 0, source.matrices(tensor).front(), rows);
    if (progress) progress->advance(tensor.parameters());
    return;
  }
  const std::vector<MatrixView> matrices = source.matrices(tensor);
  const DType source_type = source.stored_type(tensor);
  std::vector<TileBuffers> buffers(backend.pool().size());
  for_each_tile(tensor, backend.pool(), progress, [&](const Tile& tile, int worker) {
    const Rows values = buffers[worker].exact.resize(tile.rows, tensor.cols);
    const auto* dense = std::get_if<Dense>(&matrices[tile.expert].data);
    if (tensor.copied || (!choice.spec && dense != nullptr && dense->type == choice.type)) {
      const MatrixView stored = matrices[tile.expert].slice_rows(tile.first_row, tile.rows);
      backend.decode(stored, 0, values);
      writer.copy(tensor, tile.expert, tile.first_row, stored, values);
      return release_mapped(stored);
    }
    decode_and_release(matrices[tile.expert], tile, values, backend);
    if (choice.spec) {
      writer.write(tensor, tile.expert, tile.first_row,
                   quantize_tile(choice, *choice.spec, source_type, buffers[worker], backend));
    } else {
      writer.write(tensor, tile.expert, tile.first_row, values);
    }
  });
  source.release();
}

void write_all_tensors(ModelWriter& writer, Backend& backend) {
  const std::vector<TensorChoice>& choices = writer.blueprint().tensors;
  int64_t done = 0;
  for (const TensorChoice& choice : choices)
    done += writer.is_committed(choice.tensor) ? choice.tensor.parameters() : 0;
  Progress progress("quantizing", writer.blueprint().parameters(), done);
  for (size_t i = 0; i < choices.size(); ++i) {
    if (writer.is_committed(choices[i].tensor)) continue;
    write_tensor(choices[i], writer, backend, &progress);
    if (i + 1 == choices.size() || choices[i + 1].tensor.layer != choices[i].tensor.layer) writer.commit();
  }
}

int64_t estimate_stream_memory(const ModelFiles& source, int threads) {
  // Each thread holds a tile as mapped, as floats, as rounded floats and as codes.
  constexpr int64_t kPerTileValue = 16;
  int64_t largest_tile = 0;
  for (const TensorInfo& tensor : source.tensors())
    largest_tile = std::max(largest_tile, tile_rows(tensor) * tensor.cols);
  return MemoryModel(source).opening + kPerTileValue * largest_tile * threads;
}

}  // namespace bitsmith
