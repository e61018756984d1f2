#include "chart/svg.h"

#include <fmt/format.h>

#include "base/markup.h"
#include "text/utf8.h"

namespace bitsmith {

Svg::Svg(double width, double height, std::string_view title)
    : document_(fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0:.0f}" height="{1:.0f}" )"
                            R"(viewBox="0 0 {0:.0f} {1:.0f}" font-family="sans-serif">)"
                            "\n",
                            width, height)) {
  box(0, 0, width, height, "white");
  text(16, 26, title, Anchor::kStart, 15);
}

void Svg::text(double x, double y, std::string_view words, Anchor anchor, int size) {
  constexpr std::string_view kAnchors[] = {"start", "middle", "end"};
  document_ += fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" font-size="{}" fill="#222">{}</text>)"
                           "\n",
                           x, y, kAnchors[static_cast<int>(anchor)], size, escape_xml(repair_utf8(words)));
}

void Svg::line(double x1, double y1, double x2, double y2, std::string_view colour) {
  document_ += fmt::format(R"(<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" stroke="{}"/>)"
                           "\n",
                           x1, y1, x2, y2, colour);
}

void Svg::dot(double x, double y, std::string_view colour) {
  document_ += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="4" fill="{}"/>)"
                           "\n",
                           x, y, colour);
}

void Svg::box(double x, double y, double width, double height, std::string_view colour, std::string_view tip) {
  document_ += fmt::format(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}")", x, y, width,
                           height, colour);
  document_ += tip.empty() ? "/>\n" : fmt::format("><title>{}</title></rect>\n", escape_xml(repair_utf8(tip)));
}

}  // namespace bitsmith
