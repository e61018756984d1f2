#pragma once

#include <string>
#include <string_view>

namespace bitsmith {

// The few shapes that the charts need, in pixels from the top left. Text is escaped; colours are the caller's own.
class Svg {
 public:
  enum class Anchor { kStart, kMiddle, kEnd };

  Svg(double width, double height, std::string_view title);

  void text(double x, double y, std::string_view words, Anchor anchor = Anchor::kStart, int size = 12);
  void line(double x1, double y1, double x2, double y2, std::string_view colour);
  void dot(double x, double y, std::string_view colour);
  // `tip` shows when the pointer rests on the box.
  void box(double x, double y, double width, double height, std::string_view colour, std::string_view tip = {});
  std::string finish() const { return document_ + "</svg>\n"; }

 private:
  std::string document_;
};

}  // namespace bitsmith
