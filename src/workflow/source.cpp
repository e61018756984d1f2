#include "workflow/source.h"

#include <utility>

#include "base/system.h"

namespace bitsmith {

Source::Source(std::string name, std::string revision, const std::optional<std::string>& adapter)
    : name_(std::move(name)), revision_(std::move(revision)) {
  if (adapter) adapter_.emplace(*adapter);
  folder_ = headers_.emplace(name_, HubOptions{revision_}).folder();
  download_bytes_ = headers_->download_bytes();
  if (adapter_) merge_outline_ = outline_merged_model(folder_, *adapter_, merged_.emplace("merged").path());
  files_.emplace(adapter_ ? merged_->path() : folder_);
}

void Source::download(Inputs& inputs) {
  if (folder_ == name_) return;
  const fs::path fetched = resolve_model(name_, {revision_});
  inputs.add_model(fetched);
  if (std::exchange(folder_, fetched) == fetched || adapter_) return;
  files_.emplace(folder_);
  headers_.reset();
}

void Source::merge(const fs::path& folder, Backend& backend) {
  if (!adapter_) return;
  files_.reset();
  headers_.reset();
  merged_.reset();
  const fs::path place = folder.empty() ? merged_.emplace("merged").path() / "model" : folder;
  write_merged_model(folder_, *adapter_, place, backend);
  return_freed_memory();
  files_.emplace(place);
}

std::optional<HubSnapshot> Source::hub_origin() const {
  if (folder_ == name_) return hub_snapshot(folder_);
  return HubSnapshot{name_, folder_.filename().string()};
}

std::string Source::published_name() const {
  const std::optional<HubSnapshot> hub = hub_origin();
  return hub ? hub->name : folder_name(folder_);
}

std::string Source::identity() const {
  return model_identity(folder_) + (adapter_ ? model_identity(adapter_->folder()) : "");
}

std::string folder_name(const fs::path& folder) { return resolve_path(folder).filename().string(); }

}  // namespace bitsmith
