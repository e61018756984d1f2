#include "checkpoint/layouts.h"

#include <algorithm>

#include "base/error.h"
#include "base/scalar.h"
#include "checkpoint/output_checks.h"
#include "model/tensor_locator.h"

namespace bitsmith {

namespace {

// Not finite means that every exponent bit is set.
bool all_finite(DType type, Bytes stored) {
  const int size = dtype_bytes(type);
  const uint16_t exponent = type == DType::kF16 ? 0x7C00 : 0x7F80;
  for (size_t end = size; end <= stored.size(); end += size) {
    if ((load_unaligned<uint16_t>(stored.data() + end - 2) & exponent) == exponent) return false;
  }
  return true;
}

}  // namespace

std::string mlx_stored_name(const TensorInfo& tensor) {
  return tensor.is_matrix() ? tensor.name + ".weight" : tensor.name;
}

std::vector<std::string> module_names(const TensorChoice& choice) {
  if (choice.repeated_as.empty()) return {choice.tensor.name};
  return {choice.tensor.name, choice.repeated_as};
}

std::vector<TensorLayout> mlx_layout(const Blueprint& blueprint) {
  std::vector<TensorLayout> layout;
  for (const TensorChoice& choice : blueprint.tensors) {
    const TensorInfo& tensor = choice.tensor;
    const auto shape = [&](int64_t cols) -> Shape {
      if (tensor.kind == TensorKind::kStack) return {tensor.count, tensor.rows, cols};
      if (tensor.kind == TensorKind::kConvolution) return {tensor.rows, cols, 1};
      return tensor.kind == TensorKind::kVector ? Shape{cols} : Shape{tensor.rows, cols};
    };
    if (tensor.copied) {
      layout.push_back({mlx_stored_name(tensor), DType::kU32, shape(tensor.cols * kMxfp4->bits / 32)});
      layout.push_back({tensor.name + ".scales", DType::kU8, shape(tensor.cols / kMxfp4->group)});
      continue;
    }
    if (!choice.spec) {
      layout.push_back({mlx_stored_name(tensor), choice.type, shape(tensor.cols)});
      continue;
    }
    for (const std::string& module : module_names(choice)) {
      layout.push_back({module + ".weight", DType::kU32, shape(tensor.cols * choice.spec->bits / 32)});
      for (const char* part : {".scales", ".biases"}) {
        layout.push_back({module + part, choice.type, shape(tensor.cols / choice.spec->group)});
      }
    }
  }
  return layout;
}

ShardWriter create_shards(const fs::path& folder, const std::vector<TensorLayout>& layout, const std::string& format) {
  int64_t bytes = 0;
  for (const TensorLayout& tensor : layout) bytes += tensor.bytes();
  require_space(folder, bytes);
  return {folder, layout, {.format = format}};
}

void write_affine_rows(const ShardWriter& shards, const std::string& module, int64_t row, const AffineMatrix& rows) {
  const auto write = [&](const char* part, Bytes data) {
    shards.write(module + part, row * (std::ssize(data) / rows.rows), data);
  };
  write(".weight", rows.codes);
  write(".scales", rows.scales);
  write(".biases", rows.biases);
}

void write_mxfp4_rows(const ShardWriter& shards, const TensorInfo& tensor, int64_t row, const MatrixView& rows) {
  std::vector<uint8_t> codes, scales;
  for (int64_t r = 0; r < rows.rows; ++r) {
    const auto one = std::get<SmallFloats>(rows.slice_rows(r, 1).data);
    codes.insert(codes.end(), one.codes.begin(), one.codes.end());
    scales.insert(scales.end(), one.scales.begin(), one.scales.end());
  }
  shards.write(tensor.name + ".weight", row * (std::ssize(codes) / rows.rows), codes);
  shards.write(tensor.name + ".scales", row * (std::ssize(scales) / rows.rows), scales);
}

bool write_dense_rows(const ShardWriter& shards, const std::string& name, int64_t row, ConstRows rows, DType type) {
  const int64_t row_bytes = rows.cols * dtype_bytes(type);
  std::vector<uint8_t> stored(rows.rows * row_bytes);
  for (int64_t r = 0; r < rows.rows; ++r) encode_floats(type, rows.row(r), &stored[r * row_bytes]);
  if (!all_finite(type, stored)) return false;
  shards.write(name, row * row_bytes, stored);
  return true;
}

void refuse_non_finite(std::string_view tensor, DType type) {
  fail(ErrorKind::kInput, "tensor {} holds a NaN or an infinity{}; fetch the source again{}", tensor,
       type == DType::kF16 ? ", or a value too large for float16" : "",
       type == DType::kF16 ? ", or pass --dtype bfloat16" : "");
}

std::vector<TensorLayout> HuggingFaceLayout::stored(const TensorInfo& tensor, DType type) const {
  const std::string name = place(tensor, 0).name;
  if (const SourceName source = source_of(tensor); source.packing != Packing::kRows) {
    if (source.part > 0 || source.first > 0) return {};
    return {{name, type, rearranged_shape(tensor, source)}};
  }
  if (tensor.kind == TensorKind::kConvolution) return {{name, type, {tensor.rows, 1, tensor.cols}}};
  if (!tensor.is_matrix()) return {{name, tensor.integers.empty() ? type : DType::kI64, {tensor.cols}}};
  if (const SourceName source = source_of(tensor); !source.by_expert()) {
    if (source.part > 0) return {};
    Shape shape{source.parts * tensor.rows, tensor.cols};
    if (tensor.kind == TensorKind::kStack) shape.insert(shape.begin(), tensor.count);
    return {{name, type, shape}};
  }
  std::vector<TensorLayout> layout;
  for (int64_t expert = 0; expert < tensor.count; ++expert) {
    layout.push_back({place(tensor, expert).name, type, {tensor.rows, tensor.cols}});
  }
  return layout;
}

SourceName HuggingFaceLayout::source_of(const TensorInfo& tensor) const {
  if (tensor.sources.empty()) return {tensor.is_matrix() ? tensor.path() + ".weight" : tensor.path()};
  const auto numbered = std::ranges::find_if(tensor.sources, &SourceName::by_expert);
  return by_expert && numbered != tensor.sources.end() ? *numbered : tensor.sources.front();
}

HuggingFaceLayout::Place HuggingFaceLayout::place(const TensorInfo& tensor, int64_t expert) const {
  const SourceName source = source_of(tensor);
  const int64_t matrix = source.by_expert() ? 0 : expert * source.parts + source.part;
  return {source_name(tensor, source, prefixes, expert), matrix * tensor.rows};
}

void HuggingFaceLayout::write_rearranged(const ShardWriter& shards, const Layer& layer, const TensorInfo& tensor,
                                         ThreadPool& pool,
                                         FunctionRef<void(const TensorInfo&, int64_t, Rows)> fill) const {
  const std::vector<TensorLayout> layout = stored(tensor, DType::kBf16);
  if (layout.empty()) return;
  const int64_t size = layout[0].elements() / tensor.count, width = layout[0].shape.back();
  pool.parallel_for(tensor.count, [&](int64_t expert, int) {
    std::vector<float> whole(size);
    RowBuffer values;
    for (const TensorInfo& member : layer.tensors) {
      const SourceName source = source_of(member);
      if (source.name != source_of(tensor).name) continue;
      fill(member, expert, values.resize(member.rows, member.cols));
      // Vectors alternate inside their rows, and are not transposed.
      const bool transposed = member.is_matrix() && source.packing != Packing::kHeadRows;
      const bool in_runs = source.packing == Packing::kColumns;
      const int64_t row_step = in_runs      ? 1
                               : transposed ? source.parts
                                            : width,
                    col_step = transposed ? width : source.parts;
      for (int64_t r = 0; r < member.rows; ++r) {
        float* first = &whole[source.first * width + source.part * (in_runs ? member.rows : 1) + r * row_step];
        for (int64_t c = 0; c < member.cols; ++c) first[c * col_step] = values[r][c];
      }
    }
    if (!write_dense_rows(shards, layout[0].name, expert, {whole.data(), 1, size}, DType::kBf16)) {
      refuse_non_finite(layout[0].name, DType::kBf16);
    }
  });
}

}  // namespace bitsmith
