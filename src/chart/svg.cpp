#include "chart/svg.h"

#include <fmt/format.h>

#include "base/markup.h"
#include "base/utf8.h"

namespace bitsmith {

Svg::Svg(double width, double height, std::string_view title)
    : document_(fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0:.0f}" height="{1:.0f}" )"
                            R"(viewBox="0 0 {0:.0f} {1:.0f}" font-family="sans-serif">)"
                            "\n",
                            width, height)) {
  box(0, 0, width, height, "white");
  text(16, 26, title, Anchor::kStart, kTitleSize);
}

void Svg::text(double x, double y, std::string_view words, Anchor anchor, int size, std::string_view colour) {
  constexpr std::string_view kAnchors[] = {"start", "middle", "end"};
  document_ += fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" font-size="{}" fill="{}">{}</text>)"
                           "\n",
                           x, y, kAnchors[static_cast<int>(anchor)], size, colour, escape_xml(repair_utf8(words)));
}

void Svg::upright_text(double x, double y, std::string_view words) {
  document_ += fmt::format(R"svg(<g transform="rotate(-90 {:.1f} {:.1f})">)svg", x, y);
  text(x, y, words, Anchor::kMiddle);
  document_ += "</g>\n";
}

void Svg::line(double x1, double y1, double x2, double y2, std::string_view colour) {
  document_ += fmt::format(R"(<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" stroke="{}"/>)"
                           "\n",
                           x1, y1, x2, y2, colour);
}

void Svg::dot(double x, double y, std::string_view colour, std::string_view tip) {
  document_ += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="4" fill="{}")", x, y, colour);
  close_shape("circle", tip);
}

void Svg::box(double x, double y, double width, double height, std::string_view colour, std::string_view tip) {
  document_ += fmt::format(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}")", x, y, width,
                           height, colour);
  close_shape("rect", tip);
}

void Svg::close_shape(std::string_view element, std::string_view tip) {
  document_ += tip.empty() ? "/>\n" : fmt::format("><title>{}</title></{}>\n", escape_xml(repair_utf8(tip)), element);
}

}  // namespace bitsmith
