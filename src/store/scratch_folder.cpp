#include "store/scratch_folder.h"

#include <fmt/format.h>

#include <random>

namespace bitsmith {

ScratchFolder::ScratchFolder(std::string_view purpose) {
  do {
    path_ = fs::temp_directory_path() / fmt::format("bitsmith-{}-{:08x}", purpose, std::random_device()());
  } while (!fs::create_directory(path_));
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace bitsmith
