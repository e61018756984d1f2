#include "job/source.h"

#include <utility>

namespace bitsmith {

void Source::download(Inputs& inputs) {
  if (folder_ == name_) return;
  const fs::path fetched = resolve_model(name_, {revision_});
  inputs.add_model(fetched);
  if (std::exchange(folder_, fetched) != fetched) stand_in({});
  headers_.reset();
}

void Source::stand_in(fs::path folder) {
  files_.reset();
  stand_in_ = std::move(folder);
}

std::optional<HubSnapshot> Source::hub_origin() const {
  if (folder_ == name_) return hub_snapshot(folder_);
  return HubSnapshot{name_, folder_.filename().string()};
}

std::string Source::published_name() const {
  const std::optional<HubSnapshot> hub = hub_origin();
  return hub ? hub->name : folder_name(folder_);
}

std::string folder_name(const fs::path& folder) { return resolve_path(folder).filename().string(); }

}  // namespace bitsmith
