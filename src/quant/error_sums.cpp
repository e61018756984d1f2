#include "quant/error_sums.h"

#include <cmath>
#include <vector>

namespace bitsmith {

ErrorSums compare_rows(ConstRows original, ConstRows changed) {
  // Several sums side by side, since each waits on itself.
  constexpr int kSums = 8;
  double errors[kSums] = {}, energies[kSums] = {};
  for (int64_t r = 0; r < original.rows; ++r) {
    const float *before = original[r], *after = changed[r];
    const auto add = [&](int64_t c, int64_t sum) {
      const double value = before[c], difference = value - after[c];
      errors[sum] += difference * difference;
      energies[sum] += value * value;
    };
    int64_t c = 0;
    for (; c + kSums <= original.cols; c += kSums) {
#pragma GCC unroll 8
      for (int sum = 0; sum < kSums; ++sum) add(c + sum, sum);
    }
    for (; c < original.cols; ++c) add(c, 0);
  }
  ErrorSums sums;
  for (int sum = 0; sum < kSums; ++sum) sums += {errors[sum], energies[sum]};
  return sums;
}

std::vector<float> row_energies(ConstRows values, ThreadPool& pool) {
  std::vector<float> energies(values.rows);
  pool.for_each_row(values.rows, values.cols, [&](int64_t row) {
    const ConstRows one = values.slice_rows(row, 1);
    energies[row] = static_cast<float>(std::fmin(compare_rows(one, one).energy, 1e30));
  });
  return energies;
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
