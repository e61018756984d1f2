#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace bitsmith {

struct KlPoint {
  std::string label;
  std::string series;  // points of one series share a colour, a line and an entry in the legend; empty for none
  int64_t bytes = 0;
  double kl = 0, standard_error = 0;
  std::string tip = {};  // shows when the pointer rests on the point
};

// An SVG of KL, on a logarithmic axis with error bars, against size. A KL of zero lies on the bottom line.
std::string kl_chart(std::span<const KlPoint> points, std::string_view title, std::string_view caption);

}  // namespace bitsmith
