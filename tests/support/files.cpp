#include "support/files.h"

#include <unistd.h>

#include <cstdlib>
#include <string>

#include "base/error.h"

namespace bitsmith::testing {

std::filesystem::path test_data(std::string_view name) { return std::filesystem::path(BITSMITH_TEST_DATA) / name; }

TempFolder::TempFolder() {
  std::string pattern = (std::filesystem::temp_directory_path() / "bitsmith test XXXXXX").string();
  BITSMITH_CHECK(mkdtemp(pattern.data()) != nullptr);
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace bitsmith::testing
