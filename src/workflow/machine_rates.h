#pragma once

#include <array>
#include <optional>

#include "backend/backend.h"

namespace bitsmith {

// The kinds of work that a job's time goes to.
enum class Unit {
  kProduct,      // multiply-adds of a float product with stored weights
  kBf16Product,  // the same with Activations::kBf16
  kDecode,       // those of a batch of int8 decode rows on 4-bit weights
  kRound,        // weights quantized by rounding
  kSearch,       // weights quantized by the search
};

// How fast this machine does each, with all of the back end's threads.
class MachineRates {
 public:
  explicit MachineRates(Backend& backend) : backend_(backend) {}

  // A rate is measured, in a few hundredths of a second, once there is enough work for it to matter.
  double seconds(Unit unit, double amount);

 private:
  double measure(Unit unit) const;

  Backend& backend_;
  std::array<std::optional<double>, static_cast<size_t>(Unit::kSearch) + 1> rates_;
};

}  // namespace bitsmith
