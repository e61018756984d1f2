#include "blocks/layer.h"

#include <algorithm>

#include "base/error.h"

namespace bitsmith {

void Branch::forward(const Tensors& tensors, Rows residual, const Pass& pass) const {
  const Rows x = pass.scratch.normed.resize(residual.rows, residual.cols);
  {
    const Timed timed(pass.profile, Operation::kOther);
    norm.forward(tensors, residual, x, pass.backend);
  }
  if (!post_norm && scale == 1) return block->forward(tensors, x, residual, pass);

  const Rows y = pass.scratch.branch.resize(residual.rows, residual.cols);
  pass.backend.fill(y, 0);
  block->forward(tensors, x, y, pass);
  const Timed timed(pass.profile, Operation::kOther);
  if (post_norm) post_norm->forward(tensors, y, y, pass.backend);
  if (scale != 1) pass.backend.scale(y, scale);
  pass.backend.add(y, residual);
}

Slot Layer::declare(TensorInfo tensor) {
  tensor.layer = index;
  tensor.branch = static_cast<int>(branches.size());
  tensor.slot = static_cast<Slot>(tensors.size());
  return tensors.emplace_back(std::move(tensor)).slot;
}

Slot Layer::declare_reader(const std::string& path, TensorClass tensor_class, int64_t outputs) {
  return declare({path, TensorKind::kMatrix, tensor_class, 1, outputs, hidden});
}

Slot Layer::declare_writer(const std::string& path, TensorClass tensor_class, int64_t inputs) {
  const Slot slot = declare({path, TensorKind::kMatrix, tensor_class, 1, hidden, inputs});
  tensors[slot].writes = true;
  return slot;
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
