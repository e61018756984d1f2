#include "job/reserved_memory.h"

#include <algorithm>

#include "calibrate/piece_sizes.h"
#include "corpus/calibration_text.h"

namespace bitsmith {

namespace {

// The largest of each kind in a model, in values.
struct Extremes {
  explicit Extremes(const ModelFiles& files) {
    std::vector<int64_t> layers(files.config().layer_count());
    for (const TensorInfo& tensor : files.tensors()) {
      if (!tensor.is_matrix() || tensor.streamed) continue;
      input = std::max(input, tensor.cols);
      inputs_of_token = std::max(inputs_of_token, tensor.cols * (tensor.active == tensor.count ? tensor.count : 1));
      if (tensor.layer == kOutsideLayers) continue;
      layers[tensor.layer] += tensor.parameters();
      matrix = std::max(matrix, tensor.rows * tensor.cols);
      stack = std::max(stack, tensor.parameters());
    }
    layer = std::ranges::max(layers);
  }

  int64_t layer = 0, stack = 0, matrix = 0, input = 0;
  int64_t inputs_of_token = 0;  // where each head has a matrix, of them all
};

int64_t reserve_for_device(Job& job, const DeviceInfo& device, const Extremes& most) {
  // MLX with Metal's kernels, or with NVIDIA's libraries.
  const int64_t library = device.kind == "cuda" ? 1'500'000'000 : device.kind == "metal" ? 300'000'000 : 100'000'000;
  const ModelConfig& config = job.files().config();
  const int64_t tokens = job.options.calibration_tokens.number().value_or(2 * default_calibration_tokens(config));
  const int64_t expert_rows = config.experts > 0 && job.calibrates ? tokens * config.hidden : 0;
  DeviceBudget budget =
      device.budget(device.shares_host_memory() ? std::min(device.memory, job.memory_limit) : device.memory);
  // A layer as stored and as quantized, the experts' input rows, or a few heads.
  budget.held_bytes =
      std::min(budget.held_bytes, std::max({MemoryModel(job.files()).layer + most.layer, 2 * expert_rows + most.layer,
                                            4 * int64_t{config.vocab} * config.hidden}));
  budget.piece_bytes = std::min(budget.piece_bytes, kFloatBytes * std::max(most.stack, config.top_k * expert_rows));
  job.backend.set_device_budget(budget);

  // A pass has its weights as floats, and a chunk's operands and results. A sum is there twice while it is added to.
  // Experts' Hessians take a piece for their rows, and wait on the host for two groups.
  const int64_t weights = std::max(budget.piece_bytes, kFloatBytes * most.matrix);
  const int64_t rows = SweepOptions().chunk_rows *
                       (MemoryModel(job.files()).scratch_per_row + 3 * kFloatBytes * config.top_k * config.hidden);
  const int64_t sums = 2 * kFloatBytes * most.input * (most.input + config.hidden);
  const int64_t freed = budget.piece_bytes;
  return library + 3 * weights / 2 + rows + sums + (device.shares_host_memory() ? budget.held_bytes + freed : 0);
}

}  // namespace

void reserve_memory(Job& job) {
  job.bulk_memory_limit = job.memory_limit;
  if (!job.runs_model()) return;
  const Extremes most(job.files());
  if (const DeviceInfo* device = job.backend.device()) job.reserved_memory = reserve_for_device(job, *device, most);
  if (const int ranks = job.team().size(); ranks > 1) {
    // A chunk from each rank and one more on its way out, and the transport's own copies.
    constexpr int64_t kTransportBytes = 100'000'000, kPerRank = 16 << 20;
    const int64_t chunk = kFloatBytes * kChunkRows * (most.inputs_of_token + job.files().config().row_floats());
    job.reserved_memory += kTransportBytes + (ranks + 2) * (std::max(chunk, most.stack / ranks) + kPerRank);
  }
  job.bulk_memory_limit =
      std::ranges::min(job.team().gather(std::max<int64_t>(job.memory_limit - job.reserved_memory, 1)));
}

}  // namespace bitsmith
