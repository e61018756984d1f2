#include "recipe/blueprint.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/error.h"
#include "format/float_modes.h"

namespace bitsmith {

namespace {

// What the rules so far say about one tensor.
struct Requested {
  int bits = kUnquantizedBits, group = 64;
  std::optional<Method> method;
};

std::vector<Requested> apply_rules(const Recipe& recipe, const std::vector<TensorInfo>& tensors) {
  // A planned recipe has a rule for each module, so full paths are looked up instead of matched.
  std::unordered_map<std::string_view, size_t> by_path;
  for (size_t i = 0; i < tensors.size(); ++i) by_path[tensors[i].name] = i;

  std::vector<Requested> requests(tensors.size());
  for (const Rule& rule : recipe.rules) {
    const auto exact = by_path.find(rule.match);
    const size_t first = exact == by_path.end() ? 0 : exact->second;
    const size_t end = exact == by_path.end() ? tensors.size() : first + 1;
    bool matched = false;
    for (size_t i = first; i < end; ++i) {
      if (!rule_matches(rule.match, tensors[i])) continue;
      requests[i] = {rule.bits, rule.group.value_or(requests[i].group), rule.method ? rule.method : requests[i].method};
      matched = true;
    }
    if (rule.must_match && !matched) {
      fail(ErrorKind::kUsage,
           "the pattern '{}' matches no module that can be quantized; give a class that the model has, or part of a "
           "path such as down_proj or layers.0.*",
           rule.match);
    }
  }
  return requests;
}

// Layers repeat their shapes, so the modules that met one fate share a line.
std::vector<std::string> describe_fallbacks(const std::vector<TensorChoice>& choices,
                                            const std::vector<Requested>& requests) {
  std::map<std::pair<std::string_view, int>, std::vector<const TensorChoice*>> groups;
  for (size_t i = 0; i < choices.size(); ++i) {
    if (requests[i].bits == kUnquantizedBits || (choices[i].spec && choices[i].spec->group == requests[i].group))
      continue;
    groups[{choices[i].tensor.role, requests[i].group}].push_back(&choices[i]);
  }
  std::vector<std::string> lines;
  for (const auto& [key, members] : groups) {
    const TensorChoice& first = *members.front();
    lines.push_back(fmt::format(
        "{}{} is {} wide, {}", first.tensor.name,
        members.size() > 1 ? fmt::format(" (and {} more like it)", members.size() - 1) : "", first.tensor.cols,
        first.spec ? fmt::format("which {} does not divide; it gets group size {}", key.second, first.spec->group)
                   : "which fits no group size; it stays unquantized"));
  }
  return lines;
}

}  // namespace

int64_t TensorChoice::bytes() const {
  const int64_t count = tensor.parameters();
  if (tensor.copied) return count * kMxfp4->bits / 8 + count / kMxfp4->group;
  return spec ? copies() * (count * spec->bits / 8 + 2 * (count / spec->group) * dtype_bytes(type))
              : count * dtype_bytes(type);
}

int64_t Blueprint::bytes() const {
  int64_t total = 0;
  for (const TensorChoice& entry : tensors) total += entry.bytes();
  return total;
}

int64_t Blueprint::parameters() const {
  int64_t total = 0;
  for (const TensorChoice& entry : tensors) total += entry.tensor.parameters();
  return total;
}

bool Blueprint::uses(Method method) const {
  return std::ranges::any_of(tensors, [&](const TensorChoice& entry) { return entry.spec && entry.method == method; });
}

const TensorChoice& Blueprint::choice(const TensorInfo& tensor) const {
  const auto found = std::ranges::find_if(tensors, [&](const TensorChoice& entry) {
    return entry.tensor.slot == tensor.slot && entry.tensor.layer == tensor.layer;
  });
  BITSMITH_CHECK(found != tensors.end());
  return *found;
}

std::optional<AffineSpec> fit_group(AffineSpec spec, int64_t cols) {
  for (; spec.group >= kAffineGroups[0]; spec.group /= 2) {
    if (cols % spec.group == 0) return spec;
  }
  return {};
}

Blueprint make_blueprint(const Recipe& recipe, const std::vector<TensorInfo>& tensors, DType type) {
  const std::vector<Requested> requests = apply_rules(recipe, tensors);
  Blueprint blueprint{type};
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Requested& request = requests[i];
    const auto spec =
        request.bits == kUnquantizedBits ? std::nullopt : fit_group({request.bits, request.group}, tensors[i].cols);
    blueprint.tensors.push_back(
        {tensors[i], spec, request.method.value_or(recipe.method), tensors[i].integers.empty() ? type : DType::kI64});
  }
  blueprint.fallbacks = describe_fallbacks(blueprint.tensors, requests);
  return blueprint;
}

Blueprint make_blueprint(const Recipe& recipe, const ModelFiles& source, std::optional<DType> type) {
  const bool half = source.stored_type(source.tensors().front()) == DType::kF16;
  Blueprint blueprint = make_blueprint(recipe, source.tensors(), type.value_or(half ? DType::kF16 : DType::kBf16));
  for (TensorChoice& entry : blueprint.tensors) {
    if (entry.tensor.keeps_float32 && source.stored_type(entry.tensor) == DType::kF32) entry.type = DType::kF32;
  }
  const ModelConfig& config = source.config();
  if (TensorChoice& embedding = blueprint.tensors.front();
      config.repeats_embedding && config.tied_embeddings && embedding.spec && !recipe.as_mlx_lm) {
    embedding.repeated_as = config.outer.tensors[kHeadSlot].name;
  }
  return blueprint;
}

}  // namespace bitsmith
