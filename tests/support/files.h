#pragma once

#include <filesystem>
#include <string_view>

namespace bitsmith::testing {

// A file or folder under tests/data.
std::filesystem::path test_data(std::string_view name);

// A fresh folder, removed with its contents at the end of the scope. Its name has a space in it.
class TempFolder {
 public:
  TempFolder();
  ~TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace bitsmith::testing
