#pragma once

#include <initializer_list>
#include <string_view>

#include "base/function_ref.h"
#include "model/model_files.h"

// What a model takes in memory, from its blocks' declarations. Every budget and estimate is built from these figures,
// and each errs on the high side.
namespace bitsmith {

inline constexpr int64_t kFloatBytes = sizeof(float);

// The most that a sweep puts into a chunk of so many rows.
inline int64_t sequences_in_chunk(int64_t rows) { return ceil_div(rows, 32); }

struct MemoryModel {
  // `extra_bytes` gives what is held of each matrix beside its source, such as a quantized copy.
  MemoryModel(const ModelFiles& files, FunctionRef<int64_t(const TensorInfo&)> extra_bytes);
  explicit MemoryModel(const ModelFiles& files);

  // The state of one sequence in all layers, in floats as they are stored with Activations::kFloat.
  int64_t state(int64_t positions) const;
  // What a forward pass over this many rows needs beside weights and state.
  int64_t scratch(int64_t rows, int threads) const { return rows * scratch_per_row + threads * scratch_per_thread; }
  // The same in a sweep, where each sequence of a chunk also has one layer's recurrent state.
  int64_t sweep_scratch(int64_t rows, int threads) const {
    return scratch(rows, threads) + sequences_in_chunk(rows) * recurrent_state;
  }

  const ModelConfig& config;
  int64_t opening = 0;  // the program while it reads the headers and the tokenizer
  int64_t program = 0;  // the program during long work, with the freed memory that the allocator keeps
  int64_t layer = 0;    // the matrices of the largest layer
  int64_t outer = 0;    // those of the embedding and the head
  int64_t scratch_per_row = 0, scratch_per_thread = 0;
  int64_t recurrent_state = 0;  // of one sequence in the layer that has most
};

// What a piece of work takes within a limit. If the limit is below `least_memory`, the work is arranged as for that.
struct Footprint {
  int64_t least_memory = 0, memory = 0, disk = 0;
};

// Refuses --max-memory if it is below `needed`; 0 is no limit. `work` is such as "calibrating", and `way_out` is what
// else the user could do, if anything.
void require_memory(int64_t needed, int64_t max_memory, std::string_view work, std::string_view way_out = {});

}  // namespace bitsmith
