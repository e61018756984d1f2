#include "plan/probe_state.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace bitsmith {

std::optional<Json> ProbeState::load_record() {
  const std::optional<std::string> saved = cache_.load_bytes(key_);
  if (!saved) return std::nullopt;
  Json record = parse_json(*saved, "the saved measurements");
  layers_ = record.at("layers");
  stores_ = record.at("stores");
  return record;
}

bool ProbeState::load_rows(std::span<RowStore* const> stores) const {
  for (size_t store = 0; store < stores.size(); ++store) {
    if (!cache_.load_rows(rows_key(store), *stores[store])) return false;
  }
  return true;
}

void ProbeState::save(int layers, Json record, std::span<RowStore* const> stores) {
  const ProbeState earlier = *this;
  record["layers"] = layers_ = layers;
  record["stores"] = stores_ = stores.size();
  for (size_t store = 0; store < stores_; ++store) cache_.save_rows(rows_key(store), *stores[store]);
  cache_.save_bytes(key_, dump_json(record));
  if (earlier.layers_ != layers) earlier.remove_rows();
}

void ProbeState::clear() {
  cache_.remove(key_);
  remove_rows();
}

std::string ProbeState::rows_key(size_t store) const {
  return fmt::format("{} layer {} rows {}", key_, layers_, store);
}

void ProbeState::remove_rows() const {
  for (size_t store = 0; store < stores_; ++store) cache_.remove(rows_key(store));
}

}  // namespace bitsmith
