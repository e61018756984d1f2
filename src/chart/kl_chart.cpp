#include "chart/kl_chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "chart/labels.h"
#include "chart/svg.h"
#include "chart/ticks.h"

namespace bitsmith {

namespace {

constexpr double kChartWidth = 800, kChartHeight = 520, kMargin = 16, kWidestLabel = 240;
constexpr Box kPlot{84, 88, kChartWidth - 24, kChartHeight - 52};
constexpr int kLabelSize = 12;
constexpr std::string_view kGridColour = "#e4e4e4", kLeaderColour = "#999";
constexpr std::string_view kPointColours[] = {"#0072b2", "#d55e00", "#00805d", "#b0508a", "#9a6a00", "#6a51a3", "#444"};

struct KlAxes {
  double least_bytes = 0, most_bytes = 0;
  double least_kl = 0, most_kl = 0;

  double x(double bytes) const {
    return std::lerp(kPlot.left, kPlot.right, (bytes - least_bytes) / (most_bytes - least_bytes));
  }
  double y(double kl) const {
    const double share = std::log(std::clamp(kl, least_kl, most_kl) / least_kl) / std::log(most_kl / least_kl);
    return std::lerp(kPlot.bottom, kPlot.top, share);
  }
};

KlAxes fit_axes(std::span<const KlPoint> points) {
  constexpr double kRoundingFloor = 1e-7;
  const auto [smallest, largest] = std::ranges::minmax_element(points, {}, &KlPoint::bytes);
  const auto least = static_cast<double>(smallest->bytes);
  const auto most = static_cast<double>(largest->bytes);
  const double margin = std::max({0.12 * (most - least), 0.05 * most, 1.0});
  std::vector<double> values;
  for (const KlPoint& point : points) {
    if (point.kl > kRoundingFloor) values.push_back(point.kl);
  }
  if (values.empty()) values.push_back(1e-3);
  return {std::max(least - margin, 0.0), most + margin, std::ranges::min(values) / 1.6, std::ranges::max(values) * 1.6};
}

void draw_axes(Svg& svg, const KlAxes& axes) {
  for (const double kl : logarithmic_ticks(axes.least_kl, axes.most_kl)) {
    svg.line(kPlot.left, axes.y(kl), kPlot.right, axes.y(kl), kGridColour);
    svg.text(kPlot.left - 8, axes.y(kl) + 4, plain_number(kl, 3), Svg::Anchor::kEnd);
  }
  const bool gigabytes = axes.most_bytes >= 2e9;
  for (const double bytes : linear_ticks(axes.least_bytes, axes.most_bytes)) {
    svg.line(axes.x(bytes), kPlot.top, axes.x(bytes), kPlot.bottom, kGridColour);
    svg.text(axes.x(bytes), kPlot.bottom + 18, plain_number(bytes / (gigabytes ? 1e9 : 1e6), 5), Svg::Anchor::kMiddle);
  }
  svg.text((kPlot.left + kPlot.right) / 2, kPlot.bottom + 40, gigabytes ? "Size (GB)" : "Size (MB)",
           Svg::Anchor::kMiddle);
  svg.upright_text(kMargin + 6, (kPlot.top + kPlot.bottom) / 2, "KL to the teacher (nats), lower is better");
}

// Each series, and each point that is in none, takes the next colour.
std::vector<std::string_view> draw_legend(Svg& svg, std::span<const KlPoint> points) {
  std::map<std::string_view, std::string_view> of_series;
  std::vector<std::string_view> colours;
  size_t used = 0;
  double x = kPlot.left;
  for (const KlPoint& point : points) {
    if (const auto known = of_series.find(point.series); known != of_series.end()) {
      colours.push_back(known->second);
      continue;
    }
    colours.push_back(kPointColours[used++ % std::size(kPointColours)]);
    if (point.series.empty()) continue;
    of_series[point.series] = colours.back();
    const std::string name = fit_text(point.series, kLabelSize, kWidestLabel);
    const double end = x + 14 + text_width(name, kLabelSize);
    if (end > kPlot.right) continue;
    svg.dot(x + 4, kPlot.top - 16, colours.back());
    svg.text(x + 14, kPlot.top - 12, name);
    x = end + 20;
  }
  return colours;
}

// Draws a line, and adds places along it to `marks`.
void draw_traced(Svg& svg, Spot from, Spot to, std::string_view colour, std::vector<Spot>& marks) {
  svg.line(from.x, from.y, to.x, to.y, colour);
  const int steps = 1 + static_cast<int>(std::hypot(to.x - from.x, to.y - from.y) / 6);
  for (int step = 0; step <= steps; ++step) {
    const double share = static_cast<double>(step) / steps;
    marks.push_back({std::lerp(from.x, to.x, share), std::lerp(from.y, to.y, share)});
  }
}

}  // namespace

std::string kl_chart(std::span<const KlPoint> points, std::string_view title, std::string_view caption) {
  Svg svg(kChartWidth, kChartHeight, fit_text(title, Svg::kTitleSize, kChartWidth - 2 * kMargin));
  svg.text(kMargin, 46, fit_text(caption, kLabelSize, kChartWidth - 2 * kMargin));
  const KlAxes axes = fit_axes(points);
  draw_axes(svg, axes);
  const std::vector<std::string_view> colours = draw_legend(svg, points);

  std::vector<Spot> places, marks;
  std::vector<std::string> labels;
  std::multimap<int64_t, size_t> by_size;
  for (const KlPoint& point : points) {
    by_size.emplace(point.bytes, places.size());
    places.push_back({axes.x(static_cast<double>(point.bytes)), axes.y(point.kl)});
    labels.push_back(fit_text(point.label, kLabelSize, kWidestLabel));
  }
  std::map<std::string_view, Spot> line_ends;
  for (const auto& [bytes, p] : by_size) {
    const KlPoint& point = points[p];
    const auto [end, first] = line_ends.emplace(point.series, places[p]);
    if (!first && !point.series.empty()) draw_traced(svg, end->second, places[p], colours[p], marks);
    end->second = places[p];
    if (!(point.standard_error > 0)) continue;
    draw_traced(svg, {places[p].x, axes.y(point.kl - point.standard_error)},
                {places[p].x, axes.y(point.kl + point.standard_error)}, colours[p], marks);
  }

  const std::vector<Box> boxes = place_labels(places, labels, kLabelSize, marks, kPlot);
  for (size_t p = 0; p < points.size(); ++p) {
    const Box& box = boxes[p];
    const Spot at = places[p], near = box.nearest_to(at);
    if (std::hypot(near.x - at.x, near.y - at.y) > 12) svg.line(at.x, at.y, near.x, near.y, kLeaderColour);
    svg.dot(at.x, at.y, colours[p], points[p].tip);
    // The width is only an estimate, so the text holds on to the side that faces its point.
    const Svg::Anchor anchor = near.x == box.left    ? Svg::Anchor::kStart
                               : near.x == box.right ? Svg::Anchor::kEnd
                                                     : Svg::Anchor::kMiddle;
    svg.text(near.x, box.bottom - 3, labels[p], anchor, kLabelSize, colours[p]);
  }
  return svg.finish();
}

}  // namespace bitsmith
