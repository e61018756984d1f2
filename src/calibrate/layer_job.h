#pragma once

#include <optional>
#include <vector>

#include "model/layer_sweep.h"
#include "quant/quantizer.h"

namespace bitsmith {

struct TensorTarget {
  std::optional<AffineSpec> spec;  // none: it stays unquantized
  Method method = Method::kCalibrated;

  bool calibrated() const { return spec && method == Method::kCalibrated; }
};

struct LayerSettings {
  std::vector<TensorTarget> targets;  // by slot
  DType dtype = DType::kBf16;
  // A thread for each expert is faster than sharing out each product, and takes more memory. The bytes are the same.
  bool experts_in_parallel = true;
  SweepOptions kept_inputs = {};  // where they lie; see kept_inputs.h
};

struct LayerResult {
  std::vector<std::vector<Quantized>> tensors;  // [slot][expert]; the sums are against the source
  std::vector<int64_t> expert_tokens;           // how many calibration tokens chose each expert
  int64_t fallbacks = 0;                        // matrices with no usable statistics, which got the plain search
};

// The residual stream of the calibration text before one layer, in the source and in the model quantized so far.
// The teacher may follow only the first sequences. Routed experts are fitted on all of the student's rows, and every
// other matrix on those that the teacher has too.
struct Streams {
  LayerSweep teacher, student;
};

// The student runs as `generate` would, which is much faster than in floats.
inline constexpr Activations kStudentActivations = Activations::kInt8;

struct LayerJob {
  LayerSettings settings;
  Streams& streams;
};

// Quantizes a layer of each model, and moves its streams past it. All have one source and text, so the teacher runs
// once for each kind of its activations. With int8 ones, its weights are rounded too (rounded_branch.h).
std::vector<LayerResult> calibrate_layer(const Weights& layer, std::span<const LayerJob> jobs, Backend& backend);

// An embedding that is not also the head has no inputs to calibrate on, so it gets the uncalibrated search.
Quantized quantize_embedding(const Weights& outer, const TensorTarget& target, DType dtype, Backend& backend);

// Quantizes the head after the last layer. If it is tied, the target and the result are the embedding's, and it is
// also fitted to `first_layer`, if that is given.
LayerResult calibrate_head(const Weights& outer, const LayerSettings& settings, Streams& streams, Backend& backend,
                           const Weights* first_layer = nullptr);

}  // namespace bitsmith
