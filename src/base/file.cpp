#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace bitsmith {

namespace {

[[noreturn]] void fail_on_file(std::string_view action, const fs::path& path) {
  const int cause = errno;
  const bool full = cause == ENOSPC || cause == EDQUOT || cause == EFBIG;
  fail(ErrorKind::kIo, "cannot {} {}: {}{}", action, path.string(), std::generic_category().message(cause),
       full ? "; free some space or write to another disk" : "");
}

void advise_pages(Bytes range, int advice) {
  if (range.empty()) return;
  static const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t lead = reinterpret_cast<uintptr_t>(range.data()) % page;
  madvise(const_cast<uint8_t*>(range.data()) - lead, range.size() + lead, advice);
}

}  // namespace

std::string read_file(const fs::path& path, int64_t max_bytes) {
  const File file(path, File::Open::kRead);
  std::string contents;
  const auto check_size = [&](int64_t bytes) {
    if (bytes > max_bytes) fail(ErrorKind::kInput, "{} is larger than the limit of {} bytes", path.string(), max_bytes);
  };
  check_size(file.size());
  contents.reserve(file.size());
  char block[1 << 16];
  while (const ssize_t count = read(file.descriptor(), block, sizeof(block))) {
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_on_file("read", path);
    contents.append(block, count);
    check_size(std::ssize(contents));
  }
  return contents;
}

void write_file(const fs::path& path, std::string_view contents) {
  const fs::path partial = fmt::format("{}.{}.partial", path.string(), getpid());
  try {
    const File file(partial, File::Open::kCreate);
    file.write_at(0, contents.data(), std::ssize(contents));
    file.sync();
    if (rename(partial.c_str(), path.c_str()) != 0) fail_on_file("write", path);
  } catch (const Error&) {
    unlink(partial.c_str());
    throw;
  }
}

File::File(const fs::path& path, Open mode) : path_(path) {
  const int flags = mode == Open::kRead ? O_RDONLY : O_RDWR | O_CREAT | (mode == Open::kCreate ? O_TRUNC : 0);
  descriptor_ = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_on_file(mode == Open::kRead ? "read" : "write", path);
}

File::File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

int64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_on_file("read", path_);
  return status.st_size;
}

void File::read_at(int64_t offset, void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, static_cast<char*>(data) + done, bytes - done, offset + done);
    if (count == 0) fail(ErrorKind::kInput, "{} ends before byte {}", path_.string(), offset + bytes);
    if (count < 0 && errno != EINTR) fail_on_file("read", path_);
    if (count > 0) done += count;
  }
}

void File::write_at(int64_t offset, const void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) fail_on_file("write", path_);
    if (count > 0) done += count;
  }
}

void File::resize(int64_t bytes) const {
  if (ftruncate(descriptor_, bytes) != 0) fail_on_file("write", path_);
}

void File::sync() const {
  if (fsync(descriptor_) != 0) fail_on_file("write", path_);
}

bool File::lock(bool wait) const {
  while (flock(descriptor_, LOCK_EX | (wait ? 0 : LOCK_NB)) != 0) {
    if (errno == EWOULDBLOCK) return false;
    if (errno != EINTR) fail_on_file("lock", path_);
  }
  return true;
}

MappedFile::MappedFile(const fs::path& path) {
  const File file(path, File::Open::kRead);
  const auto size = static_cast<size_t>(file.size());
  if (size == 0) return;
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (data == MAP_FAILED) fail_on_file("map", path);
  bytes_ = {static_cast<const uint8_t*>(data), size};
#ifdef MADV_HUGEPAGE
  // A token touches half a million small pages. File systems that cache in huge ones spare it those table walks.
  advise_pages(bytes_, MADV_HUGEPAGE);
#endif
}

MappedFile::MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<uint8_t*>(bytes_.data()), bytes_.size());
}

void release_mapped(Bytes range) { advise_pages(range, MADV_DONTNEED); }

void prefault_mapped(Bytes range) {
#ifdef MADV_POPULATE_READ
  advise_pages(range, MADV_POPULATE_READ);
#else
  advise_pages(range, MADV_WILLNEED);
#endif
  // In a virtual machine, the host maps a page that came from disk only when it is first read.
  const volatile uint8_t* bytes = range.data();
  for (size_t offset = 0; offset < range.size(); offset += 4096) {
    [[maybe_unused]] const uint8_t byte = bytes[offset];
  }
}

}  // namespace bitsmith
