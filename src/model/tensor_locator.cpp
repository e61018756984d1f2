#include "model/tensor_locator.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "format/affine.h"

namespace bitsmith {

namespace {

void refuse_other_modes(const Json& settings, std::string_view folder) {
  if (!settings.is_object()) return;
  const auto mode = settings.find("mode");
  if (mode != settings.end() && *mode != "affine") {
    fail(ErrorKind::kInput, "{} is quantized in MLX's {} mode; only affine is read, so start from the model's source",
         folder, dump_json(*mode));
  }
  for (const Json& entry : settings) refuse_other_modes(entry, folder);
}

// Zeros if the model is not FP8.
std::pair<int, int> fp8_block_size(const Json& config, std::string_view folder) {
  const Json& holder = config.contains("quantization_config") ? config : text_fields(config);
  const auto settings = holder.find("quantization_config");
  if (settings == holder.end() || !settings->contains("quant_method") || config.contains("quantization")) return {0, 0};
  if ((*settings)["quant_method"] != "fp8") {
    fail(ErrorKind::kInput, "{} is quantized with {}, which is not read; use the model's BF16, F16, F32 or FP8 release",
         folder, dump_json((*settings)["quant_method"]));
  }
  const auto size = settings->find("weight_block_size");
  const auto is_side = [](const Json& side) { return side.is_number_integer() && side >= 1 && side <= 1 << 20; };
  if (size == settings->end() || !size->is_array() || size->size() != 2 || !is_side((*size)[0]) ||
      !is_side((*size)[1])) {
    return {0, 0};
  }
  return {(*size)[0].get<int>(), (*size)[1].get<int>()};
}

NamePrefixes find_prefixes(const ShardSet& shards, std::string_view folder) {
  for (const std::string body : {"model.language_model.", "language_model.model.", "model."}) {
    if (!shards.find(body + "embed_tokens.weight") && !shards.find(body + "norm.weight")) continue;
    const bool nested = body.starts_with("language_model.") && !shards.find("lm_head.weight");
    return {body, nested ? "language_model." : ""};
  }
  const std::vector<StoredTensor>& first = shards.shards().front().tensors;
  fail(ErrorKind::kInput,
       "{} has no embed_tokens.weight under the prefix model., model.language_model. or language_model.model. "
       "(it starts with {}); save the model with its usual names",
       folder, first.empty() ? "an empty file" : first.front().name);
}

std::vector<MatrixView> split_stack(const MatrixView& all, int64_t rows) {
  std::vector<MatrixView> views;
  for (int64_t first = 0; first < all.rows; first += rows) views.push_back(all.slice_rows(first, rows));
  return views;
}

int64_t stacked_rows(const Shape& shape) { return shape.size() == 3 ? shape[0] * shape[1] : shape[0]; }

Shape with_last_size(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

}  // namespace

TensorLocator::TensorLocator(const fs::path& folder, const ShardSet& shards, const Json& config)
    : folder_(folder.string()), shards_(shards) {
  if (config.contains("quantization")) refuse_other_modes(config["quantization"], folder_);
  std::tie(block_rows_, block_cols_) = fp8_block_size(config, folder_);
  prefixes_ = find_prefixes(shards, folder_);
}

const StoredTensor& TensorLocator::take(const std::string& name, const std::string& needed_by) {
  const StoredTensor* tensor = shards_.find(name);
  if (!tensor && !needed_by.empty()) {
    fail(ErrorKind::kInput, "{}: tensor {} lacks its {}; fetch the model again", folder_, needed_by, name);
  }
  if (!tensor) {
    fail(ErrorKind::kInput, "{}: tensor {} is missing; {}", folder_, name,
         name.ends_with("lm_head.weight")
             ? "if the embedding serves as the head, set tie_word_embeddings in config.json"
             : "fetch the model again, or correct its config.json");
  }
  located_.insert(tensor->name);
  return *tensor;
}

void TensorLocator::check_shape(const StoredTensor& tensor, const Shape& shape) const {
  if (tensor.shape == shape) return;
  fail(ErrorKind::kInput, "{}: tensor {} has shape {}, but config.json implies {}; use the model's own config.json",
       folder_, tensor.name, format_shape(tensor.shape), format_shape(shape));
}

Dense TensorLocator::take_floats(const std::string& name, const Shape& shape, const std::string& needed_by) {
  const StoredTensor& tensor = take(name, needed_by);
  if (tensor.type != DType::kBf16 && tensor.type != DType::kF16 && tensor.type != DType::kF32) {
    fail(ErrorKind::kInput, "{}: tensor {} has type {}, which is not read; use a BF16, F16, F32 or FP8 (e4m3) release",
         folder_, name, tensor.type_name);
  }
  check_shape(tensor, shape);
  return {tensor.type, tensor.data};
}

std::vector<MatrixView> TensorLocator::take_fp8(const StoredTensor& codes, const Shape& shape) {
  check_shape(codes, shape);
  if (block_rows_ == 0) {
    fail(ErrorKind::kInput,
         "{}: tensor {} is FP8, but config.json has no valid quantization_config.weight_block_size; "
         "only FP8 with block scales is read",
         folder_, codes.name);
  }
  const int64_t rows = shape[shape.size() - 2], cols = shape.back(), count = stacked_rows(shape) / rows;
  Shape blocks = with_last_size(shape, ceil_div(cols, block_cols_));
  blocks[shape.size() - 2] = ceil_div(rows, block_rows_);
  const Dense scales = take_floats(codes.name + "_scale_inv", blocks, codes.name);
  const int64_t scale_bytes = std::ssize(scales.values) / count;
  std::vector<MatrixView> views;
  for (int64_t i = 0; i < count; ++i) {
    views.push_back({rows, cols,
                     Fp8Block{block_rows_, block_cols_, 0, codes.data.subspan(i * rows * cols, rows * cols),
                              Dense{scales.type, scales.values.subspan(i * scale_bytes, scale_bytes)}}});
  }
  return views;
}

// With the width known, the shapes settle the bits and the group size.
MatrixView TensorLocator::take_affine(const StoredTensor& codes, const Shape& shape) {
  const std::string path = codes.name.substr(0, codes.name.rfind('.'));
  const StoredTensor& stored_scales = take(path + ".scales", codes.name);
  const int64_t cols = shape.back();
  AffineSpec spec{0, 0};
  for (const int bits : kAffineBits) {
    if (codes.shape == with_last_size(shape, cols * bits / 32)) spec.bits = bits;
  }
  for (const int group : kAffineGroups) {
    if (cols % group == 0 && stored_scales.shape == with_last_size(shape, cols / group)) spec.group = group;
  }
  if (spec.bits == 0 || spec.group == 0) {
    fail(ErrorKind::kInput,
         "{}: tensor {} has shape {} and scales {}, which fit no MLX bits and group size for {}; "
         "use the model's own config.json",
         folder_, codes.name, format_shape(codes.shape), format_shape(stored_scales.shape), format_shape(shape));
  }
  const Dense scales = take_floats(path + ".scales", stored_scales.shape);
  const Dense biases = take_floats(path + ".biases", stored_scales.shape, codes.name);
  if (scales.type != biases.type) {
    fail(ErrorKind::kInput, "{}: the scales and biases of {} differ in type; quantize the model again", folder_, path);
  }
  return {stacked_rows(shape), cols, Affine{spec, codes.data, scales, biases}};
}

std::vector<MatrixView> TensorLocator::take_matrices(const std::string& name, const Shape& shape) {
  const StoredTensor& stored = take(name);
  if (stored.type == DType::kFp8) return take_fp8(stored, shape);
  return split_stack(stored.type == DType::kU32
                         ? take_affine(stored, shape)
                         : MatrixView{stacked_rows(shape), shape.back(), take_floats(name, shape)},
                     shape[shape.size() - 2]);
}

std::vector<MatrixView> TensorLocator::take_experts(const TensorInfo& tensor, const std::string& path) {
  if (shards_.find(path + ".weight")) return take_matrices(path + ".weight", {tensor.count, tensor.rows, tensor.cols});
  std::vector<MatrixView> views;
  if (const std::string fused = fused_experts_name(path); shards_.find(fused)) {
    const int64_t parts = tensor.role == Role::kExpertDown ? 1 : 2;
    views = take_matrices(fused, {tensor.count, parts * tensor.rows, tensor.cols});
    for (MatrixView& view : views)
      view = view.slice_rows(tensor.role == Role::kExpertUp ? tensor.rows : 0, tensor.rows);
    return views;
  }
  for (int64_t expert = 0; expert < tensor.count; ++expert) {
    views.push_back(take_matrices(expert_path(path, expert) + ".weight", {tensor.rows, tensor.cols}).front());
  }
  return views;
}

std::vector<MatrixView> TensorLocator::locate(const TensorInfo& tensor) {
  const std::string name = prefixed_name(tensor, prefixes_);
  if (is_expert_stack(tensor.role)) return take_experts(tensor, name);
  if (is_matrix(tensor.role)) return take_matrices(name + ".weight", {tensor.rows, tensor.cols});
  Shape shape = {tensor.cols};
  if (tensor.role == Role::kDeltaConv) {
    shape = {tensor.rows, tensor.cols, 1};
    if (take(name).shape != shape) std::swap(shape[1], shape[2]);
  }
  return {{tensor.rows, tensor.cols, take_floats(name, shape)}};
}

}  // namespace bitsmith
