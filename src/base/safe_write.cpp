#include "base/safe_write.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/error.h"

namespace bitsmith {

namespace {

// A rename lasts only once its folder is on disk. Some file systems cannot sync a folder, and there is no other way.
void sync_parent(const fs::path& path) {
  const int folder = open(path.has_parent_path() ? path.parent_path().c_str() : ".", O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
#ifdef F_FULLFSYNC
  if (fcntl(folder, F_FULLFSYNC) != 0) fsync(folder);
#else
  fsync(folder);
#endif
  close(folder);
}

File open_partial(const fs::path& path) {
  return lock_path(path.parent_path() / fmt::format(".{}{}", path.filename().string(), kPartialSuffix), true).value();
}

void copy_contents(const File& from, const File& to) {
  std::vector<char> piece(1 << 20);
  for (int64_t offset = 0, size = from.size(); offset < size; offset += std::ssize(piece)) {
    const int64_t bytes = std::min<int64_t>(std::ssize(piece), size - offset);
    from.read_at(offset, piece.data(), bytes);
    to.write_at(offset, piece.data(), bytes);
  }
}

}  // namespace

void write_file(const fs::path& path, std::string_view contents) {
  replace_file(path, [&](const File& file) { file.write_at(0, contents.data(), std::ssize(contents)); });
}

void replace_file(const fs::path& path, FunctionRef<void(const File&)> write) {
  const File partial = open_partial(path);
  try {
    partial.resize(0);
    write(partial);
    check_mapped_files();
    partial.sync();
    move_file(partial.path(), path);
  } catch (...) {
    unlink(partial.path().c_str());
    throw;
  }
}

void check_replaceable(const fs::path& path) {
  const File partial = open_partial(path);
  unlink(partial.path().c_str());
}

bool move_folder(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error == std::errc::cross_device_link && from.parent_path() != to.parent_path()) return false;
  if (error) {
    fail(ErrorKind::kIo, "cannot write {}: {}; check its folder, or write somewhere else", to.string(),
         error.message());
  }
  sync_parent(to);
  return true;
}

void move_file(const fs::path& from, const fs::path& to) {
  if (move_folder(from, to)) return;
  replace_file(to, [&](const File& copy) { copy_contents(File(from, File::Open::kRead), copy); });
  fs::remove(from);
}

std::optional<File> lock_path(const fs::path& path, bool wait) {
  while (true) {
    struct stat named{}, held{};
    // Writing through a link would change another file.
    if (lstat(path.c_str(), &named) == 0 && (S_ISLNK(named.st_mode) || named.st_nlink > 1)) unlink(path.c_str());
    File file(path, File::Open::kUpdate);
    if (!file.lock(wait)) return std::nullopt;
    // The last holder may have taken the name away between the open and the lock.
    if (stat(path.c_str(), &named) == 0 && fstat(file.descriptor(), &held) == 0 && named.st_ino == held.st_ino) {
      return file;
    }
  }
}

}  // namespace bitsmith
