#include "model/memory_model.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/units.h"
#include "format/shard_set.h"

namespace bitsmith {

MemoryModel::MemoryModel(const ModelFiles& files) : MemoryModel(files, [](const TensorInfo&) { return int64_t{0}; }) {}

MemoryModel::MemoryModel(const ModelFiles& files, FunctionRef<int64_t(const TensorInfo&)> extra_bytes)
    : config(files.config()) {
  constexpr int64_t kCode = 48'000'000, kAllocatorSlack = 24'000'000, kPerStoredTensor = 1500;
  constexpr int64_t kParsingPerToken = 800, kKeptPerToken = 100;
  const int64_t headers = kPerStoredTensor * std::ssize(files.shards().tensors());
  opening = kCode + headers + kParsingPerToken * config.vocab;
  program = kCode + headers + kKeptPerToken * config.vocab + kAllocatorSlack;

  std::vector<int64_t> layer_bytes(config.layer_count());
  int64_t widest_input = 0;
  for (const TensorInfo& tensor : files.tensors()) {
    if (!tensor.is_matrix()) continue;
    if (tensor.streamed) {
      // One shard is in memory at a time.
      if (tensor.part <= 0) layer_bytes[tensor.layer] += files.bytes(tensor);
      continue;
    }
    (tensor.layer == kOutsideLayers ? outer : layer_bytes[tensor.layer]) += files.bytes(tensor) + extra_bytes(tensor);
    widest_input = std::max(widest_input, tensor.cols);
  }
  layer = std::ranges::max(layer_bytes);

  for (const Layer& each : config.layers) {
    // The residual, and Workspace's normed, written and branch. A sweep may hold two copies of what is carried.
    int64_t floats = (config.streams.count > 1 ? 5 : 4) * config.residual_width() + 2 * config.carried;
    int64_t recurrent = 0;
    for (const Branch& branch : each.branches) {
      floats += branch.block->scratch_floats();
      recurrent += branch.block->state_floats(0);
    }
    scratch_per_row = std::max(scratch_per_row, kFloatBytes * floats);
    recurrent_state = std::max(recurrent_state, kFloatBytes * recurrent);
  }
  // A stack and the kernels' panels, then a few hundred decoded rows of a matrix.
  scratch_per_thread = 4'000'000 + kFloatBytes * 256 * widest_input;
}

int64_t MemoryModel::state(int64_t positions) const {
  int64_t floats = 0;
  for (const Layer& each : config.layers) {
    for (const Branch& branch : each.branches) floats += branch.block->state_floats(positions);
  }
  return kFloatBytes * floats;
}

void require_memory(int64_t needed, int64_t max_memory, std::string_view work, std::string_view way_out) {
  if (max_memory == 0 || needed <= max_memory) return;
  const int64_t shown = round_up(needed, needed < 1'000'000'000 ? 1'000'000 : 10'000'000);
  fail(ErrorKind::kUsage, "--max-memory: {} needs {}, not {}; allow more{}{}", work, format_size(shown),
       format_size(max_memory), way_out.empty() ? "" : ", or ", way_out);
}

}  // namespace bitsmith
