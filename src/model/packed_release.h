#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "format/matrix.h"
#include "format/shard_set.h"

namespace bitsmith {

// The tensor of this name, or the packed codes that stand in the place of that ".weight". Null if there is neither.
const StoredTensor* find_weight(const ShardSet& shards, const std::string& name);

// Whole-number weights as GPTQ, AWQ and compressed-tensors publish them. The shapes give the layout and the bits, and
// the settings what shapes cannot show.
class PackedRelease {
 public:
  struct Matrix {
    MatrixView view;
    std::vector<const StoredTensor*> parts;
  };

  // `shards` must outlive it. Variants that are not read are refused by name.
  PackedRelease(const fs::path& folder, const ShardSet& shards, const Json& config);

  // `codes` is what find_weight gives.
  Matrix read(const StoredTensor& codes, int64_t rows, int64_t cols) const;
  // [rows, cols] of a matrix that no config describes, such as a vision tower's. Empty if its tensors do not tell.
  Shape shape_of(const StoredTensor& codes) const;

 private:
  class Reader;

  std::string folder_;
  const ShardSet& shards_;
  std::vector<int64_t> group_sizes_;  // all that the settings name
  std::vector<int64_t> bits_;         // the same
  bool zeros_less_one_ = true;
};

// Whether PackedRelease is the one to read this tensor.
bool holds_packed_codes(const StoredTensor& tensor);
// The name of the weights that such codes stand for.
std::string unpacked_name(const StoredTensor& codes);
// Whether this tensor only helps to decode another, of FP8 or packed codes.
bool is_companion(const ShardSet& shards, const std::string& name);

}  // namespace bitsmith
