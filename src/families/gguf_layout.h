#pragma once

#include <map>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "blocks/tensor_info.h"

// What llama.cpp's converter makes of a family's tensors. It stores every norm as its true gain.
namespace bitsmith {

// From `start` on, runs of `width` values that a source has as [outer, inner] lie as [inner, outer], again and again.
struct Transposition {
  int64_t outer = 1, inner = 1, width = 1, start = 0;

  bool moves() const { return outer > 1 && inner > 1; }
  // Where the source's value of this index lies.
  int64_t place(int64_t index) const;
};

struct GgufModule {
  std::string name;            // inside the layer, without ".weight" or ".bias"
  Transposition outputs = {};  // of a matrix's rows, and of a vector
  Transposition inputs = {};   // of a matrix's columns
  bool negative_exp = false;   // −exp(x) is stored
};

struct GgufLayout {
  std::string architecture;                   // empty: this family's files are not read
  std::map<std::string, GgufModule> modules;  // by role, without ".weight" or ".bias"
  std::map<std::string, double> settings;     // metadata below the architecture, which shapes do not show
  bool drops_spare_rows = false;              // the embedding may end at the last token

  GgufLayout() = default;
  // With the names that most architectures share.
  GgufLayout(std::string architecture_name, const AttentionShape& attention, double rotary_base);

  // For architectures whose queries and keys have the two values of each rotated pair side by side.
  void interleave_rotary_pairs(const AttentionShape& attention);

  const GgufModule& module(const TensorInfo& tensor) const;
  // "blk.3.attn_q.weight". With `in_place_of`, the name of that module in the same place.
  std::string stored_name(const TensorInfo& tensor, std::string_view in_place_of = {}) const;
};

// Modules that the converter may store as one, whose rows are theirs end to end.
struct GgufFusion {
  std::string_view name;
  std::vector<std::string_view> parts;
};
const std::vector<GgufFusion>& gguf_fusions();

}  // namespace bitsmith
