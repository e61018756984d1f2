#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "base/file.h"
#include "base/json.h"
#include "base/thread_pool.h"

namespace bitsmith {

// Ends the name of a step's record, which lies beside its folder.
inline constexpr std::string_view kRecordExtension = ".saved";

// The files below a folder, with "/" between the parts of a name.
std::set<std::string> files_in(const fs::path& folder);

// Where one step of a job keeps what a rerun needs: a folder, and one record of the step's key and state. The state is
// a JSON object, whose list "checksums" covers all that is saved in the folder.
class StepFolder {
 public:
  // Saves nothing. `path` may still be used for files that last one run.
  explicit StepFolder(fs::path path = {}) : path_(std::move(path)) {}
  // `before_save` throws if the results may no longer be what the key says.
  StepFolder(
      fs::path path, std::string key, ThreadPool& pool, std::function<void()> before_save = [] {})
      : path_(std::move(path)), key_(std::move(key)), pool_(&pool), before_save_(std::move(before_save)) {}

  // {"key", "state"} as the folder's record has them. Null if that is absent or damaged.
  static Json read_record(const fs::path& folder);

  const fs::path& path() const { return path_; }
  bool saves() const { return pool_ != nullptr; }

  // The last state that was saved under the key, or null. Damage is a warning, and gives null too. Files that no
  // checksum covers are removed.
  Json load() const;
  // A kill at any moment leaves this state or the one before.
  void save(const Json& state) const;
  // With no state but the checksums of all its files.
  void save_whole() const;
  // An entry for "checksums". By default, of the whole file.
  Json checksum_of(const std::string& file, int64_t offset = 0, std::optional<int64_t> bytes = {}) const;
  bool matches(const Json& checksum) const;
  // The record goes first.
  void remove() const;
  void clear() const;

 private:
  fs::path path_;
  std::string key_;
  ThreadPool* pool_ = nullptr;
  std::function<void()> before_save_;
};

}  // namespace bitsmith
