#include "model/tensor_locator.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "families/config_fields.h"
#include "format/affine.h"
#include "model/adapters.h"

namespace bitsmith {

namespace {

void refuse_unknown_modes(const Json& settings, std::string_view folder) {
  if (!settings.is_object()) return;
  const auto mode = settings.find("mode");
  const auto is_named = [&](const FloatMode& known) { return *mode == std::string(known.name); };
  if (mode != settings.end() && *mode != "affine" && std::ranges::none_of(kFloatModes, is_named)) {
    fail(ErrorKind::kInput, "{} is quantized in MLX's {} mode, which is not read; use the model's source", folder,
         dump_json(*mode));
  }
  for (const Json& entry : settings) refuse_unknown_modes(entry, folder);
}

// What comes before the first of `endings` that is stored under wrappers alone.
std::optional<std::string> find_prefix(const ShardSet& shards, std::initializer_list<std::string_view> endings) {
  for (const std::string_view ending : endings) {
    for (const StoredTensor* tensor : shards.tensors()) {
      if (!tensor->name.ends_with(ending)) continue;
      const std::string prefix = tensor->name.substr(0, tensor->name.size() - ending.size());
      if (without_wrappers(prefix).empty()) return prefix;
    }
  }
  return {};
}

NamePrefixes find_prefixes(const fs::path& folder, const ShardSet& shards) {
  check_for_adapter_tensors(folder, shards);
  if (const auto body = find_prefix(shards, {"embed_tokens.weight", "norm.weight", "norm_f.weight"})) {
    const char* usual_head = body->starts_with("language_model.") ? "language_model." : "";
    return {*body,
            find_prefix(shards, {"lm_head.weight", "lm_head.qweight", "lm_head.weight_packed"}).value_or(usual_head)};
  }
  // The head has no prefix, so it is a poor example.
  const auto& all = shards.tensors();
  const auto example =
      std::ranges::find_if(all, [](const StoredTensor* tensor) { return !tensor->name.starts_with("lm_head."); });
  fail(ErrorKind::kInput,
       "{} has no embed_tokens.weight under the prefix model., model.language_model. or language_model.model. "
       "(it has {}); save the model with its usual names",
       folder.string(), example == all.end() ? "no layers" : (*example)->name);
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

std::string source_name(const TensorInfo& tensor, const SourceName& source, const NamePrefixes& prefixes,
                        int64_t expert) {
  return prefixes.name_of(tensor, fmt::format(fmt::runtime(source.name), expert));
}

Bytes integer_bytes(const TensorInfo& tensor) {
  return {reinterpret_cast<const uint8_t*>(tensor.integers.data()), tensor.integers.size() * sizeof(int64_t)};
}

Shape rearranged_shape(const TensorInfo& tensor, const SourceName& source) {
  if (!tensor.is_matrix()) return {tensor.rows, source.parts * tensor.cols};
  if (source.by_columns()) return {tensor.count, tensor.cols, source.parts * tensor.rows};
  return {tensor.count * source.period, source.packing == Packing::kHeadRows ? tensor.cols : tensor.rows};
}

MatrixView part_of_stored(const TensorInfo& tensor, const SourceName& source, MatrixView stored) {
  if (source.packing == Packing::kRows) return stored.slice_rows(source.part * tensor.rows, tensor.rows);
  if (source.packing == Packing::kColumns)
    return stored.transposed(0, 1).slice_rows(source.part * tensor.rows, tensor.rows);
  if (source.packing == Packing::kHeadRows) return stored.slice_rows(source.first, tensor.rows);
  if (source.packing == Packing::kHeadColumns) stored = stored.slice_rows(source.first, tensor.cols);
  return stored.transposed(source.part, source.parts);
}

TensorLocator::TensorLocator(const fs::path& folder, const ShardSet& shards, const Json& config)
    : TensorLocator(folder, shards, config, find_prefixes(folder, shards)) {}

TensorLocator::TensorLocator(const fs::path& folder, const ShardSet& shards, const Json& config, NamePrefixes prefixes)
    : folder_(folder.string()),
      shards_(shards),
      config_(config),
      prefixes_(std::move(prefixes)),
      block_sizes_(fp8_block_sizes(config)) {}

void TensorLocator::refuse_quantized(const std::string& evidence) const {
  std::string method;
  for (const Json* holder : {&config_, &text_fields(config_)}) {
    const Json::json_pointer place("/quantization_config/quant_method");
    if (holder->contains(place)) method = fmt::format(" (it is quantized with {})", dump_json((*holder)[place]));
  }
  fail(ErrorKind::kInput,
       "{}: tensor {}, which is not read{}; use the model's BF16, F16, F32, FP8 (e4m3), GPTQ, AWQ or "
       "compressed-tensors int release",
       folder_, evidence, method);
}

// bitsandbytes, ModelOpt and others keep more beside a weight, without which it means nothing.
void TensorLocator::refuse_if_packed(const std::string& name) const {
  const std::string path = name.substr(0, name.rfind('.'));
  for (const char* part : {".weight.absmax", ".SCB", ".weight_scale_2", ".weight_global_scale", ".pre_quant_scale"}) {
    if (shards_.find(path + part)) refuse_quantized(path + part + " is part of a packed form");
  }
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
  if (!is_float(tensor.type)) {
    refuse_quantized(fmt::format("{} has type {}", name, tensor.type_name));
  }
  check_shape(tensor, shape);
  return {tensor.type, tensor.data};
}

std::vector<MatrixView> TensorLocator::take_fp8(const StoredTensor& codes, const Shape& shape) {
  check_shape(codes, shape);
  const StoredTensor* scales = find_fp8_scales(shards_, codes.name);
  if (!scales) {
    fail(ErrorKind::kInput, "{0}: tensor {1} is FP8 and lacks its {1}_scale_inv or {1}_scale; fetch the model again",
         folder_, codes.name);
  }
  if (!is_float(scales->type)) refuse_quantized(scales->name + " holds scales of type " + scales->type_name);
  take_floats(scales->name, scales->shape);
  const StoredTensor* zeros = shards_.find(codes.name + "_zero_point");
  if (zeros && std::ranges::any_of(zeros->data, [](uint8_t byte) { return byte != 0; })) {
    refuse_quantized(zeros->name + " makes the FP8 codes asymmetric");
  }
  std::vector<MatrixView> views = fp8_matrices(codes, *scales, block_sizes_);
  if (views.empty()) {
    fail(ErrorKind::kInput,
         "{}: tensor {} has shape {}, which gives {} no scale for each row, matrix or block of config.json's "
         "weight_block_size; use the model's own config.json",
         folder_, scales->name, format_shape(scales->shape), format_shape(shape));
  }
  return views;
}

// The shapes settle the mode, as no two have the same bits and group size.
std::vector<MatrixView> TensorLocator::take_small_floats(const StoredTensor& codes, const Shape& shape) {
  const std::string path = codes.name.substr(0, codes.name.rfind('.'));
  const StoredTensor& scales = take(path + ".scales");
  const int64_t cols = shape.back();
  const FloatMode* mode = std::ranges::find_if(kFloatModes, [&](const FloatMode& known) {
    return cols % known.group == 0 && codes.shape == with_last_size(shape, cols * known.bits / 32) &&
           scales.shape == with_last_size(shape, cols / known.group);
  });
  if (mode == std::end(kFloatModes)) {
    fail(ErrorKind::kInput,
         "{}: tensor {} has shape {} and byte scales {}, which fit none of mxfp4, nvfp4 and mxfp8 for {}; "
         "use the model's own config.json",
         folder_, codes.name, format_shape(codes.shape), format_shape(scales.shape), format_shape(shape));
  }
  std::vector<MatrixView> views =
      split_stack({stacked_rows(shape), cols, SmallFloats{mode, codes.data, scales.data}}, shape[shape.size() - 2]);
  if (const StoredTensor* global = shards_.find(path + ".global_scale")) {
    const Shape one_each = views.size() == 1 && global->shape.empty() ? Shape{} : Shape{std::ssize(views)};
    const Dense stored = take_floats(global->name, one_each);
    std::vector<float> largest(views.size());
    decode_floats(stored.type, stored.values.data(), largest);
    for (size_t i = 0; i < views.size(); ++i)
      std::get<SmallFloats>(views[i].data).multiplier = largest[i] / kNvfp4Range;
  }
  return views;
}

const PackedRelease& TensorLocator::packed_release() {
  return packed_ ? *packed_ : packed_.emplace(folder_, shards_, config_);
}

TensorLayout TensorLocator::unpacked(const StoredTensor& stored) {
  if (!holds_packed_codes(stored)) return {stored.name, stored.type, stored.shape};

  TensorLayout layout{unpacked_name(stored), stored.type, packed_release().shape_of(stored)};
  if (layout.shape.size() != 2 || layout.elements() == 0) refuse_quantized(stored.name + " is no packed matrix");
  return layout;
}

MatrixView TensorLocator::take_packed(const StoredTensor& codes, const Shape& shape) {
  const bool is_integer = codes.type == DType::kI32 || codes.type == DType::kI8;
  if (shape.size() != 2 || !is_integer)
    refuse_quantized(
        fmt::format("{} has type {} and shape {}", codes.name, codes.type_name, format_shape(codes.shape)));

  const PackedRelease::Matrix matrix = packed_release().read(codes, shape[0], shape[1]);
  for (const StoredTensor* part : matrix.parts) located_.insert(part->name);
  return matrix.view;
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
  refuse_if_packed(name);
  if (const StoredTensor* codes = find_weight(shards_, name); codes && holds_packed_codes(*codes))
    return {take_packed(*codes, shape)};
  const StoredTensor& stored = take(name);
  if (stored.type == DType::kFp8) return take_fp8(stored, shape);
  if (stored.type == DType::kU32) {
    if (config_.contains("quantization")) refuse_unknown_modes(config_["quantization"], folder_);
    const StoredTensor* scales = shards_.find(name.substr(0, name.rfind('.')) + ".scales");
    if (scales && scales->type == DType::kU8) return take_small_floats(stored, shape);
  }
  return split_stack(stored.type == DType::kU32
                         ? take_affine(stored, shape)
                         : MatrixView{stacked_rows(shape), shape.back(), take_floats(name, shape)},
                     shape[shape.size() - 2]);
}

// MLX's own name if that is stored, else the first of the source's that is. If none is, it is the one that errors name.
SourceName TensorLocator::choose_name(const TensorInfo& tensor) const {
  if (tensor.sources.empty() || has(tensor)) return {tensor.path() + (tensor.is_matrix() ? ".weight" : "")};
  for (const SourceName& source : tensor.sources) {
    const StoredTensor* stored = find_weight(shards_, source_name(tensor, source, prefixes_, 0));
    // A later source has the same name, and is not transposed.
    if (stored && (source.packing != Packing::kColumns || stored->shape == rearranged_shape(tensor, source)))
      return source;
  }
  const auto by_expert = std::ranges::find_if(tensor.sources, &SourceName::by_expert);
  return by_expert != tensor.sources.end() ? *by_expert : tensor.sources.front();
}

Located TensorLocator::locate_values(const TensorInfo& tensor, const SourceName& source) {
  const StoredTensor& stored = take(source_name(tensor, source, prefixes_, 0));
  Shape shape = {tensor.cols};
  if (!tensor.integers.empty()) {
    if (stored.type != DType::kI64 || !std::ranges::equal(stored.data, integer_bytes(tensor))) {
      fail(ErrorKind::kInput, "{}: tensor {} is not what config.json implies; use the model's own config.json", folder_,
           stored.name);
    }
    return {{{1, tensor.cols, Dense{stored.type, stored.data}}}, {&stored}};
  }
  if (tensor.kind == TensorKind::kVectors) shape = {tensor.rows, source.parts * tensor.cols};
  if (tensor.kind == TensorKind::kConvolution) {
    shape = {tensor.rows, tensor.cols, 1};
    if (stored.shape != shape) std::swap(shape[1], shape[2]);
  }
  const Dense values = take_floats(stored.name, shape);
  if (source.parts == 1) return {{{tensor.rows, tensor.cols, values}}, {&stored}};
  return {{MatrixView{tensor.parameters(), source.parts, values}.transposed(source.part, source.parts)}, {&stored}};
}

std::vector<MatrixView> TensorLocator::take_alternate_mxfp4(const TensorInfo& stack, const SourceName& source) {
  const StoredTensor& codes = take(source_name(stack, source, prefixes_, 0));
  const StoredTensor& scales = take(codes.name.substr(0, codes.name.rfind('_')) + "_scales", codes.name);
  for (const StoredTensor* part : {&codes, &scales}) {
    if (part->type != DType::kU8) refuse_quantized(fmt::format("{} has type {}", part->name, part->type_name));
  }
  const int64_t groups = stack.cols % kMxfp4->group == 0 ? stack.cols / kMxfp4->group : -1, bytes = kMxfp4->group / 2;
  check_shape(codes, {stack.count, source.parts * stack.rows, groups, bytes});
  check_shape(scales, {stack.count, source.parts * stack.rows, groups});
  const SmallFloats all{kMxfp4, codes.data.subspan(source.part * groups * bytes),
                        scales.data.subspan(source.part * groups), 1, source.parts};
  return split_stack({stack.count * stack.rows, stack.cols, all}, stack.rows);
}

std::vector<MatrixView> TensorLocator::take_rearranged(const TensorInfo& stack, const SourceName& source) {
  if (source.packing == Packing::kAlternateMxfp4) return take_alternate_mxfp4(stack, source);
  const std::string name = source_name(stack, source, prefixes_, 0);
  const bool by_head = !source.by_columns();
  std::vector<MatrixView> views = take_matrices(name, rearranged_shape(stack, source));
  if (std::holds_alternative<SmallFloats>(views.front().data)) refuse_quantized(name + " holds small floats");
  if (by_head) views = split_stack(views.front(), source.period);
  for (MatrixView& view : views) view = part_of_stored(stack, source, view);
  return views;
}

Located TensorLocator::locate(const TensorInfo& tensor) {
  const SourceName source = choose_name(tensor);
  if (!tensor.is_matrix()) return locate_values(tensor, source);
  if (source.packing != Packing::kRows) {
    return {take_rearranged(tensor, source), {find_weight(shards_, source_name(tensor, source, prefixes_, 0))}};
  }
  Shape shape = {source.parts * tensor.rows, tensor.cols};
  if (tensor.kind == TensorKind::kStack && !source.by_expert()) shape.insert(shape.begin(), tensor.count);
  Located found;
  while (std::ssize(found.matrices) < tensor.count) {
    const std::string name = source_name(tensor, source, prefixes_, std::ssize(found.matrices));
    for (const MatrixView& whole : take_matrices(name, shape)) {
      found.matrices.push_back(part_of_stored(tensor, source, whole));
    }
    found.stored.push_back(find_weight(shards_, name));
  }
  return found;
}

}  // namespace bitsmith
