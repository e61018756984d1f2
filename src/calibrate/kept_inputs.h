#pragma once

#include "model/layer_sweep.h"

namespace bitsmith {

// The inputs of an output projection on the first rows of a sweep, in bf16. Fitting computes them, and the student's
// pass then starts from there.
class KeptInputs {
 public:
  KeptInputs(int64_t rows, int64_t cols, const SweepOptions& options, ThreadPool& pool)
      : cols_(cols), store_(rows, ceil_div(cols, 2), options.max_memory, options.spill_folder), pool_(pool) {}

  // 0 if the branch has to run whole.
  static int64_t width_of(const Layer& layer, const Branch& branch);
  static int64_t bytes(int64_t rows, int64_t cols) { return 2 * rows * round_up(cols, 2); }

  // In the order of the rows.
  void add(ConstRows x);
  // No rows, unless all of these were added. They last until the next call.
  ConstRows read(int64_t first, int64_t count);

 private:
  int64_t cols_, added_ = 0;
  RowStore store_;
  ThreadPool& pool_;
  RowBuffer spilled_, decoded_;
};

}  // namespace bitsmith
