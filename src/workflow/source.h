#pragma once

#include <optional>
#include <string>

#include "adapter/merged_model.h"
#include "checkpoint/inputs.h"
#include "hub/hub.h"
#include "model/model_files.h"
#include "store/paths.h"
#include "store/scratch_folder.h"

namespace bitsmith {

// The model that a job starts from: a folder or a hub name, with any adapter merged in. At first only its headers are
// there, which is enough to plan the job and to refuse it.
class Source {
 public:
  Source(std::string name, std::string revision, const std::optional<std::string>& adapter);

  // download() and merge() put another object in its place.
  const ModelFiles& files() const { return *files_; }
  int64_t download_bytes() const { return download_bytes_; }
  const std::optional<Lora>& adapter() const { return adapter_; }
  const MergeOutline& merge_outline() const { return merge_outline_; }
  std::optional<std::string> stray_tensor() const {
    return adapter_ ? merge_outline_.stray_tensor : files_->stray_tensor();
  }

  // Adds what it fetched to `inputs`.
  void download(Inputs& inputs);
  // After download(). Merges the adapter, if there is one, into `folder`, or into a temporary folder if that is empty.
  void merge(const fs::path& folder, Backend& backend);

  // These need the download too.
  std::optional<HubSnapshot> hub_origin() const;
  // The hub's name for it, or its folder's without the path to that.
  std::string published_name() const;
  // Changes with the model's files and the adapter's.
  std::string identity() const;

 private:
  std::string name_, revision_;
  fs::path folder_;  // without the adapter
  std::optional<Lora> adapter_;
  std::optional<ModelHeaders> headers_;
  std::optional<ScratchFolder> merged_;
  std::optional<ModelFiles> files_;
  int64_t download_bytes_ = 0;
  MergeOutline merge_outline_;
};

// A folder's own name, without the path to it.
std::string folder_name(const fs::path& folder);

}  // namespace bitsmith
