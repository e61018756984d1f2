#pragma once

#include <span>

#include "recipe/blueprint.h"
#include "text/boundary_tokens.h"

// config.json for the folders that are written.
namespace bitsmith {

// The source's config with every field spelled as MLX loaders read it, and the blueprint's quantization.
// A model that they cannot express is an error.
Json mlx_config(const Json& source, const Blueprint& blueprint, const BoundaryTokens& boundaries, bool keep_vision);
// In the place of whatever ids the config has.
void write_boundary_tokens(const BoundaryTokens& boundaries, Json& config);

// The source's config with no trace of quantization, for weights of `type`.
Json dense_config(const Json& source, DType type, bool keep_vision);

// For the folder of the source's MTP head, as mlx-vlm reads it.
Json mtp_config(const Json& source, const Blueprint& head);

}  // namespace bitsmith
