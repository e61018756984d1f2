#include "store/saved_rows.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/system.h"

namespace bitsmith {

bool LayerSaver::is_due() {
  asked_ = monotonic_seconds();
  bool due = folder_.saves() && asked_ >= due_;
  team_.broadcast([&](Parcel& parcel) { parcel.value(due); });
  return due;
}

void LayerSaver::save(int layers, Json state, std::span<RowStore* const> stores) {
  constexpr int64_t kSmallBytes = 32 << 20;
  constexpr double kWorkPerSave = 20;
  if (!team_.leads()) return;
  std::string name = name_ + "-rows-1.f32", last = name_ + "-rows-0.f32";
  if (fs::exists(folder_.path() / name)) std::swap(name, last);
  const File file(folder_.path() / name, File::Open::kCreate);
  int64_t offset = 0;
  for (const RowStore* store : stores) {
    store->export_bytes(
        [&](const void* data, int64_t bytes) { file.write_at(std::exchange(offset, offset + bytes), data, bytes); });
  }
  file.sync();
  state["layers"] = layers;
  state["checksums"].push_back(folder_.checksum_of(name));
  folder_.save(state);
  fs::remove(folder_.path() / last);
  if (const double end = monotonic_seconds(); offset > kSmallBytes) due_ = end + kWorkPerSave * (end - asked_);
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
