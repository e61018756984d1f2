#pragma once

#include "report/report.h"

namespace bitsmith {

// Holds a folder to what mlx-lm, mlx-swift-lm and LM Studio's engine ask, and adds a line to report.problems for each
// rule that it breaks. These loaders are stricter than ModelFiles, and some of them fail without a word.
void check_folder(const ModelFiles& model, Report& report);

}  // namespace bitsmith
