#pragma once

#include <cstdint>
#include <string>

#include "base/file.h"

// A model's name to local files, through the cache that Hugging Face's own libraries use.
namespace bitsmith {

struct HubOptions {
  std::string revision = "main";  // a branch, a tag or a commit; ignored for a folder
};

// An existing folder is returned as it is. Anything else must be a hub name, ORG/NAME: the files that the model
// needs are downloaded unless they are cached, and the result is the snapshot folder. Its files are symbolic links.
fs::path resolve_model(const std::string& name_or_folder, const HubOptions& options = {});

// Like resolve_model, for work that needs only the tokenizer and the chat template.
fs::path resolve_tokenizer(const std::string& name_or_folder, const HubOptions& options = {});

// Like resolve_model, for work that reads no tensor data. Weights that are not cached are not downloaded: they
// appear in a temporary folder as sparse files with the true header and size. The folder goes with this object.
class ModelHeaders {
 public:
  explicit ModelHeaders(const std::string& name_or_folder, const HubOptions& options = {});
  ~ModelHeaders();
  ModelHeaders(const ModelHeaders&) = delete;
  ModelHeaders& operator=(const ModelHeaders&) = delete;

  const fs::path& folder() const { return folder_; }
  // What resolve_model would still have to download.
  int64_t download_bytes() const { return download_bytes_; }

 private:
  fs::path folder_;
  bool temporary_ = false;
  int64_t download_bytes_ = 0;
};

}  // namespace bitsmith
