#include "calibrate/calibrate.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/system.h"
#include "base/units.h"
#include "calibrate/budget.h"
#include "calibrate/checkpoint.h"

namespace bitsmith {

namespace {

ExpertCoverage coverage_of(int layer, std::vector<int64_t> tokens, int64_t inputs) {
  std::ranges::sort(tokens);
  const auto below = [&](int64_t count) {
    return static_cast<int>(std::ranges::lower_bound(tokens, count) - tokens.begin());
  };
  return {layer, below(1), below(inputs / 4) - below(1), tokens.front(), tokens[tokens.size() / 2]};
}

void note_thin_statistics(const CalibrationReport& report, const ModelConfig& config) {
  int64_t unreached = 0, rare = 0;
  for (const ExpertCoverage& layer : report.coverage) {
    unreached += layer.unreached;
    rare += layer.rare;
    if (layer.unreached + layer.rare == 0) continue;
    note("Layer {}: of {} experts, {} were never reached and {} rarely", layer.layer, config.experts, layer.unreached,
         layer.rare);
  }
  if (unreached + rare > 0) {
    warn("{} experts saw no calibration token and {} saw under {}; more tokens, or more varied text, would help them",
         format_count(unreached), format_count(rare), config.hidden / 4);
  }
  if (report.fallbacks > 0) {
    note("{} matrices had no usable statistics and got the uncalibrated search", format_count(report.fallbacks));
  }
}

class CalibrationRun {
 public:
  CalibrationRun(const ModelFiles& source, std::span<const Sequence> text, const CalibrationSettings& settings,
                 CalibrationSink& sink, Backend& backend)
      : source_(source),
        text_(text),
        settings_(settings),
        sink_(sink),
        backend_(backend),
        outer_(source, kOutsideLayers),
        report_{token_count(text), std::ssize(text), text_fingerprint(text), {}, 0},
        budget_(budget_calibration(source, settings, report_.tokens, backend.pool().size())) {}

  CalibrationReport run() {
    note_estimate();
    const int layers = source_.config().layer_count();
    const std::span<const Sequence> teacher_text =
        first_tokens(text_, teacher_tokens(source_.config(), report_.tokens));
    Streams streams{{backend_, outer_, teacher_text, budget_.teacher}, {backend_, outer_, text_, budget_.student}};
    const Checkpoint checkpoint(settings_.work_folder);
    const int finished = checkpoint.restore(streams, report_);
    if (finished > 0) note("Resuming after layer {} of {}", finished, layers);
    if (finished == 0) write_embedding(streams);
    outer_.release();
    {
      Progress progress("Calibrating", layers + 1, finished);
      for (int layer = finished; layer < layers; ++layer) {
        write(layer, calibrate_layer(Weights(source_, layer), layer_settings(layer), streams, backend_));
        sink_.commit();
        checkpoint.save(layer + 1, streams, report_);
        return_freed_memory();
        progress.advance();
      }
      write(kOutsideLayers, calibrate_head(outer_, layer_settings(kOutsideLayers), streams, backend_));
      sink_.commit();
      progress.advance();
    }
    note_thin_statistics(report_, source_.config());
    return report_;
  }

 private:
  void note_estimate() const {
    const CalibrationEstimate& estimate = budget_.estimate;
    note("Calibrating on {} tokens, with {} of memory and {} of disk for work files", format_count(report_.tokens),
         format_size(estimate.memory_bytes), format_size(estimate.disk_bytes));
  }

  LayerSettings layer_settings(int layer) const {
    LayerSettings settings{.dtype = settings_.dtype, .experts_in_parallel = budget_.experts_in_parallel};
    settings.targets.resize(source_.config().layer(layer).tensors.size());
    for (const TensorInfo& tensor : source_.tensors()) {
      if (tensor.layer == layer) settings.targets[tensor.slot] = settings_.target_of(tensor);
    }
    return settings;
  }

  // A tied embedding is fitted as the head, after every layer, so then the student starts from the source's.
  void write_embedding(Streams& streams) {
    const TensorInfo& embedding = source_.tensors().front();
    if (!written_first(embedding)) return;
    const Quantized quantized = quantize_embedding(outer_, settings_.target_of(embedding), settings_.dtype, backend_);
    sink_.write_quantized(embedding, {&quantized, 1});
    Weights student = outer_;
    student.replace(kEmbeddingSlot, {quantized.matrix.view()});
    streams.student = LayerSweep(backend_, student, text_, budget_.student);
  }

  bool written_first(const TensorInfo& tensor) const {
    return tensor.layer == kOutsideLayers && tensor.slot == kEmbeddingSlot && !source_.config().tied_embeddings &&
           settings_.target_of(tensor).spec;
  }

  void write(int layer, const LayerResult& result) {
    for (const TensorInfo& tensor : source_.tensors()) {
      if (tensor.layer != layer || written_first(tensor)) continue;
      const std::vector<Quantized>& fitted = result.tensors[tensor.slot];
      if (!std::ranges::all_of(fitted, &ErrorSums::finite, &Quantized::sums)) {
        fail(ErrorKind::kInput, "{}: {} holds NaN, infinity or values too large for {}; check the source",
             source_.folder().string(), tensor.name, dtype_name(settings_.dtype));
      }
      if (!fitted.empty()) {
        sink_.write_quantized(tensor, fitted);
      } else {
        sink_.write_unchanged(tensor);
      }
    }
    report_.fallbacks += result.fallbacks;
    if (!result.expert_tokens.empty()) {
      report_.coverage.push_back(coverage_of(layer, result.expert_tokens, source_.config().hidden));
    }
  }

  const ModelFiles& source_;
  std::span<const Sequence> text_;
  const CalibrationSettings& settings_;
  CalibrationSink& sink_;
  Backend& backend_;
  Weights outer_;
  CalibrationReport report_;
  CalibrationBudget budget_;
};

}  // namespace

CalibrationReport calibrate(const ModelFiles& source, std::span<const Sequence> text,
                            const CalibrationSettings& settings, CalibrationSink& sink, Backend& backend) {
  BITSMITH_CHECK(token_count(text) > 0);
  if (!settings.work_folder.empty()) fs::create_directories(settings.work_folder);
  return CalibrationRun(source, text, settings, sink, backend).run();
}

}  // namespace bitsmith
