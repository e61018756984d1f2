#include "plan/expected_kl.h"

#include <algorithm>
#include <cmath>

namespace bitsmith {

namespace {

// Two halves of the probes' text disagree on a tensor by up to about this factor.
constexpr double kNoise = 1.5;
// Free routes add a quarter to a half to Granite's KL. An error can swap experts only in the layers after it.
constexpr double kSwapShare = 0.5;
// Held-out KL with the correction of output drift over KL without it, on both Granite and SmolLM2-360M.
constexpr double kDriftGain = 0.88;

double swap_factor(const ModelConfig& config, const TensorInfo& tensor) {
  if (config.experts == 0 || tensor.tensor_class == TensorClass::kHead) return 1;
  return 1 + kSwapShare * (config.layer_count() - std::max(tensor.layer, 0)) / config.layer_count();
}

}  // namespace

std::map<std::string, double> expected_kl(const ModelFiles& source, const Measurements& measurements) {
  std::map<std::string, double> kl;
  for (const TensorSensitivity& tensor : measurements.tensors) kl[tensor.name] = tensor.kl;
  std::map<std::string_view, std::vector<const TensorInfo*>> roles;
  for (const TensorInfo& tensor : source.tensors()) {
    if (kl.contains(tensor.name) && kl[tensor.name] > 0) roles[tensor.role].push_back(&tensor);
  }
  for (const auto& [role, tensors] : roles) {
    double logs = 0;
    for (const TensorInfo* tensor : tensors)
      logs += std::log(kl[tensor->name] / static_cast<double>(tensor->parameters()));
    for (const TensorInfo* tensor : tensors) {
      // As near to its role's geometric mean for each weight as the noise allows.
      const double usual =
          std::exp(logs / static_cast<double>(tensors.size())) * static_cast<double>(tensor->parameters());
      double& own = kl[tensor->name];
      own = std::clamp(usual, own / kNoise, own * kNoise) * swap_factor(source.config(), *tensor);
    }
  }
  return kl;
}

std::map<std::string, double> predicted_kl(const ModelFiles& source, const std::map<std::string, double>& expected,
                                           const std::map<std::string, double>& error_ratios) {
  std::map<std::string, double> kl, swaps;
  double swaps_at_probe = 0, swaps_in_plan = 0;
  for (const TensorInfo& tensor : source.tensors()) {
    if (!error_ratios.contains(tensor.name)) continue;
    const double at_probe = expected.at(tensor.name), ratio = error_ratios.at(tensor.name);
    const double direct = at_probe / swap_factor(source.config(), tensor);
    kl[tensor.name] = direct * ratio;
    swaps_at_probe += at_probe - direct;
    swaps_in_plan += swaps[tensor.name] = (at_probe - direct) * ratio;
  }
  if (swaps_in_plan == 0) return kl;
  for (auto& [name, own] : kl) own += swaps[name] * std::sqrt(swaps_at_probe / swaps_in_plan);
  return kl;
}

double drift_gain(const ModelConfig& config, Method method) {
  const auto corrects_drift = [](const Layer& layer) {
    return std::ranges::any_of(layer.branches, &Branch::joins_linearly);
  };
  return method == Method::kCalibrated && std::ranges::any_of(config.layers, corrects_drift) ? kDriftGain : 1;
}

}  // namespace bitsmith
