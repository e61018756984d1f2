#pragma once

#include <vector>

#include "base/rows.h"

namespace bitsmith {

// Rotary position embedding, with any scaling applied.
struct Rotary {
  std::vector<float> frequencies;  // radians a position, for each rotated pair
  float magnitude = 1;             // YaRN's factor on the rotated values

  bool operator==(const Rotary&) const = default;
};

// The cosines and sines of a batch's positions, kept so that the layers of a pass share them.
class RotaryTable {
 public:
  explicit RotaryTable(Rotary rotary) : rotary_(std::move(rotary)) {}

  const Rotary& rotary() const { return rotary_; }
  void begin(int64_t rows);
  void set_position(int64_t row, int64_t position);
  // As Backend::rope takes them.
  ConstRows turns() const { return turns_; }

 private:
  Rotary rotary_;
  std::vector<int64_t> positions_;
  RowBuffer turns_;
};

}  // namespace bitsmith
