#include "base/json.h"

#include <gmock/gmock.h>

#include <cmath>
#include <ctime>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "support/errors.h"
#include "support/files.h"

namespace bitsmith::testing {
namespace {

// What Python's json.dumps gives with indent=2.
constexpr std::string_view kFromPython = R"({
  "NaN": "a \"NaN\" null \\",
  "range": [
    null,
    -Infinity,
    0.5,
    Infinity
  ],
  "inner": {
    "none": null,
    "loss": NaN,
    "empty": []
  }
}
)";

TEST(PythonJson, NonFiniteNumbersAreReadAndWrittenBack) {
  const TempFolder folder;
  write_file(folder / "in.json", kFromPython);
  const Json value = read_json(folder / "in.json");
  EXPECT_EQ(value["range"], Json({nullptr, -HUGE_VAL, 0.5, HUGE_VAL}));
  EXPECT_TRUE(std::isnan(read_sorted_json(folder / "in.json")["inner"]["loss"].get<double>()));
  write_json(folder / "out.json", value);
  EXPECT_EQ(read_file(folder / "out.json", 1000), kFromPython);
}

TEST(PythonJson, RequestsStayStrictAndSoDoesTheRestOfAFile) {
  EXPECT_THAT(error_of([] { parse_json("[NaN]", "body"); }), ::testing::HasSubstr("body: not valid JSON"));
  for (const char* text : {"-NaN", "[1Infinity]", "{NaN: 1}", "NaNa", "\"NaN\\", "inf", ""}) {
    EXPECT_THAT(error_of([&] { parse_python_json(text, "file"); }), ::testing::HasSubstr("not valid JSON")) << text;
  }
}

TEST(JsonKeys, ARepeatedKeyKeepsItsFirstPlaceAndLastValue) {
  EXPECT_EQ(dump_json(parse_json(R"({"b": 1, "a": {"b": 2}, "b": [3]})", "text")), R"({"b":[3],"a":{"b":2}})");
}

TEST(JsonKeys, AreNotComparedWithAllBeforeThem) {
  std::string text = "{\"a\":0";
  for (int key = 0; key < 100'000; ++key) text += ",\"" + std::to_string(key) + "\":0";
  const std::clock_t start = std::clock();
  EXPECT_EQ(parse_python_json(text + "}", "text").size(), 100'001U);
  EXPECT_LT(std::clock() - start, 5 * CLOCKS_PER_SEC) << "five billion comparisons take far longer";
}

}  // namespace
}  // namespace bitsmith::testing
