#include "engine/state_layout.h"

#include <algorithm>

#include "engine/runner.h"

namespace bitsmith {

bool state_cuts_back(const ModelConfig& config) {
  return std::ranges::all_of(config.layers, [](const Layer& layer) {
    return std::ranges::all_of(layer.branches, [](const Branch& branch) {
      return branch.block->state_floats(0) == 0 && branch.block->window() == 0;
    });
  });
}

StateLayout::StateLayout(const Model& model, Backend& backend, Activations activations, bool byte_cache) {
  SequenceState state;
  const Token token = 0;
  const Slice slice{&state, 0, 1};
  Runner(model, backend, activations, byte_cache).run({&token, 1}, {&slice, 1}, Phase::kDecode);
  for (const LayerState& layer : state.layers) {
    int window = 0;
    if (layers_.size() < model.layers.size()) {
      for (const Branch& branch : model.config().layers[layers_.size()].branches)
        window = std::max(window, branch.block->window());
    }
    layers_.push_back({layer.cache.block_bytes(), window, layer.conv_tail.size(), layer.recurrent.size()});
  }
}

int64_t StateLayout::bytes(int64_t positions) const {
  int64_t total = 0;
  for (const LayerSizes& layer : layers_) {
    const int64_t held = layer.window > 0 ? std::min(positions, layer.window + KvCache::kBlockPositions) : positions;
    // One more, for the copy of a last block that a snapshot shares.
    total += (ceil_div(held, KvCache::kBlockPositions) + 1) * layer.block_bytes +
             static_cast<int64_t>((layer.conv_tail + layer.recurrent) * sizeof(float));
  }
  return total;
}

bool StateLayout::describes(const SequenceState& state, int64_t positions) const {
  return std::ranges::equal(state.layers, layers_, [&](const LayerState& layer, const LayerSizes& sizes) {
    const int64_t unseen = AttentionShape{.window = static_cast<int>(sizes.window)}.first_visible(positions);
    const bool attends = sizes.block_bytes > 0;
    return layer.conv_tail.size() == sizes.conv_tail && layer.recurrent.size() == sizes.recurrent &&
           layer.cache.block_bytes() == sizes.block_bytes &&
           layer.cache.dropped() == unseen / KvCache::kBlockPositions &&
           layer.cache.blocks() == (attends ? ceil_div(positions, KvCache::kBlockPositions) : 0);
  });
}

}  // namespace bitsmith
