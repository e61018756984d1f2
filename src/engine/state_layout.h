#pragma once

#include <vector>

#include "model/forward.h"

namespace bitsmith {

// Whether the state of any sequence of this model can be cut back.
bool state_cuts_back(const ModelConfig& config);

// The sizes of a sequence's state. They are the back end's choice, so they are measured by running one token.
class StateLayout {
 public:
  StateLayout(const Model& model, Backend& backend, Activations activations, bool byte_cache = false);

  // The most that a sequence holds between passes, up to this length.
  int64_t bytes(int64_t positions) const;
  // Whether `state` has the sizes that this many tokens leave.
  bool describes(const SequenceState& state, int64_t positions) const;

 private:
  struct LayerSizes {
    int64_t block_bytes, window;
    size_t conv_tail, recurrent;
  };
  std::vector<LayerSizes> layers_;
};

}  // namespace bitsmith
