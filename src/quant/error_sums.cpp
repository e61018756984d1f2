#include "quant/error_sums.h"

#include <vector>

namespace bitsmith {

ErrorSums compare_rows(ConstRows original, ConstRows changed) {
  ErrorSums sums;
  for (int64_t r = 0; r < original.rows; ++r) {
    const float *before = original[r], *after = changed[r];
    for (int64_t c = 0; c < original.cols; ++c) {
      const double value = before[c], difference = value - after[c];
      sums.error += difference * difference;
      sums.energy += value * value;
    }
  }
  return sums;
}

void round_rows(ConstRows values, DType type, Rows rounded) {
  std::vector<uint8_t> stored(values.cols * dtype_bytes(type));
  for (int64_t r = 0; r < values.rows; ++r) {
    encode_floats(type, values.row(r), stored.data());
    decode_floats(type, stored.data(), rounded.row(r));
  }
}

ErrorSums rounding_error(ConstRows values, DType type) {
  RowBuffer rounded;
  round_rows(values, type, rounded.resize(values.rows, values.cols));
  return compare_rows(values, rounded);
}

}  // namespace bitsmith
