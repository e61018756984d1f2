#pragma once

#include "backend/cpu/cpu.h"

// What matmul and the experts share: activations in the form that a weight takes, and one block of a product.
namespace bitsmith {

// Rows of floats, or of int8 in groups if layout.group is set.
struct Operand {
  RowSet rows;
  Int8Layout layout;
};

// How activations are rounded for this weight. The group is 0 if they stay float.
Int8Layout int8_layout(const MatrixView& weight, Mode mode);
RowSet row_set(ConstRows rows);
// Rows first… of a set.
RowSet skip_rows(const RowSet& rows, int64_t first);
// This thread's, for a kernel's panels.
void* product_scratch(int64_t cols);
// As even a split as possible into parts of at most `most`, each a multiple of `step` but the last.
int64_t even_part(int64_t total, int64_t most, int64_t step);

// One input in each form that its weights need, made on first use.
class Operands {
 public:
  void reset(ConstRows x);
  const Operand& for_weight(const Cpu& cpu, const MatrixView& weight, Mode mode);

 private:
  ConstRows x_;
  Operand forms_[7];  // float, then groups of 32 and of 64 in each CodeOrder
  AlignedBuffer storage_[7];
};

// y[t][i] = x[t] · weight[first + i], or += the same, on this thread.
void multiply_block(const Cpu& cpu, const MatrixView& weight, int64_t first, int64_t count, const Operand& x,
                    const RowSet& y, int64_t tokens, bool accumulate, Mode mode);

}  // namespace bitsmith
