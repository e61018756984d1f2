#pragma once

#include "base/file.h"
#include "checkpoint/model_names.h"

namespace bitsmith {

// A whole model on its way to its output. The files that it replaces are only set aside, so a kill loses neither model.
// config.json leaves first and arrives last, so no mixture of the two ever loads.
struct ModelMove {
  fs::path from, to, aside;
  FileSet files, replaced;

  void run() const;
  // Puts both models back where they were, from any point of run() or of itself. If a file that is not among `files`
  // has the name of an earlier one, that is an error, and nothing is moved.
  void undo() const;
};

}  // namespace bitsmith
