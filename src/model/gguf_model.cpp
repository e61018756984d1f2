#include "model/gguf_model.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "families/family.h"

namespace bitsmith {

namespace {

constexpr const char* kRotaryDivisorsName = "rope_freqs.weight";

int64_t output_count(const TensorInfo& tensor) {
  return tensor.kind == TensorKind::kVector ? tensor.cols : tensor.rows;
}

// ggml does not tell [1, n] from [n].
Shape without_leading_ones(Shape shape) {
  while (shape.size() > 1 && shape.front() == 1) shape.erase(shape.begin());
  return shape;
}

// Plain floats are multiplied where they lie.
MatrixView plainest_view(int64_t rows, int64_t cols, const GgufBlocks& blocks) {
  for (const DType type : {DType::kF32, DType::kF16, DType::kBf16}) {
    if (dtype_name(type) != blocks.type->name || !blocks.row_order.empty() || !blocks.column_order.empty()) continue;
    return {rows, cols, Dense{type, blocks.data}};
  }
  return {rows, cols, blocks};
}

}  // namespace

GgufModel::GgufModel(const fs::path& path, const Json& teacher)
    : name_(path.string()),
      files_(path),
      config_(parse_model_config(teacher, "the teacher's config.json")),
      located_(config_.layer_count() + 1) {
  check_metadata();
  take_own_settings(teacher);
  take_vocabulary();
  for (int index = kOutsideLayers; index < config_.layer_count(); ++index) {
    auto& located = located_[index + 1];
    for (const TensorInfo& tensor : config_.layer(index).tensors) {
      // A tied head may be stored too, often in another type, and llama.cpp then uses it.
      const bool shared = tensor.tensor_class == TensorClass::kHead && config_.tied_embeddings &&
                          !files_.find(config_.gguf.stored_name(tensor));
      located.push_back(shared ? located[kEmbeddingSlot] : locate(tensor));
    }
  }
  check_nothing_is_left();
}

void GgufModel::refuse(std::string_view difference) const {
  fail(ErrorKind::kInput, "{} {}; give the model that it was converted from as --teacher", name_, difference);
}

const double* GgufModel::setting(std::string_view key) const {
  return files_.header().find<double>(fmt::format("{}.{}", config_.gguf.architecture, key));
}

void GgufModel::check_metadata() const {
  const GgufLayout& layout = config_.gguf;
  if (layout.architecture.empty()) {
    fail(ErrorKind::kInput, "{}: GGUF files of {} are not read; leave it out", name_, config_.model_type);
  }
  const auto* architecture = files_.header().find<std::string_view>("general.architecture");
  if (!architecture || *architecture != layout.architecture) {
    refuse(fmt::format("has the architecture {}, but the teacher's is {}", architecture ? *architecture : "(none)",
                       layout.architecture));
  }
  for (const auto& [key, value] : files_.header().metadata) {
    if (key.find("hadamard") == std::string_view::npos) continue;
    fail(ErrorKind::kInput, "{} has {}, and weights that need rotated inputs are not read; leave it out", name_, key);
  }
  std::map<std::string, double> expected = layout.settings;
  if (config_.experts > 0) expected["expert_used_count"] = config_.top_k;
  const double* mtp_layers = setting("nextn_predict_layers");
  expected["block_count"] = config_.layer_count() + (mtp_layers ? *mtp_layers : 0);
  for (const auto& [key, value] : expected) {
    const double* found = setting(key);
    if (!found || std::abs(*found - value) <= 1e-6 * value) continue;
    refuse(fmt::format("has {}.{} = {}, but the teacher implies {}", layout.architecture, key, *found, value));
  }
}

// As llama.cpp reads it: a factor without a type is linear, and no factor is no scaling.
Json GgufModel::own_rope_scaling() const {
  const auto number = [&](const char* key, double absent) {
    const double* found = setting(key);
    return found != nullptr && *found != 0 ? *found : absent;
  };
  const auto* named = files_.header().find<std::string_view>(config_.gguf.architecture + ".rope.scaling.type");
  const std::string_view type = named != nullptr ? *named : "linear";
  if (type != "none" && type != "linear" && type != "yarn") {
    fail(ErrorKind::kInput, "{} has the rotary scaling {:.60}, which is not implemented; leave it out", name_, type);
  }
  for (const char* key : {"rope.scaling.attn_factor", "rope.scaling.yarn_log_multiplier"}) {
    if (number(key, 1) != 1) fail(ErrorKind::kInput, "{} has {}, which is not implemented; leave it out", name_, key);
  }
  const double factor = number("rope.scaling.factor", number("rope.scale_linear", 1));
  if (type == "none" || factor == 1) return {{"rope_type", "default"}};
  if (type == "linear") return {{"rope_type", "linear"}, {"factor", factor}};
  const double context = number("context_length", static_cast<double>(config_.max_positions));
  return {{"rope_type", "yarn"},
          {"factor", factor},
          {"original_max_position_embeddings", number("rope.scaling.original_context_length", context)},
          {"beta_fast", number("rope.scaling.yarn_beta_fast", 32)},
          {"beta_slow", number("rope.scaling.yarn_beta_slow", 1)}};
}

// Llama 3's scaling is stored so.
std::vector<float> GgufModel::rotary_divisors() const {
  const GgufTensor* stored = files_.find(kRotaryDivisorsName);
  if (stored == nullptr) return {};
  const int64_t count = TensorLayout{.shape = stored->shape}.elements();
  std::vector<float> divisors(count <= kMaxHeadDim ? count : 0);
  if (!divisors.empty()) stored->type->decode(stored->data.data(), divisors);
  if (divisors.empty() || !std::ranges::all_of(divisors, [](float divisor) { return divisor > 0; })) {
    fail(ErrorKind::kInput, "{}: tensor {} is damaged; fetch the file again", name_, kRotaryDivisorsName);
  }
  return divisors;
}

void GgufModel::take_own_settings(Json teacher) {
  Json& text = text_fields(teacher);
  Json scaling = own_rope_scaling();
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (text["rope_scaling"].contains(key)) scaling[key] = text["rope_scaling"][key];
  }
  text["rope_scaling"] = scaling;
  if (const double* epsilon = setting("attention.layer_norm_rms_epsilon")) text["rms_norm_eps"] = *epsilon;
  config_ = parse_model_config(teacher, name_, false, rotary_divisors());
  if (std::ranges::any_of(config_.rotary_divisors, [](float divisor) { return divisor != 1; }))
    refuse(fmt::format("has a tensor {} that does not fit the teacher's rotary", kRotaryDivisorsName));
}

