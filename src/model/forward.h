#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "model/profile.h"
#include "model/rotary_table.h"
#include "model/weights.h"

// The one forward pass. Generation, evaluation and calibration differ only in the loops around it.
namespace bitsmith {

struct LayerState {
  KvCache cache;
  std::vector<float> conv_tail, recurrent;
};

// What a sequence carries from token to token; it starts empty and is filled as layers run. A copy is a snapshot.
// It cannot be cut back, and stays with the Activations that it began with.
struct SequenceState {
  std::vector<LayerState> layers;
  int64_t bytes() const;
};

// A batch is the rows of several sequences end to end, with no padding.
// A slice with no state is a whole sequence from position 0, of which nothing is kept.
struct Slice {
  SequenceState* state = nullptr;
  int64_t position = 0, length = 0;
};

// The inputs of a layer's projections.
enum class Site {
  kMixerInput,        // of q, k and v, or of qkv, z, a and b
  kMixerOutput,       // of the attention's or DeltaNet's output projection
  kFeedForwardInput,  // of the router and of every gate and up; comes with the routing if there are experts
  kMlpHidden,         // of the dense MLP's or the shared expert's down
};

class Observer {
 public:
  virtual ~Observer() = default;
  // Returning false ends this half of the layer here, and leaves the hidden rows as they were.
  virtual bool on_input(Site site, ConstRows x, const Routing* routing) = 0;
};

// Scratch that is reused from call to call, so that a decode step allocates nothing.
struct Workspace {
  RowBuffer normed, projected[4], mixed, update;
  RotaryTable rotary;
  Routing routing;
  std::vector<LayerState> transient;
  std::vector<AttentionSlice> attention_slices;
  std::vector<DeltaSlice> delta_slices;
};

struct Pass {
  Backend& backend;
  Workspace& scratch;
  std::span<const Slice> batch;  // needed by the mixer only
  Mode mode = {};
  Observer* observer = nullptr;
  Profile* profile = nullptr;
};

// `hidden` is [rows, config.hidden] throughout. Tokens must be below config.vocab.
void embed(const Weights& ends, std::span<const Token> tokens, Rows hidden, const Pass& pass);
// hidden += mixer(norm(hidden))
void run_mixer(const Weights& layer, Rows hidden, const Pass& pass);
// hidden += feed_forward(norm(hidden))
void run_feed_forward(const Weights& layer, Rows hidden, const Pass& pass);
void run_layer(const Weights& layer, Rows hidden, const Pass& pass);
// The head's input. `normed` may be `hidden`.
void final_norm(const Weights& ends, ConstRows hidden, Rows normed, const Pass& pass);
// The final norm, then [rows, config.vocab] logits.
void head(const Weights& ends, ConstRows hidden, Rows logits, const Pass& pass);

// The embedding and every layer.
void forward(const Model& model, std::span<const Token> tokens, Rows hidden, const Pass& pass);

}  // namespace bitsmith
