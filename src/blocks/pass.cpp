#include "blocks/pass.h"

#include <algorithm>

namespace bitsmith {

int64_t SequenceState::bytes() const {
  int64_t total = 0;
  for (const LayerState& layer : layers) {
    total += layer.cache.bytes() + (std::ssize(layer.conv_tail) + std::ssize(layer.recurrent)) * int64_t{sizeof(float)};
  }
  return total;
}

LayerState& Pass::state_of(int layer, size_t slice_index) const {
  if (SequenceState* sequence = batch[slice_index].state) {
    if (std::ssize(sequence->layers) <= layer) sequence->layers.resize(layer + 1);
    return sequence->layers[layer];
  }
  scratch.transient.resize(std::max(scratch.transient.size(), batch.size()));
  // Old keys and values are harmless, but their layout may be another mode's.
  LayerState& state = scratch.transient[slice_index];
  state.cache = {};
  state.conv_tail.clear();
  state.recurrent.clear();
  return state;
}

void Pass::project(Operation operation, ConstRows x, std::initializer_list<Product> products) const {
  const Timed timed(profile, operation);
  // Rounding a router's input would swap experts, for next to no gain in speed.
  const Activations activations = operation == Operation::kRouter ? Activations::kFloat : mode.activations;
  backend.matmul(x, {products.begin(), products.size()}, {activations, mode.phase});
  for (const Product& product : products) timed.count(product.weight->bytes(), x.rows * x.cols * product.y.cols);
}

void Pass::add_bias(const Tensors& tensors, Slot bias, Rows y) const {
  if (bias != kNoSlot) backend.add({tensors.values(bias).data(), y.rows, y.cols, 0}, y);
}

void Pass::write(Operation operation, const Tensors& tensors, Slot writer, Slot bias, ConstRows x, Rows y) const {
  if (observer != nullptr && !observer->on_writer_input(x)) return;
  const Product out = product_into(scratch.written, tensors.matrix(writer), x);
  project(operation, x, {out});
  const Timed timed(profile, Operation::kOther);
  add_bias(tensors, bias, out.y);
  backend.add(out.y, y);
}

}  // namespace bitsmith
