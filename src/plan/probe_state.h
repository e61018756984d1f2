#pragma once

#include <span>
#include <string>

#include "base/json.h"
#include "store/result_cache.h"

namespace bitsmith {

// An unfinished measurement between two layers, in the cache. Rows are keyed by their layer and the record is saved
// last, so a kill at any moment leaves a whole state.
class ProbeState {
 public:
  // Keeps nothing.
  ProbeState() = default;
  ProbeState(ResultCache cache, std::string key) : cache_(std::move(cache)), key_(std::move(key)) {}

  // The record of the last save, if there is one.
  std::optional<Json> load_record();
  // In the order in which they were saved. After false their values are unspecified.
  bool load_rows(std::span<RowStore* const> stores) const;
  // `record` is an object.
  void save(int layers, Json record, std::span<RowStore* const> stores);
  void clear();

 private:
  std::string rows_key(size_t store) const;
  void remove_rows() const;

  ResultCache cache_{fs::path()};
  std::string key_;
  int layers_ = 0;
  size_t stores_ = 0;
};

}  // namespace bitsmith
