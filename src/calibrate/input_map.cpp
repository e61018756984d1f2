#include "calibrate/input_map.h"

#include <algorithm>

#include "quant/error_sums.h"
#include "quant/output_drift.h"

namespace bitsmith {

namespace {

// The file holds the gain in 16 bits, and the map makes up for that too.
void round_student_gain(LayerWork& work, Slot slot) {
  const float offset = work.source.layer().tensors[slot].offset_in_mlx();
  std::vector<float> gain;
  for (const float value : work.source.values(slot)) gain.push_back(value - offset);
  const Rows row(gain.data(), 1, std::ssize(gain));
  round_rows(row, work.settings.dtype, row);
  for (float& value : gain) value += offset;
  work.student.replace_values(slot, std::move(gain));
}

}  // namespace

RowBuffer fit_input_map(LayerWork& work, const Norm& norm, std::span<const Slot> readers, DampedHessian* damped) {
  const auto calibrated = std::ranges::find_if(readers, [&](Slot slot) { return work.target(slot).calibrated(); });
  if (calibrated == readers.end()) return {};
  const TokenSample tokens = unweighted_tokens(work.streams.teacher);
  if (work.settings.independent) {
    if (damped != nullptr) *damped = DampedHessian(normed_hessian(work, norm, tokens));
    return {};
  }
  round_student_gain(work, norm.gain());

  Backend& backend = work.backend;
  const int64_t hidden = work.source.config().hidden;
  Hessian hessian(hidden);
  OutputDrift drift(hidden, hidden);
  RowBuffer student, teacher;
  for_each_batch(tokens, [&](const TokenBatch& batch) {
    const Rows x = gather_rows(work.streams.student.hidden(), batch.rows, student);
    const Rows errors = gather_rows(work.streams.teacher.hidden(), batch.rows, teacher);
    norm.forward(work.student, x, x, backend);
    norm.forward(work.source, errors, errors, backend);
    subtract_rows(errors, x, errors);
    hessian.add(x, batch.weights, backend);
    drift.add(x, errors, batch.first_half, backend);
  });
  if (!hessian.informative()) return {};
  RowBuffer map = identity_matrix(hidden);
  DampedHessian estimate(hessian);
  const double share =
      drift.correct(map, estimate.factor(work.target(*calibrated).spec.value().group, backend), backend);
  if (damped != nullptr) *damped = std::move(estimate);
  if (share == 0) return {};
  return map;
}

Hessian normed_hessian(const LayerWork& work, const Norm& norm, const TokenSample& sample) {
  Hessian hessian(work.source.config().hidden);
  RowBuffer buffer;
  for_each_batch(sample, [&](const TokenBatch& batch) {
    const Rows x = gather_rows(work.streams.student.hidden(), batch.rows, buffer);
    norm.forward(work.student, x, x, work.backend);
    weigh_rows(x, batch.weights);
    hessian.add(x, batch.weights, work.backend);
  });
  return hessian;
}

}  // namespace bitsmith
