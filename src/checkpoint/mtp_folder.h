#pragma once

#include "checkpoint/output_folder.h"
#include "recipe/blueprint.h"

namespace bitsmith {

// The bits of a source's MTP head. It needs only headers, and a source without a head is an error.
Blueprint mtp_blueprint(const ModelFiles& source, DType type);

// The folder OUT-mtp beside a model. It is locked and written before the model, so that its faults show early, and
// delivered after it, so that a rerun never finds it in the way.
class MtpFolder {
 public:
  MtpFolder(const fs::path& model_output, Inputs inputs, bool overwrite);

  // As check_output, for a dry run.
  static void check(const fs::path& model_output, const Inputs& inputs, bool overwrite);

  void write(const ModelFiles& source, DType type, Backend& backend);
  void deliver();

 private:
  OutputFolder folder_;
  bool delivered_ = false;
};

}  // namespace bitsmith
