#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/rows.h"

// What a back end with a GPU offers beside Backend's operations. Their rows lie on the host, so these are the ways to
// copy less.
namespace bitsmith {

// How much of its memory a device spends on what.
struct DeviceBudget {
  int64_t held_bytes = 0;   // on weights and rows that stay there
  int64_t piece_bytes = 0;  // on the weights of one product over experts, as floats unless they are affine
};

struct DeviceInfo {
  std::string kind, model;  // "metal", "cuda" or "mlx-cpu"; "Apple M4 Max"
  int64_t memory = 0;

  bool shares_host_memory() const { return kind != "cuda"; }
  // Within this much memory in all.
  DeviceBudget budget(int64_t bytes) const;
};

// While one lives, some weights stay on the device after their first use.
using DeviceHold = std::shared_ptr<const void>;

// What gemm has added to a matrix so far, on the device.
class DeviceSum {
 public:
  virtual ~DeviceSum() = default;
  virtual void add_to(Rows c) = 0;
};

// Some rows of a matrix, and how much each counts.
struct WeightedRows {
  std::span<const int64_t> rows;
  std::span<const float> weights;
};

// A matrix that stays on the device, in bf16.
class DeviceRows {
 public:
  virtual ~DeviceRows() = default;
  virtual void write(int64_t first_row, ConstRows x) = 0;
  // Adds Σ weight · x xᵀ over each choice to the lower triangle of its sum, all in one product.
  virtual void add_squares(std::span<const WeightedRows> choices, std::span<const Rows> sums) = 0;
};

}  // namespace bitsmith
