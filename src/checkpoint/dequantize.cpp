#include "checkpoint/dequantize.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/code_hash.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/layouts.h"
#include "checkpoint/output_config.h"
#include "checkpoint/output_folder.h"
#include "checkpoint/side_files.h"
#include "checkpoint/tiles.h"
#include "format/shard_set.h"
#include "model/tensor_locator.h"

namespace bitsmith {

namespace {

int64_t element_count(const std::vector<TensorLayout>& layout) {
  int64_t count = 0;
  for (const TensorLayout& tensor : layout) count += tensor.elements();
  return count;
}

ShardWriter create_shards(const OutputFolder& folder, const std::vector<TensorLayout>& layout) {
  int64_t bytes = 0;
  for (const TensorLayout& tensor : layout) bytes += tensor.bytes();
  folder.require_space(bytes);
  return {folder.work(), layout, {.format = "pt"}};
}

// `place_of` gives where each matrix of the stack goes.
void write_decoded(const std::vector<MatrixView>& matrices, FunctionRef<HuggingFaceLayout::Place(int64_t)> place_of,
                   const ShardWriter& shards, Backend& backend, Progress& progress) {
  const TensorInfo shape{.count = std::ssize(matrices), .rows = matrices[0].rows, .cols = matrices[0].cols};
  std::vector<RowBuffer> buffers(backend.pool().size());
  for_each_tile(shape, backend.pool(), &progress, [&](const Tile& tile, int worker) {
    const Rows values = buffers[worker].resize(tile.rows, shape.cols);
    decode_and_release(matrices[tile.expert], tile, values, backend);
    const HuggingFaceLayout::Place place = place_of(tile.expert);
    if (!write_dense_rows(shards, place.name, place.first_row + tile.first_row, values, DType::kBf16)) {
      refuse_non_finite(place.name, DType::kBf16);
    }
  });
}

void dequantize_by_table(const ModelFiles& model, const OutputFolder& folder, Backend& backend) {
  const HuggingFaceLayout names{model.config().source_prefixes};
  const auto type_of = [&](const TensorInfo& tensor) {
    return tensor.keeps_float32 && model.stored_type(tensor) == DType::kF32 ? DType::kF32 : DType::kBf16;
  };
  std::vector<TensorLayout> layout;
  for (const TensorInfo& tensor : model.tensors()) {
    std::ranges::move(names.stored(tensor, type_of(tensor)), std::back_inserter(layout));
  }
  const ShardWriter shards = create_shards(folder, layout);
  Progress progress("dequantizing", element_count(layout));
  for (const TensorInfo& tensor : model.tensors()) {
    if (names.is_rearranged(tensor)) {
      const auto fill = [&](const TensorInfo& member, int64_t expert, Rows values) {
        if (member.is_matrix()) return backend.decode(model.matrices(member)[expert], 0, values);
        std::ranges::copy(model.values(member), values.data);
      };
      names.write_rearranged(shards, model.config().layer(tensor.layer), tensor, backend.pool(), fill);
      progress.advance(tensor.parameters());
      model.release();
      continue;
    }
    if (tensor.is_matrix()) {
      write_decoded(
          model.matrices(tensor), [&](int64_t expert) { return names.place(tensor, expert); }, shards, backend,
          progress);
      model.release();
      continue;
    }
    std::vector<float> values = model.values(tensor);
    for (float& value : values) value -= tensor.offset_in_source();
    if (!write_dense_rows(shards, names.place(tensor, 0).name, 0, {values.data(), 1, std::ssize(values)},
                          type_of(tensor))) {
      refuse_non_finite(tensor.name, DType::kBf16);
    }
    progress.advance(tensor.parameters());
  }
  shards.sync();
  shards.write_index(element_count(layout));
}

void copy_stored_tensor(const StoredTensor& tensor, const ShardWriter& shards) {
  constexpr size_t kPiece = 16 << 20;
  for (size_t at = 0; at < tensor.data.size(); at += kPiece) {
    const Bytes piece = tensor.data.subspan(at, std::min(kPiece, tensor.data.size() - at));
    shards.write(tensor.name, static_cast<int64_t>(at), piece);
    release_mapped(piece);
  }
}

// Goes by the stored tensors instead of the declared ones, so that the vision tower and the MTP head come along.
void dequantize_fp8(const ModelFiles& model, const OutputFolder& folder, Backend& backend) {
  std::vector<TensorLayout> layout;
  for (const Shard& shard : model.shards().shards()) {
    for (const StoredTensor& tensor : shard.tensors) {
      const bool fp8 = tensor.type == DType::kFp8, matrix = tensor.shape.size() == 2 || tensor.shape.size() == 3;
      if (is_fp8_companion(tensor.name)) continue;
      if (tensor.type == DType::kOther || tensor.type == DType::kU8 || (fp8 && (!matrix || tensor.elements() == 0))) {
        fail(ErrorKind::kInput, "{}: tensor {} has type {} and shape {}, which cannot be converted; remove it",
             shard.path.string(), tensor.name, tensor.type_name, format_shape(tensor.shape));
      }
      layout.push_back({tensor.name, fp8 ? DType::kBf16 : tensor.type, tensor.shape});
    }
  }
  const ShardWriter shards = create_shards(folder, layout);
  TensorLocator locator(model.folder(), model.shards(), model.config_json());
  Progress progress("dequantizing", element_count(layout));
  for (const TensorLayout& entry : layout) {
    const StoredTensor& tensor = *model.shards().find(entry.name);
    if (tensor.type == DType::kFp8) {
      const int64_t rows = tensor.shape[tensor.shape.size() - 2];
      write_decoded(
          locator.take_matrices(tensor.name, tensor.shape),
          [&](int64_t expert) { return HuggingFaceLayout::Place{tensor.name, expert * rows}; }, shards, backend,
          progress);
    } else {
      copy_stored_tensor(tensor, shards);
      progress.advance(tensor.elements());
    }
    model.release();
  }
  shards.sync();
  shards.write_index(element_count(layout));
}

}  // namespace

void dequantize_model(const ModelFiles& model, const fs::path& output, bool overwrite, Backend& backend) {
  const bool fp8 = std::ranges::any_of(model.tensors(),
                                       [&](const auto& tensor) { return model.stored_type(tensor) == DType::kFp8; });
  OutputFolder folder(output, Inputs().add_model(model.folder()), overwrite);
  folder.check_names(names_made_from(model.folder(), fp8));
  if (folder.finish_earlier_run(fmt::format("dequantize {} {}", code_hash(), model_identity(model.folder())))) return;
  folder.clear();
  if (!fp8 && model.config().vision) warn("the vision tower is left out; only an FP8 source's is carried over");
  fp8 ? dequantize_fp8(model, folder, backend) : dequantize_by_table(model, folder, backend);
  copy_side_files(model.folder(), folder.work(), fp8);
  write_json(folder.work() / "config.json", dense_config(model.config_json(), DType::kBf16, fp8));
  folder.commit();
}

}  // namespace bitsmith
