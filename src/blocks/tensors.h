#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "blocks/tensor_info.h"
#include "format/matrix.h"

namespace bitsmith {

// Stands for quantizing a streamed table: it is applied to the rows that are looked up.
using RowRounding = std::function<void(Rows)>;

// The values of one layer's tensors, by slot. A copy is cheap, and any tensor of it can be replaced: that is how a
// candidate quantization is tried.
class Tensors {
 public:
  explicit Tensors(size_t slots) : matrices_(slots, std::make_shared<Stack>()), values_(slots), roundings_(slots) {}

  const MatrixView& matrix(Slot slot) const { return matrices_[slot]->front(); }
  std::span<const MatrixView> stack(Slot slot) const { return *matrices_[slot]; }
  // Of a vector, or of a convolution as [taps, channels].
  std::span<const float> values(Slot slot) const { return values_[slot]; }
  // Empty unless one was set.
  const RowRounding& rounding(Slot slot) const { return roundings_[slot]; }

  // The caller keeps the matrices' bytes alive.
  void replace(Slot slot, std::vector<MatrixView> matrices) {
    matrices_[slot] = std::make_shared<Stack>(std::move(matrices));
  }
  void replace_values(Slot slot, std::vector<float> values) { values_[slot] = std::move(values); }
  void set_rounding(Slot slot, RowRounding rounding) { roundings_[slot] = std::move(rounding); }

  // Keeps the matrices that are here now on the back end's device, for this object and its copies.
  [[nodiscard]] std::vector<DeviceHold> hold(Backend& backend) const {
    std::vector<DeviceHold> holds;
    for (const std::shared_ptr<Stack>& stack : matrices_) {
      // The views live until their hold has ended.
      holds.push_back(std::make_shared<std::pair<DeviceHold, DeviceHold>>(stack, backend.hold(*stack)));
    }
    return holds;
  }

 private:
  // Copies share these, since a hold goes by their address.
  using Stack = const std::vector<MatrixView>;

  std::vector<std::shared_ptr<Stack>> matrices_;
  std::vector<std::vector<float>> values_;
  std::vector<RowRounding> roundings_;
};

}  // namespace bitsmith
