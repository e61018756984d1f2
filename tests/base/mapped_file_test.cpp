#include <gtest/gtest.h>

#include <fstream>
#include <optional>

#include "base/file.h"
#include "support/files.h"

namespace bitsmith::testing {
namespace {

std::optional<int64_t> resident_file_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (int64_t kilobytes = 0; word == "RssFile:" && status >> kilobytes) return 1024 * kilobytes;
  }
  return {};
}

// A file that was written in large pieces is cached in runs of many pages, and reading one page maps its whole run.
TEST(MappedFiles, PiecesThatAreReadAndReleasedInTurnDoNotStayResident) {
  constexpr size_t kWritten = 1 << 20, kRead = 256 << 10, kSize = 64 * kWritten;
  if (!resident_file_bytes()) GTEST_SKIP() << "only Linux counts mapped pages";
  const TempFolder folder;
  {
    std::ofstream file(folder / "weights", std::ios::binary);
    for (size_t at = 0; at < kSize; at += kWritten) file << std::string(kWritten, 1);
  }
  const MappedFile mapped(folder / "weights");
  const int64_t before = resident_file_bytes().value();
  size_t sum = 0;
  for (size_t at = 0; at < kSize; at += kRead) {
    const Bytes piece = mapped.bytes().subspan(at, kRead);
    for (const auto byte : piece) sum += static_cast<size_t>(byte);
    release_mapped(piece);
  }
  EXPECT_EQ(sum, kSize);
  EXPECT_LT(resident_file_bytes().value() - before, 8 << 20);
}

}  // namespace
}  // namespace bitsmith::testing
