#pragma once

#include "recipe/blueprint.h"
#include "store/step_folder.h"

namespace bitsmith {

// The bits of a source's MTP head. It needs only headers, and a source without a head is an error.
Blueprint mtp_blueprint(const ModelFiles& source, DType type);

// Writes the head, unless an earlier run left it whole in the folder.
void write_mtp_head(const ModelFiles& source, DType type, const StepFolder& folder, Backend& backend);

}  // namespace bitsmith
