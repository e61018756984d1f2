#pragma once

#include <initializer_list>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "blocks/profile.h"
#include "blocks/rotary.h"
#include "blocks/tensors.h"

// What every block is given to run on a batch: the back end, the sequences' state and scratch.
namespace bitsmith {

struct LayerState {
  KvCache cache;
  std::vector<float> conv_tail, recurrent;
};

// What a sequence carries from token to token; it starts empty and is filled as layers run. A copy is a snapshot.
// It stays with the Activations that it began with.
struct SequenceState {
  // By layer. Where a layer has a second block with a state, that has a number past the last layer.
  std::vector<LayerState> layers;

  int64_t bytes() const;
  // True if it is only keys and values, and none has left its window.
  bool can_cut_back() const;
  // Makes it the state after fewer tokens.
  void cut_back(int64_t position);
};

// A batch is the rows of several sequences end to end, with no padding.
// A slice with no state is a whole sequence from position 0, of which nothing is kept.
struct Slice {
  SequenceState* state = nullptr;
  int64_t position = 0, length = 0;
  int64_t drafts = 0;  // its last rows are guesses, which join the state only through accept_drafts
};

// The first drafts of one slice, which have turned out right.
struct AcceptedDrafts {
  SequenceState& state;
  int64_t first = 0, count = 0;  // `first` counts among the drafts of the whole batch
};

// Scratch that is reused from call to call, so that a decode step allocates nothing.
struct Workspace {
  RowBuffer normed;                 // a block's input
  RowBuffer wide[2], narrow[2];     // its input projections' outputs; blocks share them by size
  RowBuffer mixed;                  // its output projection's input
  RowBuffer projected;              // its output projection's result
  RowBuffer branch;                 // its own output, where that is normed or scaled before it joins the residual
  RowBuffer inner[2];               // what lies between its input projections and its output projection
  RowBuffer carried;                // see Pass
  RowBuffer streams[3], injection;  // see Inlet
  std::vector<uint64_t> key_mask;   // see Indexer
  std::vector<RowBuffer> drafted;   // by layer: what a recurrent block needs to advance over the last batch's drafts
  std::vector<RotaryTable> rotary_tables;
  Routing routing;
  std::vector<LayerState> transient;
  std::vector<AttentionSlice> attention_slices;
  std::vector<ConvolutionSlice> convolution_slices;
  std::vector<DeltaSlice> delta_slices;
  std::vector<ScanSlice> scan_slices;
};

class Observer {
 public:
  virtual ~Observer() = default;
  // Sees the input of a block's output projection. Returning false ends the block there, with nothing added to its
  // output.
  virtual bool on_output_projection(ConstRows x) = 0;
  // The same for one of Block::inner. For a stack, x has a row for each head of each token.
  virtual bool on_inner_input(Slot /*slot*/, ConstRows /*x*/) { return true; }
  // Sees the result of each product with one matrix, before any bias.
  virtual void on_product(ConstRows /*y*/) {}
};

struct Pass {
  Backend& backend;
  Workspace& scratch;
  std::span<const Slice> batch;  // needed only by blocks that mix tokens
  Mode mode = {};
  Observer* observer = nullptr;
  Profile* profile = nullptr;
  const Routing* forced_routing = nullptr;  // a mixture takes this in place of its router's choice
  // What each row takes from branch to branch beside the residual: keys that later layers share, and the like.
  Rows carried = {};
  ConstRows residual = {};      // the branch's input before its norm, for a router that has a norm of its own
  int64_t expert = 0;           // whose biases an MLP of stacks adds when it runs by itself
  ConstRows output_input = {};  // of the block's output projection, if it is known: a branch then runs only that

  LayerState& state_of(int layer, size_t slice_index) const;
  // Several weights applied to one input.
  void project(Operation operation, ConstRows x, std::initializer_list<Product> products) const;
  // Whether the block goes on after its observer, if it has one, has seen the input of an inner matrix.
  bool shows(Slot inner, ConstRows x) const { return observer == nullptr || observer->on_inner_input(inner, x); }
  // The cosines and sines of the batch's positions, as Backend::rope takes them.
  ConstRows turns(const Rotary& rotary, int64_t rows) const;
  // Adds k and v to each sequence's cache in this layer, and attends.
  void attend(int layer, const AttentionShape& shape, ConstRows q, ConstRows k, ConstRows v, Rows out,
              const Timed& timed) const;
  // Keeps the drafts' rows of each of `parts`, side by side, in scratch.drafted.
  void keep_drafted(int layer, std::initializer_list<ConstRows> parts) const;
  Rows drafted(int layer, const AcceptedDrafts& drafts) const {
    return scratch.drafted[layer].view().slice_rows(drafts.first, drafts.count);
  }
  // y += the vector in `bias`, unless that is kNoSlot.
  void add_bias(const Tensors& tensors, Slot bias, Rows y) const;
};

// Contiguous rows seen as one row for each head.
inline Rows by_head(Rows rows, int64_t heads) { return {rows.data, rows.rows * heads, rows.cols / heads}; }

inline Product product_into(RowBuffer& output, const MatrixView& weight, ConstRows x) {
  return {&weight, output.resize(x.rows, weight.rows)};
}

}  // namespace bitsmith
