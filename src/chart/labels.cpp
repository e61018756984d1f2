#include "chart/labels.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace bitsmith {

namespace {

bool continues_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

double distance_to(const Box& box, Spot place) {
  const Spot nearest = box.nearest_to(place);
  return std::hypot(nearest.x - place.x, nearest.y - place.y);
}

bool overlap(const Box& a, const Box& b) {
  constexpr double kGap = 4;
  return a.left < b.right + kGap && b.left < a.right + kGap && a.top < b.bottom && b.top < a.bottom;
}

// Around the point in eight directions, at growing distances.
std::vector<Box> candidate_boxes(Spot point, double width, double height) {
  constexpr Spot kDirections[] = {{1, -1}, {-1, 1}, {1, 0}, {-1, 0}, {0, -1}, {0, 1}, {1, 1}, {-1, -1}};
  std::vector<Box> boxes;
  for (const double reach : {8, 20, 34, 50, 68, 88}) {
    for (const Spot& way : kDirections) {
      const double step = reach / std::hypot(way.x, way.y);
      const double left = point.x + way.x * step + (way.x - 1) * width / 2;
      const double top = point.y + way.y * step + (way.y - 1) * height / 2;
      boxes.push_back({left, top, left + width, top + height});
    }
  }
  return boxes;
}

}  // namespace

Spot Box::nearest_to(Spot place) const { return {std::clamp(place.x, left, right), std::clamp(place.y, top, bottom)}; }

double text_width(std::string_view text, int size) {
  double ems = 0;
  for (const char byte : text) {
    if (continues_character(byte)) continue;
    const bool narrow = std::string_view(" .,:;-/()fijlrt").find(byte) != std::string_view::npos;
    const bool wide = static_cast<unsigned char>(byte) >= 0xE0 || byte == 'm' || byte == 'w';
    ems += wide ? 1 : narrow ? 0.38 : byte >= 'A' && byte <= 'Z' ? 0.76 : 0.63;
  }
  return ems * size;
}

std::string fit_text(std::string_view text, int size, double width) {
  if (text_width(text, size) <= width) return std::string(text);
  for (size_t kept = std::min<size_t>(text.size() / 2, 256); kept > 0; --kept) {
    size_t end = kept, start = text.size() - kept;
    while (end > 0 && continues_character(text[end])) --end;
    while (start < text.size() && continues_character(text[start])) ++start;
    std::string shorter = std::string(text.substr(0, end)) + "…" + std::string(text.substr(start));
    if (text_width(shorter, size) <= width) return shorter;
  }
  return "…";
}

std::vector<Box> place_labels(std::span<const Spot> points, std::span<const std::string> labels, int size,
                              std::span<const Spot> marks, const Box& frame) {
  constexpr int kRounds = 4;
  std::vector<Box> placed(points.size());
  const auto cost_of = [&](size_t index, const Box& box) {
    const double reach = distance_to(box, points[index]);
    double cost = std::round(reach);
    if (box.left < frame.left || box.right > frame.right || box.top < frame.top || box.bottom > frame.bottom) {
      cost += 5000;
    }
    for (size_t other = 0; other < points.size(); ++other) {
      if (other == index) continue;
      if (overlap(box, placed[other])) cost += 1000;
      // A label that is as near to another point could be taken for that one's.
      const double distance = distance_to(box, points[other]);
      cost += distance < 6 ? 500 : distance < 12 ? 25 : 0;
    }
    for (const Spot& mark : marks) cost += distance_to(box, mark) < 1 ? 12 : 0;
    return cost;
  };
  // Later rounds let the first labels make way for the last.
  for (int round = 0; round < kRounds; ++round) {
    for (size_t index = 0; index < points.size(); ++index) {
      double least = std::numeric_limits<double>::infinity();
      for (const Box& box : candidate_boxes(points[index], text_width(labels[index], size), size + 2)) {
        const double cost = cost_of(index, box);
        if (cost >= least) continue;
        least = cost;
        placed[index] = box;
      }
    }
  }
  return placed;
}

}  // namespace bitsmith
