#pragma once

#include <optional>
#include <string>

#include "checkpoint/inputs.h"
#include "hub/hub.h"
#include "model/model_files.h"
#include "store/paths.h"

namespace bitsmith {

// A model that a job reads: a folder or a hub name. At first only its headers are there, which is enough to price the
// job and to refuse it.
class Source {
 public:
  Source(std::string name, std::string revision)
      : name_(std::move(name)),
        revision_(std::move(revision)),
        headers_(std::in_place, name_, HubOptions{revision_}),
        folder_(headers_->folder()) {}

  const fs::path& folder() const { return folder_; }
  int64_t download_bytes() const { return headers_ ? headers_->download_bytes() : 0; }
  // Opens it if need be. download() and stand_in() put another object in its place.
  const ModelFiles& files() const { return files_ ? *files_ : files_.emplace(stand_in_.empty() ? folder_ : stand_in_); }

  // Adds what it fetched to `inputs`.
  void download(Inputs& inputs);
  // From now on files() are those of a folder that was made from this one.
  void stand_in(fs::path folder);

  // These need the download.
  std::optional<HubSnapshot> hub_origin() const;
  // The hub's name for it, or its folder's without the path to that.
  std::string published_name() const;

 private:
  std::string name_, revision_;
  std::optional<ModelHeaders> headers_;
  fs::path folder_, stand_in_;
  mutable std::optional<ModelFiles> files_;
};

// A folder's own name, without the path to it.
std::string folder_name(const fs::path& folder);

}  // namespace bitsmith
