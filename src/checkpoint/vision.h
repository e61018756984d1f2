#pragma once

#include <vector>

#include "format/shard_writer.h"
#include "model/model_files.h"

// Carries a vision tower along, unquantized and as mlx-vlm names it. The program never runs it.
namespace bitsmith {

bool has_vision_tower(const ModelFiles& source);
// It is an error if the source has no tower.
std::vector<TensorLayout> vision_layout(const ModelFiles& source, DType type);
void write_vision_tower(const ModelFiles& source, DType type, const ShardWriter& shards);

}  // namespace bitsmith
