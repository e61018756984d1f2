#include "plan/trial_quantizer.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "calibrate/layer_work.h"
#include "calibrate/rounded_branch.h"

namespace bitsmith {

namespace {

// A thousand groups put a ratio within a few percent.
constexpr int64_t kSampledWeights = 1 << 16;

void check_finite(const Quantized& result, const TensorChoice& choice) {
  if (result.sums.finite()) return;
  fail(ErrorKind::kInput, "{} holds a weight that is NaN, infinite or too large for {}; fetch the source again",
       choice.tensor.name, dtype_name(choice.type));
}

}  // namespace

std::vector<Quantized> quantize_for_trial(std::span<const MatrixView> matrices, const TensorChoice& choice,
                                          Backend& backend) {
  std::vector<Quantized> result = quantize_stack(matrices, choice.spec.value(), choice.type, choice.method, backend);
  for (const Quantized& matrix : result) check_finite(matrix, choice);
  return result;
}

std::vector<SpecError> measure_error_ratios(std::span<const MatrixView> matrices, const TensorChoice& choice,
                                            Backend& backend) {
  const TensorInfo& tensor = choice.tensor;
  const RowBuffer sample = sample_rows(matrices, ceil_div(kSampledWeights, tensor.cols), backend);
  std::vector<SpecError> errors;
  for (const AffineSpec spec : specs_that_fit(tensor.cols)) errors.push_back({spec});
  backend.pool().parallel_for(std::ssize(errors), [&](int64_t e, int) {
    const Quantized quantized = quantize_matrix(sample, errors[e].spec, choice.type, choice.method);
    check_finite(quantized, choice);
    errors[e].ratio = quantized.sums.error;
  });
  const double probed = std::ranges::find(errors, choice.spec.value(), &SpecError::spec)->ratio;
  for (SpecError& error : errors) {
    // A sample that the probe stores exactly, such as zeros, says nothing: a step halves with each bit.
    error.ratio = probed > 0 ? error.ratio / probed : std::exp2(2 * (choice.spec->bits - error.spec.bits));
  }
  return errors;
}

}  // namespace bitsmith
