#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace bitsmith {

// A file that may be on a disk or on the hub. `read` gives the bytes from an offset, all of which are in the file.
struct ByteSource {
  std::string name;  // for errors
  int64_t size = 0;
  std::function<std::string(int64_t offset, int64_t bytes)> read;
  int64_t block_bytes = 4096;  // the least that is worth a call
};

// The directory of a zip file whose members are not compressed.
class ZipArchive {
 public:
  explicit ZipArchive(ByteSource source);
  ~ZipArchive();
  ZipArchive(const ZipArchive&) = delete;
  ZipArchive& operator=(const ZipArchive&) = delete;

  struct Extent {
    int64_t offset = 0, bytes = 0;
  };

  // Members are named without the top folder, whose name is the file's as it was first saved.
  bool contains(const std::string& member) const;
  // Where a member lies in the file. It is an error if it is missing or compressed.
  Extent locate(const std::string& member);
  std::string read(const std::string& member, int64_t max_bytes);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bitsmith
