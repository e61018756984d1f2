#include "store/saved_rows.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <utility>

namespace bitsmith {

void save_layer(const StepFolder& folder, std::string_view name, int layers, Json state,
                std::span<RowStore* const> stores) {
  if (!folder.saves()) return;
  const auto file_after = [&](int count) { return fmt::format("{}-rows-{}.f32", name, count % 2); };
  const File file(folder.path() / file_after(layers), File::Open::kCreate);
  int64_t offset = 0;
  for (const RowStore* store : stores) {
    store->export_bytes(
        [&](const void* data, int64_t bytes) { file.write_at(std::exchange(offset, offset + bytes), data, bytes); });
  }
  file.sync();
  state["layers"] = layers;
  state["checksums"].push_back(folder.checksum_of(file_after(layers)));
  folder.save(state);
  fs::remove(folder.path() / file_after(layers + 1));
}

void load_layer(const StepFolder& folder, const Json& state, std::span<RowStore* const> stores) {
  const File file(folder.path() / state["checksums"][0]["file"].get<std::string>(), File::Open::kRead);
  int64_t offset = 0;
  for (RowStore* store : stores) {
    store->import_bytes(
        [&](void* data, int64_t bytes) { file.read_at(std::exchange(offset, offset + bytes), data, bytes); });
  }
}

}  // namespace bitsmith
