#include "families/rope_config.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

namespace bitsmith {

namespace {

constexpr const char* kFractionKey = "partial_rotary_factor";
constexpr const char* kOriginalKey = "original_max_position_embeddings";

bool is_nonzero(const ConfigFields& fields, const char* key) { return fields.given(key) && *fields.find(key) != 0; }

}  // namespace

RopeConfig::RopeConfig(ConfigFields fields, ConfigFields parameters, const ConfigFields& scaling, const char* base_key)
    : fields_(std::move(fields)),
      parameters_(std::move(parameters)),
      scaling_(scaling.json().empty() ? parameters_ : scaling),
      base_key_(base_key) {}

const ConfigFields& RopeConfig::holder(const char* key) const {
  return scaling_.given(key) ? scaling_ : parameters_.given(key) ? parameters_ : fields_;
}

std::string RopeConfig::type() const {
  const char* key = scaling_.given("rope_type") ? "rope_type" : "type";
  std::string type = scaling_.text(key, "default");
  // On text alone, the three axes of mrope all hold the same position.
  if (type == "mrope") return "default";
  for (const char* known : {"default", "dynamic", "linear", "llama3", "yarn"}) {
    if (type == known) return type;
  }
  scaling_.refuse(key, "default, dynamic, linear, llama3 or yarn");
}

double RopeConfig::base() const {
  const ConfigFields& from = holder("rope_theta");
  const char* key = &from == &fields_ ? base_key_ : "rope_theta";
  const double base = from.positive(key, 10'000);
  if (base <= 1) from.refuse(key, "above 1");
  return base;
}

double RopeConfig::fraction() const { return holder(kFractionKey).positive(kFractionKey, 1); }

double RopeConfig::original_positions() const { return scaling_.positive(kOriginalKey, listed_positions()); }

int64_t RopeConfig::context() const {
  const double lengthened = type() == "yarn" ? original_positions() * scaling_.positive("factor") : 0;
  return static_cast<int64_t>(std::clamp<double>(lengthened, listed_positions(), kMaxPositions));
}

void RopeConfig::apply_llama3(std::vector<double>& frequencies) const {
  const double factor = scaling_.positive("factor"), original = scaling_.positive(kOriginalKey);
  const double low = scaling_.positive("low_freq_factor"), high = scaling_.positive("high_freq_factor");
  if (high < low) scaling_.refuse("high_freq_factor", "at least low_freq_factor");
  for (double& frequency : frequencies) {
    const double turns = original * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - low) / std::max(high - low, 1e-9), 0.0, 1.0);
    frequency *= kept + (1 - kept) / factor;
  }
}

void RopeConfig::apply_yarn(std::vector<double>& frequencies) const {
  const double factor = scaling_.positive("factor"), width = 2.0 * static_cast<double>(frequencies.size());
  const auto pair_with_turns = [&](double turns) {
    return width * std::log(original_positions() / (2 * std::numbers::pi * turns)) / (2 * std::log(base()));
  };
  // MLX always truncates.
  if (!truncate_) scaling_.require_flag("truncate", true);
  const bool truncate = truncate_.value_or(true);
  const double fast = pair_with_turns(scaling_.positive("beta_fast", 32));
  const double slow = pair_with_turns(scaling_.positive("beta_slow", 1));
  const double first = std::max(truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(truncate ? std::ceil(slow) : slow, width - 1);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double slowed = std::clamp((static_cast<double>(i) - first) / (last == first ? 1e-3 : last - first), 0., 1.);
    frequencies[i] *= 1 - slowed + slowed / factor;
  }
}

// transformers reads these two only together; mlx-lm reads each by itself.
bool RopeConfig::has_yarn_weights() const {
  return !scaling_.given("attention_factor") && is_nonzero(scaling_, "mscale") &&
         is_nonzero(scaling_, "mscale_all_dim");
}

float RopeConfig::yarn_magnitude() const {
  const double factor = scaling_.positive("factor");
  const auto magnitude = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  // MLX does not read it.
  if (std::abs(scaling_.positive("attention_factor", magnitude(1)) - magnitude(1)) > 1e-4) {
    scaling_.refuse("attention_factor", "absent, or 0.1 ln(factor) + 1");
  }
  if (!has_yarn_weights()) return static_cast<float>(magnitude(1));
  return static_cast<float>(magnitude(scaling_.positive("mscale")) / magnitude(scaling_.positive("mscale_all_dim")));
}

std::vector<double> RopeConfig::plain_frequencies(int head_dim, bool partial) const {
  if (!partial && fraction() != 1) holder(kFractionKey).refuse(kFractionKey, "1 for this model_type");
  const int width = fraction() > 1 ? 0 : static_cast<int>(head_dim * fraction());
  if (width == 0 || width % 2 != 0) {
    fields_.refuse("head_dim", "such that partial_rotary_factor leaves an even number of dimensions to rotate");
  }
  fields_.require_flag("rope_traditional", false);

  std::vector<double> frequencies(width / 2);
  for (int i = 0; i < width / 2; ++i) frequencies[i] = std::pow(base(), -2.0 * i / width);
  return frequencies;
}

Rotary RopeConfig::unscaled(int head_dim, bool partial) const {
  Rotary rotary;
  for (const double each : plain_frequencies(head_dim, partial)) rotary.frequencies.push_back(static_cast<float>(each));
  return rotary;
}

Rotary RopeConfig::rotary(int head_dim, bool partial) const {
  std::vector<double> frequencies = plain_frequencies(head_dim, partial);
  Rotary rotary;
  // Dynamic scaling starts only past max_position_embeddings, where context() ends.
  if (const std::string kind = type(); kind == "linear") {
    for (double& frequency : frequencies) frequency /= scaling_.positive("factor");
  } else if (kind == "llama3") {
    apply_llama3(frequencies);
  } else if (kind == "yarn") {
    apply_yarn(frequencies);
    rotary.magnitude = yarn_magnitude();
  }
  for (const double frequency : frequencies) rotary.frequencies.push_back(static_cast<float>(frequency));
  return rotary;
}

Json RopeConfig::parameters() const {
  Json rope = parameters_.json();
  rope.update(scaling_.json());
  // Swift reads only `type`, and transformers 5 writes only `rope_type`.
  rope["rope_type"] = type();
  rope["type"] = type();
  if (type() == "default") rope.erase("type");
  if (type() == "yarn") {
    if (!scaling_.given(kOriginalKey)) rope[kOriginalKey] = listed_positions();
    for (const char* key : {"mscale", "mscale_all_dim"}) {
      if (!has_yarn_weights()) rope.erase(key);
    }
    // mlx-lm would take a null for a number.
    for (const char* key : {"beta_fast", "beta_slow"}) {
      if (!scaling_.given(key)) rope.erase(key);
    }
  }
  rope["rope_theta"] = base();
  return rope;
}

Json RopeConfig::scaling() const {
  if (type() == "default") return {};
  Json rope = parameters();
  rope.erase("rope_theta");
  return rope;
}

void RopeConfig::check(LoaderFindings& findings) const {
  const bool neutral =
      (!scaling_.given("mscale") || *scaling_.find("mscale") == 1) && !is_nonzero(scaling_, "mscale_all_dim");
  findings.require(type() != "yarn" || has_yarn_weights() || neutral,
                   "config.json has a YaRN mscale that transformers ignores and mlx-lm applies; remove it");
}

}  // namespace bitsmith
