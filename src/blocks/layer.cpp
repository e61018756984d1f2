#include "blocks/layer.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace bitsmith {

void Branch::forward(const Tensors& tensors, Rows residual, const Pass& pass) const {
  const bool known = pass.output_input.rows > 0, in_streams = inlet.streams() > 1;
  const ConstRows x = known && !in_streams ? ConstRows() : inlet.read(tensors, residual, pass);
  Pass inside = pass;
  inside.residual = residual;
  const auto add_block = [&](Rows y) {
    known ? block->finish(Operation::kOther, tensors, pass.output_input, y, inside)
          : block->forward(tensors, x, y, inside);
  };
  if (!post_norm && scale == 1 && !in_streams) return add_block(residual);

  const Rows y = pass.scratch.branch.resize(residual.rows, residual.cols / inlet.streams());
  pass.backend.fill(y, 0);
  add_block(y);
  const Timed timed(pass.profile, Operation::kOther);
  if (post_norm) post_norm->forward(tensors, y, y, pass.backend);
  if (pairing) {
    // Rows that were picked out for an observer carry nothing, and it has seen what it came for.
    if (pass.observer != nullptr && pass.carried.cols == 0) return;
    BITSMITH_CHECK(pass.carried.rows == y.rows);
    const Rows first = pass.carried.slice_cols(pairing->column, y.cols);
    if (!pairing->norm) return pass.backend.copy(y, first);
    pass.backend.add(first, y);
    pairing->norm->forward(tensors, y, y, pass.backend);
  }
  if (scale != 1) pass.backend.scale(y, scale);
  inlet.join(y, residual, pass);
  if (residual_gain != kNoSlot) pass.backend.scale(residual, tensors.values(residual_gain)[0]);
}

Slot Layer::declare(TensorInfo tensor) {
  tensor.layer = index;
  tensor.branch = static_cast<int>(branches.size());
  tensor.slot = static_cast<Slot>(tensors.size());
  return tensors.emplace_back(std::move(tensor)).slot;
}

Slot Layer::declare_input(const std::string& path, TensorClass tensor_class, int64_t outputs) {
  return declare({path, TensorKind::kMatrix, tensor_class, 1, outputs, hidden});
}

Slot Layer::declare_inner(const std::string& path, TensorClass tensor_class, int64_t outputs, int64_t inputs) {
  return declare({path, TensorKind::kMatrix, tensor_class, 1, outputs, inputs});
}

Slot Layer::declare_output(const std::string& path, TensorClass tensor_class, int64_t inputs) {
  const Slot slot = declare({path, TensorKind::kMatrix, tensor_class, 1, hidden, inputs});
  tensors[slot].writes = true;
  return slot;
}

Slot Layer::declare_uncalibrated(const std::string& path, TensorClass tensor_class, int64_t outputs, int64_t inputs) {
  const Slot slot = declare_inner(path, tensor_class, outputs, inputs);
  tensors[slot].uncalibrated = true;
  return slot;
}

Slot Layer::declare_convolution(const std::string& path, int64_t channels, int64_t taps) {
  return declare({.role = path + ".weight",
                  .kind = TensorKind::kConvolution,
                  .rows = channels,
                  .cols = taps,
                  .spread = 1 / std::sqrt(static_cast<float>(taps))});
}

Slot Layer::declare_bias(Slot matrix, bool present) {
  const TensorInfo& weight = tensors[matrix];
  return present ? declare({.role = weight.role + ".bias", .cols = weight.rows, .writes = weight.writes}) : kNoSlot;
}

TensorInfo& Layer::tensor(std::string_view role) {
  const auto found = std::ranges::find(tensors, role, &TensorInfo::role);
  BITSMITH_CHECK(found != tensors.end());
  return *found;
}

}  // namespace bitsmith