void GgufModel::take_vocabulary() {
  const GgufTensor* embedding = files_.find(config_.gguf.stored_name(config_.outer.tensors[kEmbeddingSlot]));
  if (!embedding || embedding->shape.size() != 2 || embedding->shape[0] == config_.vocab) return;
  if (!config_.gguf.drops_spare_rows || embedding->shape[0] > config_.vocab) {
    refuse(fmt::format("has a vocabulary of {} tokens, but the teacher has {}", embedding->shape[0], config_.vocab));
  }
  config_.vocab = static_cast<int>(embedding->shape[0]);
  config_.complete();
}

GgufModel::Share GgufModel::find_share(const TensorInfo& tensor) const {
  const GgufLayout& layout = config_.gguf;
  const std::string name = layout.stored_name(tensor);
  if (const GgufTensor* stored = files_.find(name)) return {stored, 0, output_count(tensor)};
  for (const GgufFusion& fusion : gguf_fusions()) {
    Share share{files_.find(layout.stored_name(tensor, fusion.name)), 0, 0};
    if (!share.stored || std::ranges::count(fusion.parts, layout.module(tensor).name) == 0) continue;
    for (const std::string_view part : fusion.parts) {
      const std::string part_name = layout.stored_name(tensor, part);
      if (part_name == name) share.first = share.total;
      for (const TensorInfo& other : config_.layer(tensor.layer).tensors) {
        if (layout.stored_name(other) == part_name) share.total += output_count(other);
      }
    }
    return share;
  }
  refuse(fmt::format("lacks tensor {}", name));
}

std::span<const int32_t> GgufModel::order(const Transposition& transposition, int64_t first, int64_t count) {
  std::vector<int32_t>& places = orders_.emplace_back(count);
  for (int64_t i = 0; i < count; ++i) places[i] = static_cast<int32_t>(first + transposition.place(i));
  return places;
}

std::vector<MatrixView> GgufModel::locate(const TensorInfo& tensor) {
  const auto [stored, first, total] = find_share(tensor);
  const bool vector = tensor.kind == TensorKind::kVector;
  const Shape shape = without_leading_ones(vector ? Shape{total} : Shape{tensor.count, total, tensor.cols});
  if (without_leading_ones(stored->shape) != shape) {
    refuse(fmt::format("has tensor {} of shape {}, but the teacher implies {}", stored->name,
                       format_shape(stored->shape), format_shape(shape)));
  }
  used_.insert(stored);
  const GgufModule& module = config_.gguf.module(tensor);
  GgufBlocks blocks{stored->type, stored->data, shape.back()};
  if (vector) {
    blocks.column_order = order(module.outputs, first, tensor.cols);
    return {MatrixView{1, tensor.cols, blocks}};
  }
  if (module.outputs.moves()) blocks.row_order = order(module.outputs, 0, tensor.rows);
  if (module.inputs.moves()) blocks.column_order = order(module.inputs, 0, tensor.cols);
  const int64_t row_bytes = stored->type->bytes(tensor.cols);
  std::vector<MatrixView> views;
  for (int64_t expert = 0; expert < tensor.count; ++expert) {
    blocks.data = stored->data.subspan((expert * total + first) * row_bytes, tensor.rows * row_bytes);
    views.push_back(plainest_view(tensor.rows, tensor.cols, blocks));
  }
  return views;
}

// A tensor that is passed over could be a bias or a scale, without which the figures would be wrong.
void GgufModel::check_nothing_is_left() const {
  const bool has_mtp = setting("nextn_predict_layers") != nullptr;
  for (const auto& [name, tensor] : files_.tensors()) {
    if (used_.contains(tensor) || name == kRotaryDivisorsName) continue;
    if (has_mtp && name.starts_with("blk.") &&
        std::strtoll(std::string(name.substr(4)).c_str(), nullptr, 10) >= config_.layer_count()) {
      continue;
    }
    refuse(fmt::format("has tensor {}, which the teacher lacks", name));
  }
}

int64_t GgufModel::bytes() const {
  int64_t total = 0;
  for (const GgufTensor* tensor : used_) total += std::ssize(tensor->data);
  return total;
}

const std::vector<MatrixView>& GgufModel::matrices(const TensorInfo& tensor) const {
  return located_[tensor.layer + 1][tensor.slot];
}

std::vector<float> GgufModel::values(const TensorInfo& tensor) const {
  std::vector<float> result(tensor.rows * tensor.cols);
  decode_rows(matrices(tensor).front(), 0, {result.data(), tensor.rows, tensor.cols});
  if (config_.gguf.module(tensor).negative_exp) {
    for (float& value : result) value = std::log(-value);
  }
  return result;
}

const std::vector<std::string_view>* GgufModel::tokens() const {
  return files_.header().find<std::vector<std::string_view>>("tokenizer.ggml.tokens");
}

}  // namespace bitsmith
