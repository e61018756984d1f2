#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/thread_pool.h"

namespace bitsmith {

// Whether a file of this name, relative to a model's folder, can change what the model computes: weights, configs,
// tokenizer files and chat templates.
bool defines_model(const fs::path& name);
// Those that the folder has, and the shards that its index names, in order.
std::vector<fs::path> defining_files(const fs::path& folder);
// The safetensors files that the folder's index names. None if it is missing or damaged.
std::vector<fs::path> indexed_shards(const fs::path& folder);

// Changes when one of the defining files does, or may have. It reads each one's FileStamp and a sample of its bytes.
std::string model_identity(const fs::path& folder);

// Reads all of those files, and so is the same for a copy, and after a change of permissions or dates.
std::string content_identity(const fs::path& folder, ThreadPool& pool);

// Weights are read all through a run, so a model that is saved again meanwhile would give a mixture of two.
class ModelWatch {
 public:
  // Make it before the model is opened.
  explicit ModelWatch(fs::path folder);
  // It is an error if a file has changed or gone since.
  void check() const;

 private:
  fs::path folder_;
  std::map<fs::path, std::string> summaries_;
};

}  // namespace bitsmith
