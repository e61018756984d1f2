#include "calibrate/calibrate.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/system.h"
#include "base/units.h"
#include "calibrate/budget.h"
#include "store/saved_rows.h"

namespace bitsmith {

void to_json(Json& json, const ExpertCoverage& coverage) {
  json = {{"layer", coverage.layer},
          {"unreached", coverage.unreached},
          {"rare", coverage.rare},
          {"fewest_tokens", coverage.fewest_tokens},
          {"median_tokens", coverage.median_tokens}};
}

void from_json(const Json& json, ExpertCoverage& coverage) {
  coverage = {json["layer"], json["unreached"], json["rare"], json["fewest_tokens"], json["median_tokens"]};
}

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
        budget_(budget_calibration(source, settings, report_.tokens, backend.pool().size())),
        streams_{
            {backend, outer_, first_tokens(text, teacher_tokens(source.config(), report_.tokens)), budget_.teacher},
            {backend, outer_, text, budget_.student}} {
    if (const Json state = settings.saved.load(); state.is_null()) {
      write_embedding(streams_);
    } else {
      load_layer(settings.saved, state, stores());
      finished_ = state["layers"];
      report_.fallbacks = state["uncalibrated_matrices"];
      report_.coverage = state["experts"];
      note("Resuming after layer {} of {}", finished_, source.config().layer_count());
    }
    outer_.release();
    streams_.student.share_scratch_with(streams_.teacher);
  }

  int finished_layers() const { return finished_; }
  LayerJob next_layer() { return {layer_settings(finished_), streams_}; }

  void finish_layer(const LayerResult& result) {
    write(finished_, result);
    sink_.commit();
    ++finished_;
    if (saver_.is_due()) saver_.save(finished_, to_json(report_), stores());
  }

  CalibrationReport finish() {
    const Weights first_layer(source_, 0);
    write(kOutsideLayers, calibrate_head(outer_, layer_settings(kOutsideLayers), streams_, backend_, &first_layer));
    sink_.commit();
    return report_;
  }

 private:
  std::array<RowStore*, 4> stores() {
    return {&streams_.teacher.hidden(), &streams_.teacher.carried(), &streams_.student.hidden(),
            &streams_.student.carried()};
  }

  LayerSettings layer_settings(int layer) const {
    LayerSettings settings{.dtype = settings_.dtype,
                           .experts_in_parallel = budget_.experts_in_parallel,
                           .kept_inputs = budget_.kept_inputs};
    settings.targets.resize(source_.config().layer(layer).tensors.size());
    for (const TensorInfo& tensor : source_.tensors()) {
      // A streamed table is quantized as it is written, and the student reads the source's.
      if (tensor.layer == layer && !tensor.streamed) settings.targets[tensor.slot] = settings_.target_of(tensor);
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
  Streams streams_;
  LayerSaver saver_{settings_.saved, "calibration", backend_.team()};
  int finished_ = 0;
};

void note_estimate(const ModelFiles& source, std::span<const CalibrationJob> jobs, int64_t tokens, int threads) {
  int64_t memory = 0, disk = 0;
  for (const CalibrationJob& job : jobs) {
    const CalibrationBudget budget = budget_calibration(source, job.settings, tokens, threads);
    memory += memory == 0 ? budget.footprint.memory : budget.further_memory;
    disk += budget.footprint.disk;
  }
  note("Calibrating on {} tokens, with {} of memory and {} of disk for work files", format_count(tokens),
       format_size(memory), format_size(disk));
}

// After a kill, some may be a layer ahead of the others.
void run_layer_of(std::deque<CalibrationRun>& runs, const Weights& layer, Backend& backend) {
  std::vector<CalibrationRun*> due;
  std::vector<LayerJob> jobs;
  for (CalibrationRun& run : runs) {
    if (run.finished_layers() == layer.layer().index) jobs.push_back(due.emplace_back(&run)->next_layer());
  }
  const std::vector<LayerResult> results = calibrate_layer(layer, jobs, backend);
  for (size_t i = 0; i < due.size(); ++i) due[i]->finish_layer(results[i]);
}

}  // namespace

std::vector<CalibrationReport> calibrate(const ModelFiles& source, std::span<const Sequence> text,
                                         std::span<const CalibrationJob> jobs, Backend& backend) {
  BITSMITH_CHECK(token_count(text) > 0 && !jobs.empty());
  note_estimate(source, jobs, token_count(text), backend.pool().size());
  const int layers = source.config().layer_count();
  int finished = layers;
  std::deque<CalibrationRun> runs;
  for (const CalibrationJob& job : jobs) {
    finished = std::min(finished, runs.emplace_back(source, text, job.settings, job.sink, backend).finished_layers());
  }
  std::vector<CalibrationReport> reports;
  {
    Progress progress("Calibrating", layers + 1, finished);
    for (int layer = finished; layer < layers; ++layer) {
      run_layer_of(runs, Weights(source, layer), backend);
      return_freed_memory();
      progress.advance();
    }
    for (CalibrationRun& run : runs) reports.push_back(run.finish());
    progress.advance();
  }
  for (const CalibrationReport& report : reports) note_thin_statistics(report, source.config());
  return reports;
}

Json to_json(const CalibrationReport& report) {
  return {{"tokens", report.tokens},
          {"sequences", report.sequences},
          {"text_sha256", report.text_sha256},
          {"uncalibrated_matrices", report.fallbacks},
          {"experts", report.coverage}};
}

}  // namespace bitsmith
