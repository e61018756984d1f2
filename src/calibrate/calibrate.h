#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "calibrate/layer_job.h"
#include "corpus/calibration_text.h"
#include "store/step_folder.h"

// Calibration: quantizing with GPTQ, so that each matrix's error on real text is least.
//
// 1. Two streams of hidden rows follow the text: the teacher's through the source, and the student's through the layers
//    that are quantized so far. Only one layer's weights are held (layer_job.h).
// 2. For each block of the layer, the student's inputs give a Hessian XᵀX. It is shrunk toward a prior by as much as
//    held-out tokens call for. Each routed expert has its own, from the tokens that chose it (expert_samples.h).
// 3. GPTQ rounds the input projections a column at a time. It searches each group's scale and bias, and moves each
//    rounding error onto the columns that are left (quant/gptq.h).
// 4. The block runs with those, and its output projection is fitted toward the teacher's output, so that it also
//    corrects the error that the student has gathered (block_fit.h).
// 5. Both streams pass the block. After each layer its tensors are committed and the streams are saved.
// 6. The head is fitted last, and with it a tied embedding (tied_embedding.h).
namespace bitsmith {

struct CalibrationSettings {
  std::function<TensorTarget(const TensorInfo&)> target_of;
  DType dtype = DType::kBf16;
  int64_t max_memory = int64_t{1} << 40;
  // For spilled rows and the state to resume from. Its key covers the source, the targets and the text.
  StepFolder saved{};
};

// Takes every tensor of the source once, from one thread. After a resumption it takes those not yet committed.
class CalibrationSink {
 public:
  virtual ~CalibrationSink() = default;
  // tensor.count matrices. Their sums compare with the source.
  virtual void write_quantized(const TensorInfo& tensor, std::span<const Quantized> matrices) = 0;
  // One that calibration has not fitted.
  virtual void write_unchanged(const TensorInfo& tensor) = 0;
  // What has been written must survive a kill from now on. The last layer committed may be written once more.
  virtual void commit() = 0;
};

struct ExpertCoverage {
  int layer = 0;
  int unreached = 0;  // these got the uncalibrated search
  int rare = 0;       // reached by fewer tokens than a quarter of their inputs
  int64_t fewest_tokens = 0, median_tokens = 0;
};

struct CalibrationReport {
  int64_t tokens = 0, sequences = 0;
  std::string text_sha256;
  std::vector<ExpertCoverage> coverage;  // of each layer with experts
  int64_t fallbacks = 0;                 // matrices without usable statistics, which got the uncalibrated search
};

// {"tokens", "sequences", "text_sha256", "uncalibrated_matrices", "experts": [{"layer", "unreached", ...}]}
Json to_json(const CalibrationReport& report);

struct CalibrationJob {
  CalibrationSettings settings;
  CalibrationSink& sink;
};

// Calibrates one model or several, with one pass of the teacher. It resumes after the last layer that was saved. The
// bytes depend neither on that, nor on threads, ranks, memory or the other models; on a GPU their last bits may.
std::vector<CalibrationReport> calibrate(const ModelFiles& source, std::span<const Sequence> text,
                                         std::span<const CalibrationJob> jobs, Backend& backend);

}  // namespace bitsmith
