#include "chart/ticks.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace bitsmith {

namespace {

constexpr size_t kMostTicks = 8;

int decade_of(double value) { return static_cast<int>(std::floor(std::log10(value))); }

}  // namespace

std::vector<double> linear_ticks(double least, double most) {
  const double finest = (most - least) / kMostTicks, decade = std::pow(10, decade_of(finest));
  double step = 10 * decade;
  for (const double multiple : {5, 2}) step = multiple * decade > finest ? multiple * decade : step;
  std::vector<double> ticks;
  for (auto count = std::llround(std::ceil(least / step)); static_cast<double>(count) * step <= most; ++count) {
    ticks.push_back(static_cast<double>(count) * step);
  }
  return ticks;
}

std::vector<double> logarithmic_ticks(double least, double most) {
  std::vector<double> ticks, decades;
  for (int decade = decade_of(least); decade <= decade_of(most); ++decade) {
    for (const int multiple : {1, 2, 5}) {
      const double tick = multiple * std::pow(10, decade);
      if (tick < least || tick > most) continue;
      ticks.push_back(tick);
      if (multiple == 1) decades.push_back(tick);
    }
  }
  if (ticks.size() < 3) return linear_ticks(least, most);
  return ticks.size() > kMostTicks + 2 ? decades : ticks;
}

std::string plain_number(double value, int digits) {
  if (value == 0 || !std::isfinite(value)) return fmt::format("{}", value);
  const int decimals = digits - 1 - decade_of(std::abs(value));
  const double unit = std::pow(10, -decimals);
  std::string text = fmt::format("{:.{}f}", std::round(value / unit) * unit, std::max(decimals, 0));
  if (decimals <= 0) return text;
  text.erase(text.find_last_not_of('0') + 1);
  if (text.ends_with('.')) text.pop_back();
  return text;
}

}  // namespace bitsmith
