#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "store/model_identity.h"
#include "store/row_store.h"

namespace bitsmith {

inline constexpr int64_t kMaxCacheBytes = 8'000'000'000;

// BITSMITH_CACHE, else bitsmith under XDG_CACHE_HOME or ~/.cache. Empty if there is no home.
fs::path default_cache_folder();

// Slow results, each under a key that spells out all that it depends on. The least recently used go first when the
// folder is full. It never fails: an entry that is damaged or cannot be written costs a warning and the time.
class ResultCache {
 public:
  // With an empty folder nothing is kept.
  explicit ResultCache(fs::path folder, int64_t max_bytes = kMaxCacheBytes);

  std::optional<std::string> load_bytes(std::string_view key) const;
  void save_bytes(std::string_view key, std::string_view bytes) const;
  // Fills `rows`, which has the shape that was saved. After false its values are unspecified.
  bool load_rows(std::string_view key, RowStore& rows) const;
  void save_rows(std::string_view key, const RowStore& rows) const;

 private:
  class Reader;
  class Writer;

  fs::path entry_path(std::string_view key) const;
  bool load(std::string_view key, FunctionRef<void(Reader&)> read) const;
  void save(std::string_view key, int64_t bytes, FunctionRef<void(Writer&)> write) const;
  void make_room(int64_t bytes) const;

  fs::path folder_;
  int64_t max_bytes_;
};

}  // namespace bitsmith
