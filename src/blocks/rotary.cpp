#include "blocks/rotary.h"

#include <cmath>
#include <limits>

namespace bitsmith {

void RotaryTable::begin(int64_t rows) {
  if (rows == turns_.rows()) return;
  positions_.assign(rows, std::numeric_limits<int64_t>::min());
  turns_.resize(rows, 2 * std::ssize(rotary_.frequencies));
}

void RotaryTable::set_position(int64_t row, int64_t position) {
  if (positions_[row] == position) return;
  positions_[row] = position;
  const size_t pairs = rotary_.frequencies.size();
  for (size_t i = 0; i < pairs; ++i) {
    // The angle is rounded to float, as it was when the model was trained.
    const float angle = static_cast<float>(position) * rotary_.frequencies[i];
    turns_[row][i] = std::cos(angle) * rotary_.magnitude;
    turns_[row][pairs + i] = std::sin(angle) * rotary_.magnitude;
  }
}

}  // namespace bitsmith
