#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/units.h"
#include "support/errors.h"
#include "support/files.h"

namespace bitsmith::testing {
namespace {

using ::testing::HasSubstr;

TEST(Sizes, AreDecimalUnlessTheySayOtherwise) {
  EXPECT_EQ(parse_size("20GB", "--size"), 20'000'000'000);
  EXPECT_EQ(parse_size(" 512 mb", "--size"), 512'000'000);
  EXPECT_EQ(parse_size("1.5GiB", "--size"), 3LL << 29);
  EXPECT_EQ(parse_size("20012590336", "--size"), 20'012'590'336);
  for (const char* text : {"", "GB", "-1GB", "0", "1.2.3GB", "1,5GB", "20G B2", "99999999TB"}) {
    EXPECT_THAT(error_of([&] { parse_size(text, "--size"); }), HasSubstr("--size")) << text;
  }
}

TEST(JsonInput, TakesAByteOrderMarkAndKeepsKeyOrder) {
  EXPECT_EQ(dump_json(parse_json("\xEF\xBB\xBF{\r\n\"z\": 1, \"a\": 2}\r\n", "text")), R"({"z":1,"a":2})");
}

TEST(JsonInput, RefusesDepthAndWidthPastTheLimits) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(parse_json(nested(kMaxJsonDepth), "text").is_array());
  EXPECT_TRUE(parse_json("\"\\\"" + nested(1000) + "\"", "text").is_string());
  EXPECT_THAT(error_of([&] { parse_json(nested(kMaxJsonDepth + 1), "deep.json"); }),
              HasSubstr("deep.json: JSON is nested"));
  std::string wide = "{\"a\":0";
  for (int key = 0; key < kMaxJsonKeys; ++key) wide += ",\"" + std::to_string(key) + "\":0";
  EXPECT_THAT(error_of([&] { parse_json(wide + "}", "wide.json"); }), HasSubstr("keys"));
  EXPECT_THAT(error_of([] { parse_json("{\"a\": }", "bad.json"); }), HasSubstr("bad.json: not valid JSON"));
}

TEST(Files, AFailedWriteLeavesNothingBehind) {
  const TempFolder folder;
  fs::create_directories(folder / "taken" / "inner");
  EXPECT_THAT(error_of([&] { write_file(folder / "taken", "text"); }), HasSubstr("taken"));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(Files, ReadingStopsAtTheLimit) {
  const TempFolder folder;
  write_file(folder / "file", "12345");
  EXPECT_EQ(read_file(folder / "file", 5), "12345");
  EXPECT_THAT(error_of([&] { read_file(folder / "file", 4); }), HasSubstr("limit"));
  EXPECT_THAT(error_of([] { read_file("/dev/zero", 100'000); }), HasSubstr("limit"));
}

TEST(Log, ControlCharactersStayText) {
  EXPECT_EQ(printable("a\n\x1b[2Jé"), "a\\x0a\\x1b[2Jé");
  EXPECT_EQ(printable("\xc2\x9b \xe2\x80\xa8 \xef\xbf\xbf \x9b"), "\\u009b \\u2028 \\uffff \xef\xbf\xbd");
}

}  // namespace
}  // namespace bitsmith::testing
