#include "plan/plan.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "calibrate/layer_work.h"
#include "plan/expected_kl.h"
#include "plan/knapsack.h"
#include "plan/trial_quantizer.h"

namespace bitsmith {

namespace {

// Near the widths that plans use. A narrower probe would leave the range in which KL follows the squared error.
constexpr AffineSpec kProbeSpec{4, 64};

// The default recipe says which modules are worth quantizing: routers and small gates are not.
Recipe default_classes(Method method) {
  Recipe recipe = load_recipe("mixed-4bit");
  recipe.force_method(method);
  return recipe;
}

int64_t decode_bytes_of(const TensorChoice& choice, const ModelConfig& config) {
  return config.decode_bytes(choice.tensor, choice.bytes() / choice.copies());
}

// The ways to store each tensor, by rising size.
using Candidates = std::vector<std::vector<TensorChoice>>;

bool is_overridden(const TensorInfo& tensor, const PlanSettings& settings) {
  return std::ranges::any_of(settings.overrides, [&](const Rule& rule) { return rule_matches(rule.match, tensor); });
}

Candidates list_candidates(const ModelFiles& source, const PlanSettings& settings) {
  Recipe recipe = default_classes(settings.method);
  recipe.rules.insert(recipe.rules.end(), settings.overrides.begin(), settings.overrides.end());
  Candidates candidates;
  for (TensorChoice choice : make_blueprint(recipe, source, settings.type).tensors) {
    auto& ways = candidates.emplace_back();
    if (!choice.spec || is_overridden(choice.tensor, settings)) {
      ways.push_back(choice);
      continue;
    }
    for (const AffineSpec spec : specs_that_fit(choice.tensor.cols)) {
      choice.spec = spec;
      ways.push_back(choice);
    }
    std::ranges::sort(ways, {}, [](const TensorChoice& way) { return std::pair(way.bytes(), way.spec->bits); });
  }
  return candidates;
}

int64_t checked_budget(const Candidates& candidates, const ModelConfig& config, const PlanTarget& target) {
  int64_t least = target.other_bytes;
  int64_t most = target.other_bytes;
  int64_t least_decode = 0;
  int64_t parameters = 0;
  for (const auto& ways : candidates) {
    least += ways.front().bytes();
    most += ways.back().bytes();
    least_decode += decode_bytes_of(ways.front(), config);
    parameters += ways.front().tensor.parameters();
  }
  const double bytes_per_bit = static_cast<double>(parameters) / 8;
  const double budget = target.bytes ? static_cast<double>(*target.bytes)
                                     : std::floor(target.bits_per_weight.value() * bytes_per_bit) +
                                           static_cast<double>(target.other_bytes);
  if (budget < static_cast<double>(least) || budget > static_cast<double>(most)) {
    // Rounded inward, so that both ends can be typed as they stand.
    fail(ErrorKind::kInput,
         "{} is out of reach for this model; choose from {} to {} bytes ({} to {}), or {:.3f} to {:.3f} bits per "
         "weight{}",
         target.bytes ? "--target-size " + format_size(*target.bytes)
                      : fmt::format("--target-bpw {}", *target.bits_per_weight),
         least, most, format_size(least), format_size(most),
         std::ceil(1000 * static_cast<double>(least - target.other_bytes) / bytes_per_bit) / 1000,
         std::floor(1000 * static_cast<double>(most - target.other_bytes) / bytes_per_bit) / 1000,
         target.bytes && target.other_bytes > 0
             ? fmt::format("; the sizes count a vision tower of {}, which --text-only drops",
                           format_size(target.other_bytes))
             : "");
  }
  if (target.max_decode_bytes && *target.max_decode_bytes < least_decode) {
    fail(ErrorKind::kInput, "--max-decode-size {} is out of reach for this model; choose {} bytes ({}) or more",
         format_size(*target.max_decode_bytes), least_decode, format_size(least_decode));
  }
  return static_cast<int64_t>(budget);
}

double measured_ratio(const TensorSensitivity& measured, AffineSpec spec) {
  const auto error = std::ranges::find(measured.errors, spec, &SpecError::spec);
  BITSMITH_CHECK(error != measured.errors.end());
  return error->ratio;
}

// KL grows with the squared error. Nothing for a tensor that is stored unquantized.
double error_ratio(const TensorSensitivity* measured, const TensorChoice& choice) {
  if (measured == nullptr || !choice.spec) return 0;
  // Metal's prompt kernels round each weight to the model's type, and before MLX 0.32.1 also scale · code. In bfloat16
  // that adds this much of 8 bits' error, whatever the width. In float16 it adds next to none.
  constexpr double kMetalRounding = 0.78;
  const double rounding =
      choice.type == DType::kBf16 ? kMetalRounding * measured_ratio(*measured, {8, choice.spec->group}) : 0;
  return measured_ratio(*measured, *choice.spec) + rounding;
}

// The item that chooses for each tensor: its own, or that of an earlier tensor whose format it must share.
std::vector<size_t> items_of(const Candidates& candidates) {
  std::vector<size_t> items;
  for (size_t t = 0, count = 0; t < candidates.size(); ++t) {
    const TensorInfo& tensor = candidates[t].front().tensor;
    const size_t other = t - (tensor.slot - tensor.same_format_as);
    const bool shares = tensor.same_format_as != kNoSlot && candidates[other].size() == candidates[t].size();
    items.push_back(shares ? items[other] : count++);
  }
  return items;
}

// A rule for each class's commonest form, and then the tensors that differ from it.
Recipe recipe_of(std::span<const PlannedTensor> tensors, const PlanSettings& settings) {
  std::map<TensorClass, std::map<std::pair<int, int>, int>> counts;
  for (const auto& [choice, probe_kl, kl] : tensors) {
    if (choice.spec) ++counts[choice.tensor.tensor_class][{choice.spec->bits, choice.spec->group}];
  }
  Recipe recipe{"measured", settings.method};
  std::map<TensorClass, AffineSpec> commonest;
  for (const auto& [tensor_class, forms] : counts) {
    const auto [bits, group] = std::ranges::max_element(forms, {}, [](const auto& form) { return form.second; })->first;
    commonest[tensor_class] = {bits, group};
    recipe.rules.push_back({std::string(class_name(tensor_class)), bits, group});
  }
  // Overrides come before the exceptions, each of which is spelled out, so that none inherits a planned group size.
  recipe.rules.insert(recipe.rules.end(), settings.overrides.begin(), settings.overrides.end());
  for (const auto& [choice, probe_kl, kl] : tensors) {
    if (!choice.spec) continue;
    if (choice.spec != commonest[choice.tensor.tensor_class] || is_overridden(choice.tensor, settings)) {
      recipe.rules.push_back({choice.tensor.name, choice.spec->bits, choice.spec->group, std::nullopt, true});
    }
  }
  return recipe;
}

}  // namespace

double Plan::predicted_kl() const {
  double sum = 0;
  for (const PlannedTensor& tensor : tensors) sum += tensor.predicted_kl;
  return sum;
}

int64_t check_plan(const ModelFiles& source, const PlanSettings& settings) {
  if (probe_trials(source, settings).empty()) {
    fail(ErrorKind::kInput, "{} has no matrix whose width is a multiple of 32, so there is nothing to plan",
         source.folder().string());
  }
  return checked_budget(list_candidates(source, settings), source.config(), settings.target);
}

std::vector<TensorChoice> probe_trials(const ModelFiles& source, const PlanSettings& settings) {
  std::vector<TensorChoice> trials = make_blueprint(default_classes(settings.method), source, settings.type).tensors;
  std::erase_if(trials, [](const TensorChoice& choice) { return !choice.spec; });
  for (TensorChoice& trial : trials) trial.spec = fit_group(kProbeSpec, trial.tensor.cols);
  return trials;
}

void move_off_their_grids(std::span<TensorChoice> trials, const ModelFiles& source, Backend& backend) {
  for (TensorChoice& trial : trials) {
    AffineSpec& spec = trial.spec.value();
    while (spec.bits > kAffineBits[0] && stays_on_grid(source.matrices(trial.tensor), spec, backend)) --spec.bits;
    source.release();
  }
}

Blueprint widest_blueprint(const ModelFiles& source, const PlanSettings& settings) {
  Blueprint blueprint;
  for (const auto& ways : list_candidates(source, settings)) blueprint.tensors.push_back(ways.back());
  blueprint.type = blueprint.tensors.front().type;
  return blueprint;
}

Plan solve_plan(const ModelFiles& source, const PlanSettings& settings, const Measurements& measurements) {
  const PlanTarget& target = settings.target;
  const Candidates candidates = list_candidates(source, settings);
  Plan plan{.budget = checked_budget(candidates, source.config(), target),
            .bytes = target.other_bytes,
            .parameters = target.other_parameters,
            .probe_bits = measurements.probe_bits,
            .probes = measurements.probes,
            .scored_tokens = measurements.scored_tokens};
  std::map<std::string_view, const TensorSensitivity*> measured;
  for (const TensorSensitivity& tensor : measurements.tensors) measured[tensor.name] = &tensor;
  std::map<std::string, double> expected = expected_kl(source, measurements);

  const auto option_of = [&](const TensorChoice& way) {
    return KnapsackOption{way.bytes(), decode_bytes_of(way, source.config()),
                          expected[way.tensor.name] * error_ratio(measured[way.tensor.name], way)};
  };
  const std::vector<size_t> item_of = items_of(candidates);
  std::vector<KnapsackItem> items(std::ranges::max(item_of) + 1);
  for (size_t t = 0; t < candidates.size(); ++t) {
    KnapsackItem& item = items[item_of[t]];
    item.resize(candidates[t].size());
    for (size_t way = 0; way < item.size(); ++way) item[way] += option_of(candidates[t][way]);
  }
  KnapsackLimits limits{plan.budget - target.other_bytes};
  if (target.max_decode_bytes) limits.decode_bytes = *target.max_decode_bytes;
  const std::vector<int> picks = solve_knapsack(items, limits);

  std::map<std::string, double> error_ratios;
  for (size_t t = 0; t < candidates.size(); ++t) {
    const TensorChoice& choice = candidates[t][picks[item_of[t]]];
    const KnapsackOption option = option_of(choice);
    plan.bytes += option.bytes;
    plan.decode_bytes += option.decode_bytes;
    plan.parameters += choice.tensor.parameters();
    if (const TensorSensitivity* tensor = measured[choice.tensor.name]) {
      plan.tensors.push_back({choice, tensor->kl});
      error_ratios[choice.tensor.name] = error_ratio(tensor, choice);
    }
  }
  const std::map<std::string, double> predicted = predicted_kl(source, expected, error_ratios);
  const double gain = drift_gain(source.config(), settings.method);
  for (PlannedTensor& tensor : plan.tensors) tensor.predicted_kl = gain * predicted.at(tensor.choice.tensor.name);
  plan.recipe = recipe_of(plan.tensors, settings);
  BITSMITH_CHECK(make_blueprint(plan.recipe, source, settings.type).bytes() + target.other_bytes == plan.bytes);
  return plan;
}

}  // namespace bitsmith
