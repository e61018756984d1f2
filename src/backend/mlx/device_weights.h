#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "backend/backend.h"
#include "backend/mlx/mlx_device.h"

namespace bitsmith {

// Matrices of one shape on the device. Floats, FP8 and affine codes go there as they are stored, and others as floats.
struct DeviceWeights {
  DeviceArray values, scales, biases;
  int bits = 0, group = 0;

  plugin::Weights view() const { return {values.get(), scales.get(), biases.get(), bits, group}; }
};

// What one of these matrices takes on the device.
int64_t device_bytes(std::span<const MatrixView> stack);

// Sends weights to a device, and keeps those that are held for as long as its budget allows. It goes by the address of
// a MatrixView and only during a hold, since other weights may later lie where these did.
class WeightStore {
 public:
  DeviceHold hold(std::span<const MatrixView> stack);
  bool is_held(std::span<const MatrixView> stack) const { return find(stack) != nullptr; }
  // Matrices first… of the stack. `cpu` decodes the forms that the device lacks.
  DeviceWeights get(std::span<const MatrixView> stack, int64_t first, int64_t count, const MlxDevice& device,
                    Backend& cpu);
  // Takes bytes of the budget until the result is dropped. Null if they are not free.
  DeviceHold reserve(int64_t bytes, const MlxDevice& device);

 private:
  struct Held;
  using Key = std::pair<const MatrixView*, size_t>;

  std::shared_ptr<Held> find(std::span<const MatrixView> stack) const;

  mutable std::mutex mutex_;
  std::map<Key, std::weak_ptr<Held>> holds_;
  std::atomic<int64_t> reserved_ = 0;
};

}  // namespace bitsmith
