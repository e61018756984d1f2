#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// Finds room for the names of a chart's points. All is in pixels from the top left.
namespace bitsmith {

struct Spot {
  double x = 0, y = 0;
};

struct Box {
  double left = 0, top = 0, right = 0, bottom = 0;

  Spot nearest_to(Spot place) const;
};

// About the width of the text in a sans-serif face, erring on the wide side.
double text_width(std::string_view text, int size);
// With its middle left out if it is wider than `width`.
std::string fit_text(std::string_view text, int size, double width);

// A box for each label, inside `frame` and near its point. As far as there is room, it covers no other label, no point
// and none of `marks`, which trace the lines.
std::vector<Box> place_labels(std::span<const Spot> points, std::span<const std::string> labels, int size,
                              std::span<const Spot> marks, const Box& frame);

}  // namespace bitsmith
