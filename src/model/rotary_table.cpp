#include "model/rotary_table.h"

#include <cmath>

namespace bitsmith {

void RotaryTable::begin(const ModelConfig& config, int64_t rows) {
  if (rows == turns_.rows() && frequencies_ == config.rope_frequencies && magnitude_ == config.rope_magnitude) return;
  frequencies_ = config.rope_frequencies;
  magnitude_ = config.rope_magnitude;
  positions_.assign(rows, -1);
  turns_.resize(rows, 2 * std::ssize(frequencies_));
}

void RotaryTable::set_position(int64_t row, int64_t position) {
  if (positions_[row] == position) return;
  positions_[row] = position;
  const size_t pairs = frequencies_.size();
  for (size_t i = 0; i < pairs; ++i) {
    // The angle is rounded to float, as it was when the model was trained.
    const float angle = static_cast<float>(position) * frequencies_[i];
    turns_[row][i] = std::cos(angle) * magnitude_;
    turns_[row][pairs + i] = std::sin(angle) * magnitude_;
  }
}

}  // namespace bitsmith
