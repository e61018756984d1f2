#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace bitsmith {

namespace {

std::string_view remedy_for(int cause) {
  if (cause == ENOSPC || cause == EDQUOT) return "; free some space or write to another disk";
  if (cause == EFBIG) return "; raise 'ulimit -f', or write to a disk with space for so large a file";
  if (cause == EACCES || cause == EPERM || cause == EROFS) return "; check the permissions, or use another place";
  return "";
}

[[noreturn]] void fail_on_file(std::string_view action, const fs::path& path) {
  const int cause = errno;
  fail(ErrorKind::kIo, "cannot {} {}: {}{}", action, path.string(), std::generic_category().message(cause),
       remedy_for(cause));
}

bool locks_unsupported(int cause) {
  constexpr int kCauses[] = {ENOSYS, ENOLCK, ENOTSUP, EOPNOTSUPP, EINVAL};
  return std::ranges::count(kCauses, cause) > 0;
}

// Some mounts have no flock, but do have record locks.
int lock_whole_file(int descriptor, bool wait) {
  if (flock(descriptor, LOCK_EX | (wait ? 0 : LOCK_NB)) == 0) return 0;
  if (!locks_unsupported(errno)) return -1;
  struct flock whole{};
  whole.l_type = F_WRLCK;
  whole.l_whence = SEEK_SET;
#ifdef __linux__
  // These belong to the open file, as flock does, and so also keep threads apart.
  return fcntl(descriptor, wait ? F_OFD_SETLKW : F_OFD_SETLK, &whole);
#else
  return fcntl(descriptor, wait ? F_SETLKW : F_SETLK, &whole);
#endif
}

}  // namespace

bool exists_quietly(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

void refuse_lfs_pointer(std::string_view start, std::string_view name) {
  constexpr size_t kLargestPointer = 1024;
  if (start.starts_with("version https://git-lfs") && start.size() < kLargestPointer) {
    fail(ErrorKind::kInput, "{} is a Git LFS pointer; fetch its contents with `git lfs pull` in its folder", name);
  }
}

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

File::File(const fs::path& path, Open mode) : path_(path) {
  const int flags = mode == Open::kRead ? O_RDONLY : O_RDWR | O_CREAT | (mode == Open::kCreate ? O_TRUNC : 0);
  descriptor_ = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_on_file(mode == Open::kRead ? "read" : "write", path);
}

File::File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

int64_t File::size() const { return stamp().size; }

FileStamp File::stamp() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_on_file("read", path_);
#ifdef __APPLE__
  const timespec modified = status.st_mtimespec, changed = status.st_ctimespec;
#else
  const timespec modified = status.st_mtim, changed = status.st_ctim;
#endif
  const auto nanoseconds = [](timespec time) {
    return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
  };
  return {status.st_size, nanoseconds(modified), nanoseconds(changed), status.st_ino};
}

size_t File::sample_hash() const {
  constexpr int64_t kSamples = 16, kSampleBytes = 4096;
  const int64_t bytes = size(), each = std::min(bytes, kSampleBytes);
  std::string samples(kSamples * each, '\0');
  for (int64_t s = 0; s < kSamples; ++s) read_at((bytes - each) * s / (kSamples - 1), samples.data() + s * each, each);
  return std::hash<std::string>()(samples);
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
#ifdef F_FULLFSYNC
  // Darwin's fsync stops at the drive's cache. Network file systems have only that.
  if (fcntl(descriptor_, F_FULLFSYNC) == 0) return;
#endif
  if (fsync(descriptor_) != 0) fail_on_file("write", path_);
}

bool File::lock(bool wait) const {
  while (lock_whole_file(descriptor_, wait) != 0) {
    if (!wait && (errno == EWOULDBLOCK || errno == EACCES)) return false;
    if (locks_unsupported(errno)) {
      static std::atomic<bool> warned = false;
      if (!warned.exchange(true)) {
        warn("the disk of {} has no file locks; do not let two runs write the same files", path_.string());
      }
      return true;
    }
    if (errno != EINTR) fail_on_file("lock", path_);
  }
  return true;
}

File create_nameless_file(const fs::path& folder, std::string_view purpose) {
  std::random_device entropy;
  File file(folder / fmt::format("bitsmith-{}-{:08x}{:08x}", purpose, entropy(), entropy()), File::Open::kCreate);
  fs::remove(file.path());
  return file;
}

}  // namespace bitsmith
