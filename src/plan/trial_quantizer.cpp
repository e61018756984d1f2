#include "plan/trial_quantizer.h"

#include <algorithm>

#include "base/error.h"
#include "calibrate/layer_work.h"

namespace bitsmith {

namespace {

constexpr int64_t kTrialTileWeights = 1 << 18;
// A thousand groups put a ratio within a few percent.
constexpr int64_t kSampledWeights = 1 << 16;

Quantized quantize_finite(ConstRows weights, AffineSpec spec, const TensorChoice& choice) {
  Quantized result = quantize_matrix(weights, spec, choice.type, choice.method);
  if (!result.sums.finite()) {
    fail(ErrorKind::kInput, "{} holds a weight that is NaN, infinite or too large for {}; fetch the source again",
         choice.tensor.name, dtype_name(choice.type));
  }
  return result;
}

}  // namespace

std::vector<AffineMatrix> quantize_for_trial(std::span<const MatrixView> matrices, const TensorChoice& choice,
                                             Backend& backend) {
  const TensorInfo& tensor = choice.tensor;
  const AffineSpec spec = choice.spec.value();
  std::vector<AffineMatrix> result(tensor.count, AffineMatrix(tensor.rows, tensor.cols, spec, choice.type));
  const int64_t tile_rows = ceil_div(kTrialTileWeights, tensor.cols);
  const int64_t tiles = ceil_div(tensor.rows, tile_rows);
  std::vector<RowBuffer> buffers(backend.pool().size());
  backend.pool().parallel_for(tensor.count * tiles, [&](int64_t task, int worker) {
    const int64_t first = task % tiles * tile_rows;
    const Rows weights = buffers[worker].resize(std::min(tile_rows, tensor.rows - first), tensor.cols);
    backend.decode(matrices[task / tiles], first, weights);
    result[task / tiles].set_rows(first, quantize_finite(weights, spec, choice).matrix);
  });
  return result;
}

std::vector<SpecError> measure_error_ratios(std::span<const MatrixView> matrices, const TensorChoice& choice,
                                            Backend& backend) {
  const TensorInfo& tensor = choice.tensor;
  const RowBuffer sample = sample_rows(matrices, ceil_div(kSampledWeights, tensor.cols), backend);
  std::vector<SpecError> errors;
  for (const AffineSpec spec : specs_that_fit(tensor.cols)) errors.push_back({spec});
  backend.pool().parallel_for(std::ssize(errors), [&](int64_t e, int) {
    errors[e].ratio = quantize_finite(sample, errors[e].spec, choice).sums.error;
  });
  const double probed = std::ranges::find(errors, choice.spec.value(), &SpecError::spec)->ratio;
  for (SpecError& error : errors) {
    // A sample that the probe stores exactly, such as zeros, says nothing: a step halves with each bit.
    error.ratio = probed > 0 ? error.ratio / probed : std::exp2(2 * (choice.spec->bits - error.spec.bits));
  }
  return errors;
}

}  // namespace bitsmith
