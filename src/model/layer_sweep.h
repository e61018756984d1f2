#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/function_ref.h"
#include "model/forward.h"
#include "store/row_store.h"

namespace bitsmith {

using Sequence = std::vector<Token>;

// How a mixture routed each chunk of a sweep. Empty for any other block.
using Routes = std::vector<Routing>;

struct SweepOptions {
  // Scratch grows with this. So does the use that each expert gets from one reading of its weights.
  int64_t chunk_rows = 4096;
  // Hidden and carried rows that take more than this go to disk.
  int64_t max_memory = int64_t{1} << 30;
  fs::path spill_folder = {};  // empty: the system's temporary folder
  Activations activations = Activations::kFloat;
};

// The hidden rows of many sequences, end to end. All of them pass one layer before the next is touched, so only
// that layer's weights need be resident. A copy is a snapshot to resume from.
//
// Rows go through in chunks: whole sequences, or consecutive parts of one that is longer than a chunk. Two sweeps over
// the same sequences have the same chunks. Copies share their scratch, so use them from one thread.
//
// Several ranks share out the chunks of each branch, and all keep all the rows.
class LayerSweep {
 public:
  // Starts from the embedding in `outer`. Tokens must be below config.vocab.
  LayerSweep(Backend& backend, const Weights& outer, std::span<const Sequence> sequences, SweepOptions options = {});

  // As a copy would.
  void share_scratch_with(const LayerSweep& other) { scratch_ = other.scratch_; }

  int64_t rows() const { return hidden_.rows(); }
  const SweepOptions& options() const { return options_; }
  Activations activations() const { return options_.activations; }
  int64_t sequence_count() const { return std::ssize(starts_) - 1; }
  // The first row of a sequence; of sequence_count(), rows().
  int64_t first_row(int64_t sequence) const { return starts_[sequence]; }

  // The caller releases the layer when it has done with it.
  // `forced`, unless it is empty, comes from another sweep over the same sequences.
  void run_branch(const Branch& branch, const Tensors& tensors, const Routes& forced = {});
  // Each rank does all of this one.
  Routes run_branch_and_record(const Branch& branch, const Tensors& tensors);
  // `known(first row, count)` gives Pass::output_input for a chunk, or no rows. It gives all of a sequence or none.
  void finish_branch(const Branch& branch, const Tensors& tensors, FunctionRef<ConstRows(int64_t, int64_t)> known);
  void run_layer(const Weights& layer);
  // Turns the rows, or their first stream, into the head's input.
  void run_head_input(const Weights& outer);
  // Calls visit(first row, a copy of the rows, a pass over them) for each chunk that starts before `end_row`.
  // Each chunk is visited by one rank. `carry` brings what that made of it to the others, and all then call
  // take(first row), in order. The sweep's own rows stay as they are.
  void relay_chunks(int64_t end_row, FunctionRef<void(int64_t, Rows, const Pass&)> visit,
                    FunctionRef<void(Parcel&)> carry, FunctionRef<void(int64_t)> take) const;
  // Takes all the rows from one rank to the others.
  void carry(Parcel& parcel) { carry_rows(0, rows(), parcel); }

  const RowStore& hidden() const { return hidden_; }
  // For restoring saved rows.
  RowStore& hidden() { return hidden_; }
  // See Pass::carried. In most models it has no columns.
  const RowStore& carried() const { return carried_; }
  RowStore& carried() { return carried_; }
  // Calls visit(first row, rows) for each chunk in order.
  void for_each_chunk(FunctionRef<void(int64_t, ConstRows)> visit) const;

 private:
  struct Chunk {
    int64_t first_row = 0, rows = 0;
    bool partial = false;  // one slice of a long sequence
    std::vector<Slice> slices = {};
  };
  struct Scratch {
    Workspace workspace;
    RowBuffer spilled, carried;
  };

  void cut_into_chunks();
  void for_each_pass(std::span<const Chunk> chunks, FunctionRef<void(const Chunk&, Pass)> step) const;
  void try_each(std::span<const Chunk> chunks, FunctionRef<void(int64_t, Rows, const Pass&)> visit) const;
  std::span<const Chunk> chunks_before(int64_t end_row) const;
  void update(FunctionRef<void(const Chunk&, Rows, const Pass&)> step);
  void carry_rows(int64_t first, int64_t count, Parcel& parcel);

  Backend* backend_;
  SweepOptions options_;
  std::vector<int64_t> starts_;
  std::vector<Chunk> chunks_;
  RowStore hidden_, carried_;
  std::shared_ptr<Scratch> scratch_;
};

}  // namespace bitsmith
