#include "store/rank_folder.h"

#include <fmt/format.h>

#include <random>
#include <vector>

#include "base/safe_write.h"
#include "store/result_cache.h"

namespace bitsmith {

namespace {

constexpr std::string_view kRankPrefix = "bitsmith-rank-";

fs::path ranks_parent() {
  const fs::path cache = default_cache_folder();
  return cache.empty() ? fs::temp_directory_path() : cache;
}

// The lock lies beside its folder, and comes before it and goes after it.
File take_new_lock() {
  fs::create_directories(ranks_parent());
  while (true) {
    const fs::path path = ranks_parent() / fmt::format("{}{:08x}.lock", kRankPrefix, std::random_device()());
    if (std::optional<File> lock = lock_path(path, false)) return std::move(*lock);
  }
}

void remove_locked(const File& lock) {
  std::error_code ignored;
  fs::remove_all(fs::path(lock.path()).replace_extension(), ignored);
  fs::remove(lock.path(), ignored);
}

}  // namespace

RankFolder::RankFolder() : lock_(take_new_lock()) { fs::create_directory(path()); }

RankFolder::~RankFolder() { remove_locked(lock_); }

fs::path RankFolder::path() const { return fs::path(lock_.path()).replace_extension(); }

void RankFolder::remove_abandoned() try {
  std::error_code absent;
  for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(ranks_parent(), absent), {})) {
    if (!path.filename().string().starts_with(kRankPrefix) || path.extension() != ".lock") continue;
    if (const std::optional<File> lock = lock_path(path, false)) remove_locked(*lock);
  }
} catch (const std::runtime_error&) {
  // What cannot be removed is no reason to refuse a job.
}

}  // namespace bitsmith
