#include "calibrate/budget.h"

#include <algorithm>

#include "base/error.h"
#include "base/system.h"
#include "base/units.h"
#include "calibrate/piece_sizes.h"

namespace bitsmith {

namespace {

constexpr int64_t kFloatBytes = sizeof(float);
// The program, the tokenizer's leavings and the allocator's slack.
constexpr int64_t kBaseBytes = 96'000'000;
// The search for grids costs as much time for one weight as this many multiply-adds of a large product.
constexpr double kSearchCost = 2000;
constexpr double kInt8Cost = 0.5;

// The sum, its estimate and its factor, the feedback's half-square, and the output drift with its working copies.
int64_t fit_bytes(int64_t inputs, int64_t drifting_outputs) {
  return kFloatBytes * (7 * inputs * inputs / 2 + 5 * inputs * drifting_outputs);
}

int64_t mlp_bytes(int64_t hidden, int64_t width) {
  const int64_t floats = 3 * hidden * width + kBatchRows * (2 * hidden + 3 * std::max(hidden, width));
  return kFloatBytes * floats + std::max(fit_bytes(hidden, 0) + fit_bytes(width, 0), fit_bytes(width, hidden));
}

// The bytes that a run needs besides its two streams.
struct WorkingSet {
  int64_t layer = 0;   // the largest layer, in the source and quantized
  int64_t shared = 0;  // the largest step that all threads share
  int64_t expert = 0;  // for each expert in hand
  int64_t thread = 0;
  int64_t scratch = 0;  // of the forward pass, and what is kept of each token
};

WorkingSet working_set(const ModelFiles& source, const CalibrationSettings& settings, int64_t tokens) {
  const ModelConfig& config = source.config();
  const int64_t hidden = config.hidden;
  WorkingSet set;
  std::vector<int64_t> layer_bytes(config.layer_count());
  int64_t widest_input = 0, widest_output = 0;
  for (const TensorInfo& tensor : source.tensors()) {
    if (!is_matrix(tensor.role)) continue;
    const auto spec = settings.target_of(tensor).spec;
    const int64_t bytes = tensor.count * source.matrices(tensor).front().bytes() +
                          (spec ? tensor.parameters() * (spec->bits * spec->group + 32) / (8 * spec->group) : 0);
    const int64_t band = 2 * kFloatBytes * std::min(kBandRows, tensor.rows) * tensor.cols;
    if (tensor.layer == kOutsideLayers) {
      set.shared = std::max(set.shared, bytes + band + fit_bytes(hidden, 0));
      continue;
    }
    layer_bytes[tensor.layer] += bytes;
    widest_input = std::max(widest_input, tensor.cols);
    widest_output = std::max(widest_output, tensor.rows);
    const bool mixer_output = tensor.role == Role::kAttentionOut || tensor.role == Role::kDeltaOut;
    const int64_t chunk = kFloatBytes * kChunkRows * (tensor.cols + 2 * hidden);
    set.shared =
        std::max(set.shared, band + (mixer_output ? chunk + fit_bytes(tensor.cols, hidden) : fit_bytes(hidden, 0)));
  }
  set.layer = std::ranges::max(layer_bytes);
  set.shared = std::max(set.shared, fit_bytes(hidden, hidden));
  set.shared = std::max(set.shared, mlp_bytes(hidden, std::max(config.mlp_width, config.shared_expert_width)));
  set.layer += kFloatBytes * hidden * hidden;  // the input map
  set.expert = config.experts > 0 ? mlp_bytes(hidden, config.expert_width) : 0;
  set.thread = 4'000'000 + kFloatBytes * 256 * widest_input;
  const int64_t chunk_floats =
      3 * hidden + 2 * widest_output + widest_input + 2 * int64_t{config.top_k} * config.expert_width;
  set.scratch = kFloatBytes * std::min(kChunkRows, tokens) * chunk_floats + tokens * (48 + 96 * config.top_k);
  return set;
}

double multiply_adds(const ModelFiles& source, int64_t tokens) {
  const ModelConfig& config = source.config();
  const auto all = static_cast<double>(tokens), followed = static_cast<double>(teacher_tokens(config, tokens));
  // The input map of each norm: a square and a half.
  double total = 3.0 * config.layer_count() * followed * config.hidden * config.hidden;
  for (const TensorInfo& tensor : source.tensors()) {
    if (!is_matrix(tensor.role)) continue;
    const auto cols = static_cast<double>(tensor.cols);
    total += static_cast<double>(tensor.parameters()) * (kSearchCost + 2 * cols);
    if (tensor.layer == kOutsideLayers) continue;
    // Student, teacher and one pass for statistics; and half a square for each Hessian, which gate and up share.
    const bool own_hessian =
        tensor.rows == config.hidden || tensor.role == Role::kExpertGate || tensor.role == Role::kMlpGate;
    const double product = static_cast<double>(tensor.rows) * cols, hessian = own_hessian ? cols * cols / 2 : 0;
    const double passes = (kInt8Cost * all + followed) * product, statistics = kInt8Cost * product + hessian;
    total += tensor.count > 1 ? config.top_k * (passes + all * statistics) : passes + followed * (statistics + product);
  }
  return total;
}

}  // namespace

CalibrationBudget plan_budget(const ModelFiles& source, const CalibrationSettings& settings, int64_t tokens,
                              int threads) {
  const WorkingSet set = working_set(source, settings, tokens);
  const int64_t fixed = kBaseBytes + set.layer + set.scratch + threads * set.thread;
  const int64_t least = fixed + std::max(set.shared, set.expert);
  if (settings.max_memory > 0 && settings.max_memory < least) {
    fail(ErrorKind::kUsage, "--max-memory: calibrating {} needs {}, not {}; allow more, or use --method search",
         source.folder().string(), format_size(round_up(least, 10'000'000)), format_size(settings.max_memory));
  }
  const int64_t limit = settings.max_memory > 0 ? settings.max_memory : total_memory_bytes() / 4 * 3;

  // The student's rows are read in scattered order, so they have the first claim. The teacher's have the last.
  const int64_t row = source.config().hidden * kFloatBytes;
  const int64_t student = tokens * row, teacher = teacher_tokens(source.config(), tokens) * row;
  const int64_t for_threads =
      fixed + std::max(set.shared, std::min(threads, source.config().experts) * set.expert) - least;
  int64_t used = least;
  const auto claim = [&](int64_t bytes) {
    const bool fits = used + bytes <= limit;
    used += fits ? bytes : 0;
    return fits;
  };
  const bool student_fits = claim(student);
  const bool parallel = claim(for_threads);
  const bool teacher_fits = claim(teacher);

  // Both streams are saved after each layer, beside those of the layer before.
  const int64_t disk = student * (student_fits ? 2 : 3) + teacher * (teacher_fits ? 2 : 3);
  return {{used, disk, multiply_adds(source, tokens)},
          {kChunkRows, teacher_fits ? teacher : 0, settings.work_folder},
          {kChunkRows, student_fits ? student : 0, settings.work_folder, kStudentActivations},
          parallel};
}

CalibrationEstimate estimate_calibration(const ModelFiles& source, const CalibrationSettings& settings, int64_t tokens,
                                         int threads) {
  return plan_budget(source, settings, tokens, threads).estimate;
}

double measure_product_rate(Backend& backend) {
  constexpr int64_t kSide = 512;
  const RowBuffer a(kSide, kSide);
  RowBuffer c(kSide, kSide);
  const double start = monotonic_seconds();
  double done = 0;
  while (monotonic_seconds() - start < 0.03) {
    backend.gemm(a, a, c, {});
    done += kSide * kSide * kSide;
  }
  return done / std::max(monotonic_seconds() - start, 1e-3);
}

}  // namespace bitsmith
