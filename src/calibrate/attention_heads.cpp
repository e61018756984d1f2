#include "calibrate/attention_heads.h"

#include <algorithm>
#include <cmath>

#include "calibrate/piece_sizes.h"

namespace bitsmith {

namespace {

// Rotary positions turn a key by how far back it lies. Distances are spread up to this one on a log scale, so the fit
// also holds in texts that are longer than calibration's.
constexpr double kFarthest = 4096;

std::vector<int64_t> spread_distances(int64_t count) {
  constexpr int64_t kSteps = 61;  // a prime, so that it does not fall in step with the sequences
  std::vector<int64_t> distances(count);
  for (int64_t i = 0; i < count; ++i) {
    distances[i] = static_cast<int64_t>(std::pow(kFarthest, static_cast<double>(i % kSteps) / (kSteps - 1)));
  }
  return distances;
}

}  // namespace

std::vector<std::vector<HeadFeedback>> attention_heads(const LayerWork& work, const Branch& branch,
                                                       const TokenSample& sample) {
  std::vector<std::vector<HeadFeedback>> heads(work.settings.targets.size());
  if (!branch.block->mixes_tokens() || !work.calibrates_any(branch.block->input_projections())) return heads;
  std::vector<int64_t> rows(std::min(sample.size(), kBatchRows));
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    const int64_t stride = sample.size() / std::ssize(rows);
    rows[i] = sample.rows[i * sample.size() / std::ssize(rows) + i % stride];
  }
  RowBuffer buffer;
  Workspace scratch;
  const Pass pass{work.backend, scratch, {}};
  const Rows x = branch.inlet.read(work.source,
                                   gather_rows(work.streams.student.hidden(), rows, buffer, work.backend.pool()), pass);
  branch.block->visit_head_metrics(work.source, x, spread_distances(x.rows), pass,
                                   [&](Slot slot, int64_t first_row, ConstRows metric) {
                                     heads[slot].emplace_back(first_row, metric, work.backend);
                                   });
  return heads;
}

}  // namespace bitsmith
