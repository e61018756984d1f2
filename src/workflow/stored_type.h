#pragma once

#include <optional>

#include "backend/backend.h"
#include "model/model_files.h"

namespace bitsmith {

// The type of a build's scales and unquantized tensors, which is also the one that MLX computes in: that of --dtype,
// or else the source's. It reads only headers.
DType usual_type(const ModelFiles& source, std::optional<DType> asked);

// The same, after a short pass over the weights if that is float16. Where an activation would overflow, the source's
// own float16 gives way to bfloat16, and one that was asked for is an error.
DType safe_type(const ModelFiles& source, std::optional<DType> asked, Backend& backend);

}  // namespace bitsmith
