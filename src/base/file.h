#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/types.h"

namespace bitsmith {

namespace fs = std::filesystem;

// False also where the system will not say, for which fs::exists throws.
bool exists_quietly(const fs::path& path);

// Also reads pipes. A file larger than `max_bytes` is an error.
std::string read_file(const fs::path& path, int64_t max_bytes);
// Writes beside `path`, then renames, so a reader sees the old file or the whole new one.
void write_file(const fs::path& path, std::string_view contents);

// A clone without Git LFS has a few lines of text in place of each large file. `start` is a file's first bytes.
void refuse_lfs_pointer(std::string_view start, std::string_view name);

// What the system knows of a file without reading it. Times are in nanoseconds.
struct FileStamp {
  int64_t size = 0, modified = 0;
  int64_t changed = 0;  // unlike `modified`, no program can set it back
  uint64_t inode = 0;
};

// An open file, read and written by offset from any thread. Errors name the file and the cause.
class File {
 public:
  enum class Open { kRead, kCreate, kUpdate };  // kCreate empties an existing file; kUpdate keeps it

  File(const fs::path& path, Open mode);
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const fs::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const;
  FileStamp stamp() const;
  // Of a few pieces from all over it.
  size_t sample_hash() const;
  void read_at(int64_t offset, void* data, int64_t bytes) const;
  void write_at(int64_t offset, const void* data, int64_t bytes) const;
  void resize(int64_t bytes) const;
  void sync() const;
  // Locks a writable file until it is closed, if its disk has locks. False if another holds it and `wait` is off.
  bool lock(bool wait) const;

 private:
  fs::path path_;
  int descriptor_;
};

// A whole file mapped read-only. If it is cut short or its disk fails, it reads as zeros from then on, and
// check_mapped_files() throws.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path) : MappedFile(File(path, File::Open::kRead)) {}
  explicit MappedFile(File file);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&&) = delete;
  ~MappedFile();

  Bytes bytes() const { return bytes_; }
  // It is an error if the bytes may differ from those that were mapped. A new file under its name changes nothing.
  void check_unchanged() const;

 private:
  File file_;
  FileStamp stamp_;
  size_t sample_hash_;
  mutable std::atomic<int64_t> checked_change_;
  Bytes bytes_;
};

// It is an error if a read of any mapping has failed. Whatever saves or prints a result asks first.
void check_mapped_files();
// For a process that goes on after the work that met such a failure has ended.
void forget_failed_reads();

// Takes part of a MappedFile out of the resident set. It stays readable. Never pass other memory.
void release_mapped(Bytes range);
// Reads part of a MappedFile in now, which is faster than a fault for each page.
void prefault_mapped(Bytes range);

// Empty, in `folder`, and gone once it is closed. `purpose` goes into the name that errors give.
File create_nameless_file(const fs::path& folder, std::string_view purpose);

}  // namespace bitsmith
