#pragma once

#include <string>
#include <string_view>

namespace bitsmith {

// The few shapes that the charts need, in pixels from the top left. Text is escaped; colours are the caller's own.
class Svg {
 public:
  enum class Anchor { kStart, kMiddle, kEnd };
  static constexpr int kTitleSize = 15;

  Svg(double width, double height, std::string_view title);

  void text(double x, double y, std::string_view words, Anchor anchor = Anchor::kStart, int size = 12,
            std::string_view colour = "#222");
  // Centred on the place, and read from the bottom up.
  void upright_text(double x, double y, std::string_view words);
  void line(double x1, double y1, double x2, double y2, std::string_view colour);
  // `tip` shows when the pointer rests on the shape.
  void dot(double x, double y, std::string_view colour, std::string_view tip = {});
  void box(double x, double y, double width, double height, std::string_view colour, std::string_view tip = {});
  std::string finish() const { return document_ + "</svg>\n"; }

 private:
  void close_shape(std::string_view element, std::string_view tip);

  std::string document_;
};

}  // namespace bitsmith
