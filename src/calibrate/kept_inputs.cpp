#include "calibrate/kept_inputs.h"

namespace bitsmith {

int64_t KeptInputs::width_of(const Layer& layer, const Branch& branch) {
  const Slot output = branch.block->output_projection();
  return output == kNoSlot || branch.block->writes_carried() ? 0 : layer.tensors[output].cols;
}

void KeptInputs::add(ConstRows x) {
  const Rows stored = store_.spilled() ? spilled_.resize(x.rows, store_.cols()) : store_.open(added_, x.rows, spilled_);
  pool_.for_each_row(x.rows, cols_, [&](int64_t row) {
    encode_floats(DType::kBf16, x.row(row), reinterpret_cast<uint8_t*>(stored[row]));
  });
  store_.write(added_, stored);
  added_ += x.rows;
}

ConstRows KeptInputs::read(int64_t first, int64_t count) {
  if (first + count > added_) return {};
  const ConstRows stored = store_.read(first, count, spilled_);
  const Rows x = decoded_.resize(count, cols_);
  pool_.for_each_row(count, cols_, [&](int64_t row) {
    decode_floats(DType::kBf16, reinterpret_cast<const uint8_t*>(stored[row]), x.row(row));
  });
  return x;
}

}  // namespace bitsmith
