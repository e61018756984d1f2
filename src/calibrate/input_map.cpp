#include "calibrate/input_map.h"

#include <algorithm>

#include "calibrate/mlp_fit.h"
#include "quant/error_sums.h"
#include "quant/output_drift.h"

namespace bitsmith {

RowBuffer fit_input_map(LayerWork& work, Role norm, std::span<const Role> readers, InputModel* inputs) {
  const auto calibrated = std::ranges::find_if(readers, [&](Role role) { return work.target(role).calibrated(); });
  if (calibrated == readers.end()) return {};
  const TokenSample tokens = unweighted_tokens(work.streams.teacher);
  if (work.settings.independent) {
    if (inputs != nullptr) *inputs = InputModel(normed_hessian(work, norm, tokens));
    return {};
  }
  const ModelConfig& config = work.source.config();
  // The file holds the gain in 16 bits, and the map makes up for that too.
  std::vector<float> gain(config.hidden);
  round_rows({work.source.values(norm).data(), 1, config.hidden}, work.settings.dtype, {gain.data(), 1, config.hidden});
  work.student.replace_values(norm, gain);

  Backend& backend = work.backend;
  Hessian hessian(config.hidden);
  OutputDrift drift(config.hidden, config.hidden);
  RowBuffer student, teacher;
  for_each_batch(tokens, [&](const TokenBatch& batch) {
    const Rows x = gather_rows(work.streams.student.hidden(), batch.rows, student);
    const Rows misses = gather_rows(work.streams.teacher.hidden(), batch.rows, teacher);
    backend.rms_norm(x, gain, config.norm_epsilon, x);
    backend.rms_norm(misses, work.source.values(norm), config.norm_epsilon, misses);
    subtract_rows(misses, x, misses);
    hessian.add(x, batch.weights, backend);
    drift.add(batch.half, x, misses, backend);
  });
  if (!hessian.informative()) return {};
  RowBuffer map = identity_matrix(config.hidden);
  InputModel model(hessian);
  const double share = drift.correct(map, model.factor(work.target(*calibrated).spec.value().group, backend), backend);
  if (inputs != nullptr) *inputs = std::move(model);
  if (share == 0) return {};
  return map;
}

}  // namespace bitsmith
