#pragma once

#include <map>
#include <optional>

#include "adapter/lora.h"
#include "model/model_files.h"

namespace bitsmith {

// A tensor that the adapter changes. A declared matrix is written under its MLX name, which readers prefer, so the form
// that the source has it in does not matter. Rows count through a whole stack.
struct MergedTensor {
  TensorLayout layout;
  std::vector<MatrixView> base;                      // end to end, all of one shape: the source's, or a saved one
  std::vector<std::pair<int64_t, LowRank>> updates;  // each with its first row
};

struct MergePlan {
  std::map<std::string, MergedTensor> tensors;  // by stored name
  int64_t vocabulary = 0;                       // a saved embedding may have added rows
  std::optional<int64_t> per_layer_vocabulary;  // if that embedding is replaced
  bool tied = false;                            // one that was trained apart from the head unties them
};

// Finds each of the adapter's modules in the source, from headers. One that is not there, or has another shape, is an
// error. The result points into both.
MergePlan plan_merge(const ModelFiles& source, const Lora& lora);

}  // namespace bitsmith
