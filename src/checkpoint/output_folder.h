#pragma once

#include <optional>

#include "base/file.h"

namespace bitsmith {

// Refuses an output that is the source, or that holds anything unless `overwrite` is set. It changes nothing.
void check_output(const fs::path& output, const fs::path& source, bool overwrite);

// A model is built in a locked work folder and moved into place at the end, so a killed run leaves nothing that loads.
// The work folder is OUT.partial-bitsmith, or lies inside OUT if that exists: it may then be a disk of its own.
class OutputFolder {
 public:
  // `source` may be empty. What an earlier run left in the work folder is still there.
  OutputFolder(const fs::path& output, const fs::path& source, bool overwrite);
  // Removes the work folder, unless keep_on_failure is set.
  ~OutputFolder();
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  const fs::path& work() const { return work_; }
  void clear() const;
  void require_space(int64_t bytes) const;
  void keep_on_failure(bool keep) { keep_ = keep; }
  // Replaces the model files of an existing folder, and leaves its other contents alone.
  void commit();

 private:
  fs::path output_, work_;
  std::optional<File> lock_;
  bool keep_ = false;
};

}  // namespace bitsmith
