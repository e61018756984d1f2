#pragma once

#include <vector>

#include "base/rows.h"
#include "model/config.h"

namespace bitsmith {

// The cosines and sines of a batch's positions, kept so that the layers of a pass share them.
class RotaryTable {
 public:
  void begin(const ModelConfig& config, int64_t rows);
  void set_position(int64_t row, int64_t position);
  // As Backend::rope takes them.
  ConstRows turns() const { return turns_; }

 private:
  std::vector<float> frequencies_;
  float magnitude_ = 0;
  std::vector<int64_t> positions_;
  RowBuffer turns_;
};

}  // namespace bitsmith
