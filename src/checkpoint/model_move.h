#pragma once

#include "base/file.h"
#include "checkpoint/model_names.h"

namespace bitsmith {

// The files below a folder.
FileSet files_in(const fs::path& folder);

// A whole model on its way to its output. The files that it replaces are only set aside, so a kill loses neither model.
struct ModelMove {
  fs::path from, to, aside;
  FileSet files, replaced;

  bool is_waiting(const std::string& name) const;
  // Takes up the move at any point.
  void complete() const;
};

}  // namespace bitsmith
