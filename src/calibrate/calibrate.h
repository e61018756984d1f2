#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "calibrate/layer_job.h"
#include "corpus/calibration_text.h"

// Quantizes a model one layer at a time, fitting each to what the quantized layers before it give on some text.
namespace bitsmith {

struct CalibrationSettings {
  std::function<TensorTarget(const TensorInfo&)> target_of;
  DType dtype = DType::kBf16;
  int64_t max_memory = 0;  // 0: three quarters of the machine's, and no more than the job can use
  // For spilled rows and the state to resume from. The caller empties it if the source or the targets change, and
  // removes it at the end. If it is empty, nothing is saved.
  fs::path work_folder = {};
};

// Takes every tensor of the source once, from one thread. After a resumption it takes those not yet committed.
class CalibrationSink {
 public:
  virtual ~CalibrationSink() = default;
  // tensor.count matrices. Their sums compare with the source.
  virtual void write_quantized(const TensorInfo& tensor, std::span<const Quantized> matrices) = 0;
  virtual void write_unchanged(const TensorInfo& tensor) = 0;
  // What has been written must survive a kill from now on. The last layer committed may be written once more.
  virtual void commit() = 0;
};

struct CalibrationEstimate {
  int64_t memory_bytes = 0, disk_bytes = 0;  // the disk is the work folder's, without the output
  double multiply_adds = 0;                  // without any writing of text
  double teacher_multiply_adds = 0;          // the part of those that several models share
  int64_t further_memory_bytes = 0;          // for each model beside the first
  int64_t memory_limit = 0;

  // How many models calibrate_together can take within the limit.
  int64_t models_at_once() const {
    return 1 + std::max<int64_t>(memory_limit - memory_bytes, 0) / further_memory_bytes;
  }
};

// Reads headers only. It is an error if settings.max_memory is too little.
CalibrationEstimate estimate_calibration(const ModelFiles& source, const CalibrationSettings& settings, int64_t tokens,
                                         int threads);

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

// Notes its estimate first and thinly reached experts last, and shows progress in between. It resumes after the last
// layer that an earlier run on the same text finished. The bytes depend neither on that, nor on threads or memory.
CalibrationReport calibrate(const ModelFiles& source, std::span<const Sequence> text,
                            const CalibrationSettings& settings, CalibrationSink& sink, Backend& backend);

struct CalibrationJob {
  CalibrationSettings settings;
  CalibrationSink& sink;
};

// Several models, layer by layer, with one pass of the teacher. Each gets the bytes that it would get alone.
std::vector<CalibrationReport> calibrate_together(const ModelFiles& source, std::span<const Sequence> text,
                                                  std::span<const CalibrationJob> jobs, Backend& backend);

}  // namespace bitsmith
