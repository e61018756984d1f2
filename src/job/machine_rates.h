#pragma once

#include <array>
#include <optional>

#include "backend/backend.h"

namespace bitsmith {

// What a phase's time goes to. Only MachineRates makes seconds of it.
struct Work {
  double products = 0;  // multiply-adds of float products with stored weights
  double mixed = 0;     // those of passes whose large products may be in bf16
  double shorts = 0;    // those of products with Activations::kInt16
  double bytes = 0;     // those of int8 products of many rows
  double decoding = 0;  // those of a batch of int8 decode rows on 4-bit weights
  double rounded = 0;   // weights quantized by rounding
  double searched = 0;  // weights quantized by the search
  double waiting = 0;   // seconds for the network, the disk or memory

  Work& operator+=(const Work& other);
};

// Other steps, in the multiply-adds that take as long: reading a weight, storing one, and a logit's part of a softmax.
inline constexpr double kWeightReadCost = 30, kStoreCost = 100, kLogitCost = 60;
// Products of the real shapes, and the work between them, reach about this share of the measured rates.
inline constexpr double kProductEfficiency = 0.7;

inline double real(int64_t count) { return static_cast<double>(count); }

// How fast this machine does each kind of work, with all of the back end's threads.
class MachineRates {
 public:
  explicit MachineRates(Backend& backend) : backend_(backend) {}

  // A rate is measured, in a few hundredths of a second, once there is enough work for it to matter.
  double seconds(const Work& work);
  // The same, with its products on the back end's device, if that has one.
  double bulk_seconds(const Work& work);

 private:
  enum class Unit { kProduct, kBf16Product, kInt16Product, kInt8Product, kDecode, kRound, kSearch };

  double seconds(Unit unit, double amount);
  double measure(Unit unit) const;
  double measure_on_device(Activations activations) const;

  Backend& backend_;
  std::array<std::optional<double>, static_cast<size_t>(Unit::kSearch) + 1> rates_;
  std::optional<double> exact_device_rate_, rounded_device_rate_;
};

}  // namespace bitsmith
