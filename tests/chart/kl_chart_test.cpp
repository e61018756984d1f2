#include "chart/kl_chart.h"

#include <gmock/gmock.h>

#include "chart/labels.h"
#include "chart/ticks.h"

namespace bitsmith {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pointwise;

TEST(Chart, TicksAreRoundNumbers) {
  EXPECT_THAT(linear_ticks(54.9, 113.3), ElementsAre(60, 70, 80, 90, 100, 110));
  EXPECT_THAT(logarithmic_ticks(0.008, 0.3), Pointwise(DoubleNear(1e-12), {0.01, 0.02, 0.05, 0.1, 0.2}));
  EXPECT_THAT(logarithmic_ticks(0.0205, 0.049), Pointwise(DoubleNear(1e-12), {0.025, 0.03, 0.035, 0.04, 0.045}));
  EXPECT_EQ(plain_number(131.4, 2), "130");
  EXPECT_EQ(plain_number(2e-5, 3), "0.00002");
}

TEST(Chart, LabelsOfCrowdedPointsStayApart) {
  std::vector<Spot> points;
  for (int i = 0; i < 8; ++i) points.push_back({300.0 + 5 * i, 200.0 + 3 * i});
  const std::vector<std::string> labels(points.size(), "calibrated-4bit");
  const std::vector<Box> boxes = place_labels(points, labels, 12, {}, {0, 0, 600, 400});
  for (size_t a = 0; a < boxes.size(); ++a) {
    for (size_t b = 0; b < a; ++b) {
      EXPECT_TRUE(boxes[a].right <= boxes[b].left || boxes[b].right <= boxes[a].left ||
                  boxes[a].bottom <= boxes[b].top || boxes[b].bottom <= boxes[a].top);
    }
  }
}

TEST(Chart, PointsGoByTheirNames) {
  const KlPoint points[] = {{"three", "ours", 3'000'000, 0.2, 0.01}, {std::string(300, 'x'), "", 4'000'000, 0, 0}};
  const std::string svg = kl_chart(points, "A title", "A caption");
  for (const char* text : {">three<", ">ours<", "x…x", ">A title<", "lower is better", ">3.2<"}) {
    EXPECT_THAT(svg, HasSubstr(text));
  }
}

}  // namespace
}  // namespace bitsmith
