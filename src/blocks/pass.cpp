#include "blocks/pass.h"

#include <algorithm>

#include "base/error.h"

namespace bitsmith {

int64_t SequenceState::bytes() const {
  int64_t total = 0;
  for (const LayerState& layer : layers) {
    total += layer.cache.bytes() + (std::ssize(layer.conv_tail) + std::ssize(layer.recurrent)) * int64_t{sizeof(float)};
  }
  return total;
}

bool SequenceState::can_cut_back() const {
  return std::ranges::all_of(layers, [](const LayerState& layer) {
    return layer.cache.dropped() == 0 && layer.conv_tail.empty() && layer.recurrent.empty();
  });
}

void SequenceState::cut_back(int64_t position) {
  BITSMITH_CHECK(can_cut_back());
  for (LayerState& layer : layers) layer.cache.cut_back(position);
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
  Mode used = mode;
  if (operation == Operation::kRouter) used.activations = Activations::kFloat;
  backend.matmul(x, {products.begin(), products.size()}, used);
  for (const Product& product : products) {
    timed.count(product.weight->bytes(), x.rows * x.cols * product.y.cols);
    if (observer != nullptr) observer->on_product(product.y);
  }
}

ConstRows Pass::turns(const Rotary& rotary, int64_t rows) const {
  std::vector<RotaryTable>& tables = scratch.rotary_tables;
  const auto found = std::ranges::find(tables, rotary, &RotaryTable::rotary);
  RotaryTable& table = found != tables.end() ? *found : tables.emplace_back(rotary);
  table.begin(rows);
  int64_t row = 0;
  for (const Slice& slice : batch) {
    BITSMITH_CHECK(row + slice.length <= rows);
    for (int64_t t = 0; t < slice.length; ++t) table.set_position(row++, slice.position + t);
  }
  BITSMITH_CHECK(row == rows);
  return table.turns();
}

void Pass::attend(int layer, const AttentionShape& shape, ConstRows q, ConstRows k, ConstRows v, Rows out,
                  const Timed& timed) const {
  scratch.attention_slices.clear();
  for (const Slice& slice : batch) {
    KvCache& cache = state_of(layer, scratch.attention_slices.size()).cache;
    scratch.attention_slices.push_back({&cache, slice.position, slice.length, slice.drafts, slice.state == nullptr});
    // Scores and values each cost a multiply-add for every visible position; this counts by the middle row.
    const int64_t unseen = shape.first_visible(slice.position + slice.length / 2);
    timed.count(cache.bytes(),
                (q.cols + out.cols) * slice.length * (2 * (slice.position - unseen) + slice.length + 1) / 2);
  }
  backend.attention(shape, scratch.attention_slices, q, k, v, out, mode);
}

void Pass::keep_drafted(int layer, std::initializer_list<ConstRows> parts) const {
  int64_t drafts = 0, width = 0;
  for (const Slice& slice : batch) drafts += slice.drafts;
  if (drafts == 0) return;
  for (const ConstRows& part : parts) width += part.cols;
  if (std::ssize(scratch.drafted) <= layer) scratch.drafted.resize(layer + 1);
  float* next = scratch.drafted[layer].resize(drafts, width).data;
  for (int64_t end = 0; const Slice& slice : batch) {
    end += slice.length;
    for (int64_t row = end - slice.drafts; row < end; ++row) {
      for (const ConstRows& part : parts) next = std::copy_n(part[row], part.cols, next);
    }
  }
}

void Pass::add_bias(const Tensors& tensors, Slot bias, Rows y) const {
  if (bias == kNoSlot) return;
  const std::span<const float> values = tensors.values(bias);
  backend.add({&values[std::ssize(values) > y.cols ? expert * y.cols : 0], y.rows, y.cols, 0}, y);
}

}  // namespace bitsmith
