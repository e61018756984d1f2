#pragma once

#include <string_view>

#include "base/file.h"

namespace bitsmith {

// A new folder in the system's temporary one. It goes with this object.
class ScratchFolder {
 public:
  explicit ScratchFolder(std::string_view purpose);
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

}  // namespace bitsmith
