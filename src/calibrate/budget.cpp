#include "calibrate/budget.h"

#include <algorithm>
#include <cmath>

#include "base/system.h"
#include "blocks/mixture.h"
#include "calibrate/expert_samples.h"
#include "calibrate/kept_inputs.h"
#include "calibrate/piece_sizes.h"
#include "calibrate/rounded_branch.h"
#include "calibrate/split_inputs.h"
#include "model/memory_model.h"

namespace bitsmith {

namespace {

// The Hessian, a damped copy, its factor and GPTQ's triangle of it: 3.5 squares. A probe holds some rows out. Output
// drift has a sum and three working copies of inputs × outputs, and the matrix in 8 bits.
int64_t fit_bytes(int64_t inputs, int64_t drifting_outputs) {
  return kFloatBytes * inputs * (7 * inputs / 2 + SplitInputs::kHeldOutRows + 4 * drifting_outputs) +
         2 * kGemmBytesPerLine * std::max(inputs, drifting_outputs);
}

// With a band of the matrix as floats.
int64_t matrix_bytes(const TensorInfo& matrix, int64_t drifting_outputs = 0) {
  return kFloatBytes * std::min(kBandRows, matrix.rows) * matrix.cols + fit_bytes(matrix.cols, drifting_outputs);
}

// The most that fitting one block holds at once, when it runs on `rows` rows at a time.
int64_t block_bytes(const Layer& layer, const Block& block, int64_t rows, int64_t residual) {
  int64_t bytes = 0;
  for (const Slot slot : block.input_projections()) bytes = std::max(bytes, matrix_bytes(layer.tensors[slot]));
  // The sample that attention's heads are weighed on has scratch of its own.
  if (block.mixes_tokens()) {
    bytes = std::max(bytes, kFloatBytes * std::min(rows, kBatchRows) * (4 * residual + block.scratch_floats()));
  }
  for (const Slot slot : block.inner()) {
    const TensorInfo& inner = layer.tensors[slot];
    bytes = std::max(bytes, matrix_bytes(inner) + kFloatBytes * inner.cols * (rows + inner.count * inner.cols));
  }
  if (block.output_projection() == kNoSlot) return bytes;
  const TensorInfo& output = layer.tensors[block.output_projection()];
  // Its input and the two streams' rows. A block that mixes tokens uses the sweep's scratch, and any other its own.
  int64_t row_floats = 2 * output.cols + 2 * residual;
  if (!block.mixes_tokens()) row_floats += block.scratch_floats() + 3 * residual;
  return std::max(bytes, kFloatBytes * rows * row_floats + matrix_bytes(output, output.count > 1 ? 0 : output.rows));
}

// The bytes that a run needs besides its two streams.
struct WorkingSet {
  int64_t fixed = 0;
  int64_t shared = 0;  // the largest step that all threads share
  int64_t expert = 0;  // for each expert in hand
  int64_t opening = 0;
  int64_t further = 0;  // for another model beside this one
  int64_t kept = 0;     // KeptInputs, or the stored inputs of experts
};

// In 8 bits the teacher is twice as fast. A student learns part of its error, which is harmless only beside a far
// larger one.
Activations teacher_activations(const ModelFiles& source, const CalibrationSettings& settings) {
  constexpr double kMostBits = 4.6;
  double weights = 0, errors = 0;
  for (const TensorInfo& tensor : source.tensors()) {
    if (tensor.layer == kOutsideLayers || !RoundedBranch::rounds(tensor)) continue;
    const auto count = static_cast<double>(tensor.parameters());
    weights += count;
    if (const auto spec = settings.target_of(tensor).spec) errors += count * std::exp2(-2 * spec->bits);
  }

  return errors > weights * std::exp2(-2 * kMostBits) ? Activations::kInt8 : Activations::kBf16;
}

WorkingSet working_set(const ModelFiles& source, const CalibrationSettings& settings, int64_t tokens, int threads) {
  const ModelConfig& config = source.config();
  const auto quantized_bytes = [&](const TensorInfo& tensor) {
    const auto spec = settings.target_of(tensor).spec;
    return spec ? tensor.parameters() * (spec->bits * spec->group + 32) / (8 * spec->group) : 0;
  };
  const MemoryModel model(source, quantized_bytes);
  // The teacher's rounded matrices take the place of the source's, and are gone before the student's are made.
  const int64_t rounded_layer = MemoryModel(source, [&](const TensorInfo& tensor) {
                                  return RoundedBranch::rounds(tensor)
                                             ? std::max<int64_t>(tensor.parameters() * 9 / 8 - source.bytes(tensor), 0)
                                             : 0;
                                }).layer;
  // Each token has its id, weight and row number, and a candidate record for each expert that it ranks.
  const int64_t token_records = tokens * (48 + 96 * config.top_k);
  // The Hessian of all tokens, which experts are shrunk toward, and a probe's rows beside it.
  const int64_t squares = kFloatBytes * config.hidden * (config.hidden + SplitInputs::kHeldOutRows);
  WorkingSet set{model.program + std::max(model.layer, rounded_layer) + squares + token_records +
                     model.sweep_scratch(std::min(kChunkRows, tokens), threads),
                 0, 0, model.opening};
  set.further = model.layer - MemoryModel(source).layer + model.sweep_scratch(std::min(kChunkRows, tokens), 0);
  int64_t per_layer_embeddings = 0;  // they wait for the head
  for (const TensorInfo& tensor : source.tensors()) {
    if (tensor.layer != kOutsideLayers || !tensor.is_matrix()) continue;
    set.shared = std::max(set.shared,
                          per_layer_embeddings + source.bytes(tensor) + quantized_bytes(tensor) + matrix_bytes(tensor));
    if (tensor.slot > kHeadSlot) per_layer_embeddings += quantized_bytes(tensor);
  }
  for (const Layer& layer : config.layers) {
    const auto need = [&](int64_t& most, const Block& block, int64_t residual) {
      const int64_t rows = std::min(block.mixes_tokens() ? kChunkRows : kBatchRows, tokens);
      most = std::max(most, block_bytes(layer, block, rows, residual));
    };
    for (const Branch& branch : layer.branches) {
      need(set.shared, *branch.block, config.residual_width());
      for (const Slot slot : branch.inlet.inner()) {
        set.shared = std::max(set.shared,
                              matrix_bytes(layer.tensors[slot]) + kFloatBytes * kChunkRows * layer.tensors[slot].cols);
      }
      set.kept =
          std::max({set.kept, KeptInputs::bytes(teacher_tokens(config, tokens), KeptInputs::width_of(layer, branch)),
                    kFloatBytes * tokens * stored_expert_inputs(layer, branch)});
      const MixtureOfExperts* mixture = branch.block->as_mixture();
      if (mixture != nullptr) need(set.expert, *mixture->routed(), config.hidden);
      if (mixture != nullptr && mixture->shared()) need(set.shared, *mixture->shared(), config.residual_width());
    }
  }
  return set;
}

}  // namespace

CalibrationBudget budget_calibration(const ModelFiles& source, const CalibrationSettings& settings, int64_t tokens,
                                     int threads) {
  const WorkingSet set = working_set(source, settings, tokens, threads);
  const int64_t least = set.fixed + std::max(set.shared, set.expert);

  // The student's rows are read in scattered order, so they have the first claim. The kept inputs are read once, and
  // have the last.
  const int64_t row = source.config().row_floats() * kFloatBytes;
  const int64_t student = tokens * row, teacher = teacher_tokens(source.config(), tokens) * row;
  const int64_t for_threads =
      set.fixed + std::max(set.shared, std::min(threads, source.config().experts) * set.expert) - least;
  int64_t used = least;
  const auto claim = [&](int64_t bytes) {
    const bool fits = used + bytes <= settings.max_memory;
    used += fits ? bytes : 0;
    return fits;
  };
  const bool student_fits = claim(student);
  const bool parallel = claim(for_threads);
  const bool teacher_fits = claim(teacher);
  const int64_t kept = set.kept;
  const bool kept_fits = claim(kept);

  // Both streams are saved after each layer, beside those of the layer before.
  const int64_t disk = student * (student_fits ? 2 : 3) + teacher * (teacher_fits ? 2 : 3) + (kept_fits ? 0 : kept);
  return {{std::max(least, set.opening), std::max(used, set.opening), disk},
          least,
          set.further + student + 2 * teacher,
          {kChunkRows, teacher_fits ? teacher : 0, settings.saved.path(), teacher_activations(source, settings)},
          {kChunkRows, student_fits ? student : 0, settings.saved.path(), kStudentActivations},
          parallel,
          {.max_memory = kept_fits ? kept : 0, .spill_folder = settings.saved.path()}};
}

}  // namespace bitsmith
