#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace bitsmith {

// How long a model is asked to think.
enum class Effort { kNone, kMinimal, kLow, kMedium, kHigh, kXhigh, kMax };
inline constexpr std::string_view kEffortNames[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

// What templates call it.
inline constexpr std::string_view kEffortVariables[] = {"reasoning_effort", "reasoning_strength"};

std::optional<Effort> parse_effort(std::string_view name);
inline std::string_view effort_name(Effort effort) { return kEffortNames[static_cast<int>(effort)]; }

// Each template knows only some efforts, and may refuse the others: this gives the nearest. Nothing if the template
// reads none of kEffortVariables.
std::optional<Effort> nearest_effort(std::string_view template_source, Effort wanted);
// The tokens of thinking that stand in for a low effort which the template lacks.
std::optional<int64_t> effort_limit(std::string_view template_source, Effort wanted);

}  // namespace bitsmith
