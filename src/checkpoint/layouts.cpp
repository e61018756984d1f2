#include "checkpoint/layouts.h"

#include "base/error.h"
#include "base/scalar.h"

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
  return is_matrix(tensor.role) ? tensor.name + ".weight" : tensor.name;
}

std::vector<TensorLayout> mlx_layout(const Blueprint& blueprint) {
  std::vector<TensorLayout> layout;
  for (const TensorChoice& choice : blueprint.tensors) {
    const TensorInfo& tensor = choice.tensor;
    const auto shape = [&](int64_t cols) -> Shape {
      if (is_expert_stack(tensor.role)) return {tensor.count, tensor.rows, cols};
      if (tensor.role == Role::kDeltaConv) return {tensor.rows, cols, 1};
      return is_matrix(tensor.role) ? Shape{tensor.rows, cols} : Shape{cols};
    };
    if (!choice.spec) {
      layout.push_back({mlx_stored_name(tensor), choice.type, shape(tensor.cols)});
      continue;
    }
    layout.push_back({mlx_stored_name(tensor), DType::kU32, shape(tensor.cols * choice.spec->bits / 32)});
    for (const char* part : {".scales", ".biases"}) {
      layout.push_back({tensor.name + part, choice.type, shape(tensor.cols / choice.spec->group)});
    }
  }
  return layout;
}

void write_affine_rows(const ShardWriter& shards, const TensorInfo& tensor, int64_t row, const AffineMatrix& rows) {
  const auto write = [&](const char* part, Bytes data) {
    shards.write(tensor.name + part, row * (std::ssize(data) / rows.rows), data);
  };
  write(".weight", rows.codes);
  write(".scales", rows.scales);
  write(".biases", rows.biases);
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
  if (tensor.role == Role::kDeltaConv) return {{name, type, {tensor.rows, 1, tensor.cols}}};
  if (!is_matrix(tensor.role)) return {{name, type, {tensor.cols}}};
  if (is_expert_stack(tensor.role) && fuse_experts) {
    if (tensor.role == Role::kExpertUp) return {};
    return {{name, type, {tensor.count, tensor.rows * (tensor.role == Role::kExpertGate ? 2 : 1), tensor.cols}}};
  }
  std::vector<TensorLayout> layout;
  for (int64_t expert = 0; expert < tensor.count; ++expert) {
    layout.push_back({place(tensor, expert).name, type, {tensor.rows, tensor.cols}});
  }
  return layout;
}

HuggingFaceLayout::Place HuggingFaceLayout::place(const TensorInfo& tensor, int64_t expert) const {
  const std::string path = prefixed_name(tensor, prefixes);
  if (!is_expert_stack(tensor.role)) return {is_matrix(tensor.role) ? path + ".weight" : path};
  if (!fuse_experts) return {expert_path(path, expert) + ".weight"};
  const int64_t matrix =
      tensor.role == Role::kExpertDown ? expert : 2 * expert + (tensor.role == Role::kExpertUp ? 1 : 0);
  return {fused_experts_name(path), matrix * tensor.rows};
}

}  // namespace bitsmith
