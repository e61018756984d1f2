#include "chart/kl_chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "base/units.h"
#include "chart/svg.h"

namespace bitsmith {

namespace {

constexpr double kPlotLeft = 80, kPlotRight = 560, kPlotTop = 64, kPlotBottom = 384;
constexpr double kLegendLeft = kPlotRight + 24, kLegendStep = 20, kLegendLetterWidth = 7;
constexpr std::string_view kGridColour = "#ddd";
constexpr std::string_view kPointColours[] = {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444"};

struct KlAxes {
  double least_bytes = 0, most_bytes = 0;
  double least_kl = 0, most_kl = 0;

  double x(double bytes) const {
    return std::lerp(kPlotLeft, kPlotRight, (bytes - least_bytes) / (most_bytes - least_bytes));
  }
  double y(double kl) const {
    const double share = std::log(std::clamp(kl, least_kl, most_kl) / least_kl) / std::log(most_kl / least_kl);
    return std::lerp(kPlotBottom, kPlotTop, share);
  }
};

KlAxes fit_axes(std::span<const KlPoint> points) {
  constexpr double kRoundingFloor = 1e-7;
  const auto [smallest, largest] = std::ranges::minmax_element(points, {}, &KlPoint::bytes);
  const auto least = static_cast<double>(smallest->bytes);
  const auto most = static_cast<double>(largest->bytes);
  const double margin = std::max(0.08 * (most - least), 0.01 * most);
  std::vector<double> values;
  for (const KlPoint& point : points) {
    if (point.kl > kRoundingFloor) values.push_back(point.kl);
  }
  if (values.empty()) values.push_back(1e-3);
  return {std::max(least - margin, 0.0), most + margin, std::ranges::min(values) / 1.6, std::ranges::max(values) * 1.6};
}

void draw_grid(Svg& svg, const KlAxes& axes) {
  for (auto decade = static_cast<int>(std::floor(std::log10(axes.least_kl))); decade <= std::log10(axes.most_kl);
       ++decade) {
    for (const double step : {1, 2, 5}) {
      const double kl = step * std::pow(10, decade);
      if (kl < axes.least_kl || kl > axes.most_kl) continue;
      svg.line(kPlotLeft, axes.y(kl), kPlotRight, axes.y(kl), kGridColour);
      svg.text(kPlotLeft - 8, axes.y(kl) + 4, fmt::format("{:.1g}", kl), Svg::Anchor::kEnd);
    }
  }
  constexpr int kSizeTicks = 4;
  for (int tick = 0; tick <= kSizeTicks; ++tick) {
    const double bytes = std::lerp(axes.least_bytes, axes.most_bytes, static_cast<double>(tick) / kSizeTicks);
    svg.line(axes.x(bytes), kPlotTop, axes.x(bytes), kPlotBottom, kGridColour);
    svg.text(axes.x(bytes), kPlotBottom + 18, format_size(std::llround(bytes)), Svg::Anchor::kMiddle);
  }
}

// Builds whose names differ only in digits, such as rtn-3bit and rtn-4bit, are one series.
std::vector<size_t> series_of(std::span<const KlPoint> points) {
  std::map<std::string, size_t> numbers;
  std::vector<size_t> series;
  for (const KlPoint& point : points) {
    std::string name = point.label;
    std::erase_if(name, [](char c) { return c >= '0' && c <= '9'; });
    series.push_back(numbers.emplace(name, numbers.size()).first->second);
  }
  return series;
}

std::string_view series_colour(size_t series) { return kPointColours[series % std::size(kPointColours)]; }

void join_series(Svg& svg, const KlAxes& axes, std::span<const KlPoint> points, std::span<const size_t> series) {
  std::multimap<int64_t, size_t> by_size;
  for (size_t p = 0; p < points.size(); ++p) by_size.emplace(points[p].bytes, p);
  std::map<size_t, std::pair<double, double>> ends;
  for (const auto& [bytes, p] : by_size) {
    const std::pair place(axes.x(static_cast<double>(bytes)), axes.y(points[p].kl));
    const auto [end, first] = ends.emplace(series[p], place);
    if (!first) svg.line(end->second.first, end->second.second, place.first, place.second, series_colour(series[p]));
    end->second = place;
  }
}

}  // namespace

std::string kl_chart(std::span<const KlPoint> points, std::string_view caption) {
  size_t longest = 0;
  for (const KlPoint& point : points) longest = std::max(longest, point.label.size());
  Svg svg(kLegendLeft + 48 + kLegendLetterWidth * static_cast<double>(longest),
          std::max(kPlotBottom + 32, kPlotTop + kLegendStep * static_cast<double>(points.size() + 1)),
          "KL to the teacher (nats) against size");
  svg.text(16, 46, caption);
  const KlAxes axes = fit_axes(points);
  draw_grid(svg, axes);
  const std::vector<size_t> series = series_of(points);
  join_series(svg, axes, points, series);
  for (size_t p = 0; p < points.size(); ++p) {
    const auto& [label, bytes, kl, standard_error] = points[p];
    const std::string_view colour = series_colour(series[p]);
    const double x = axes.x(static_cast<double>(bytes));
    if (standard_error > 0) svg.line(x, axes.y(kl - standard_error), x, axes.y(kl + standard_error), colour);
    svg.dot(x, axes.y(kl), colour);
    svg.text(x + 7, axes.y(kl) + 4, std::to_string(p + 1));
    const double legend_y = kPlotTop + kLegendStep * (static_cast<double>(p) + 0.5);
    svg.dot(kLegendLeft, legend_y, colour);
    svg.text(kLegendLeft + 10, legend_y + 4, fmt::format("{}  {}", p + 1, label));
  }
  return svg.finish();
}

}  // namespace bitsmith
