#pragma once

#include <utility>
#include <vector>

#include "base/json.h"
#include "format/matrix.h"
#include "format/shard_set.h"

// FP8 weights as Qwen, DeepSeek, compressed-tensors, ModelOpt and fbgemm store them: E4M3 codes, times a scale for
// each block, row or matrix.
namespace bitsmith {

using BlockSize = std::pair<int64_t, int64_t>;  // rows and columns

// Every block size that the config's quantization_config names, then the usual 128 × 128.
std::vector<BlockSize> fp8_block_sizes(const Json& config);

// Null if there are none.
const StoredTensor* find_fp8_scales(const ShardSet& shards, const std::string& codes_name);
// The scales, and those for activations or the KV cache, which are not needed to read the weights.
bool is_fp8_companion(std::string_view stored_name);

// One view for each matrix of `codes`. Empty if the scales fit neither rows, whole matrices nor a size of block.
std::vector<MatrixView> fp8_matrices(const StoredTensor& codes, const StoredTensor& scales,
                                     std::span<const BlockSize> block_sizes);

}  // namespace bitsmith
