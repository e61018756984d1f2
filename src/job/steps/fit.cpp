#include <fmt/ranges.h>

#include <cmath>

#include "base/log.h"
#include "base/sha256.h"
#include "base/units.h"
#include "calibrate/budget.h"
#include "checkpoint/model_writer.h"
#include "checkpoint/stream.h"
#include "corpus/calibration_text.h"
#include "job/agreement.h"
#include "job/steps/steps.h"
#include "report/folder_check.h"

namespace bitsmith {

namespace {

// Joins calibration, which knows no model files, to the writer.
class WriterSink : public CalibrationSink {
 public:
  WriterSink(ModelWriter& writer, Backend& backend) : writer_(writer), backend_(backend) {}

  void write_quantized(const TensorInfo& tensor, std::span<const Quantized> matrices) override {
    backend_.pool().parallel_for(std::ssize(matrices),
                                 [&](int64_t expert, int) { writer_.write(tensor, expert, 0, matrices[expert]); });
  }

  void write_unchanged(const TensorInfo& tensor) override {
    write_tensor(writer_.blueprint().choice(tensor), writer_, backend_);
  }

  void commit() override { writer_.commit(); }

 private:
  ModelWriter& writer_;
  Backend& backend_;
};

// The blueprint must outlive the result.
CalibrationSettings calibration_settings(const Job& job, const Blueprint& blueprint, StepFolder saved = StepFolder()) {
  const auto target_of = [&blueprint](const TensorInfo& tensor) {
    const TensorChoice& choice = blueprint.choice(tensor);
    return TensorTarget{choice.spec, choice.method};
  };
  return {target_of, blueprint.type, job.bulk_memory_limit, std::move(saved)};
}

std::string fingerprint_of(const Blueprint& blueprint) {
  Sha256 hash;
  for (const TensorChoice& choice : blueprint.tensors) {
    const AffineSpec spec = choice.spec.value_or(AffineSpec{0, 0});
    hash.add(fmt::format("{} {} {} {} {}\n", spec.bits, spec.group, choice.copies(), method_name(choice.method),
                         dtype_name(choice.type)));
  }
  return hash.finish();
}

// Those that an earlier run did not finish go through the layers together.
void calibrate_outputs(Job& job, std::span<Output> outputs, std::deque<ModelWriter>& writers) {
  std::deque<WriterSink> sinks;
  std::vector<CalibrationJob> jobs;
  std::vector<ModelWriter*> unfinished;
  std::vector<StepFolder> scratch;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const StepFolder& rows = scratch.emplace_back(job.shared_step("scratch", outputs[i].identity));
    if (!writers[i].resumed()) rows.clear();
    if (!writers[i].notes().is_null()) continue;
    jobs.push_back(
        {calibration_settings(job, outputs[i].blueprint, rows), sinks.emplace_back(writers[i], job.backend)});
    unfinished.push_back(&writers[i]);
  }
  const auto reports =
      jobs.empty() ? std::vector<CalibrationReport>() : calibrate(job.files(), job.text, jobs, job.backend);
  for (size_t i = 0; i < reports.size(); ++i) {
    unfinished[i]->notes() = to_json(reports[i]);
    unfinished[i]->commit();
  }
  for (const StepFolder& rows : scratch) rows.remove();
}

void write_weights(Job& job, std::span<Output> outputs) {
  const bool keep_vision(job.options.keep_vision);
  std::deque<ModelWriter> writers;
  for (Output& output : outputs) {
    for (const std::string& line : output.blueprint.fallbacks) warn("{}", line);
    const std::string choices = fingerprint_of(output.blueprint);
    if (job.calibrates) agree_on(job.team(), "recipe", choices);
    output.identity = Sha256()
                          .add(dump_json(job.key(changes::kWeights, job.calibrates ? text_fingerprint(job.text) : "")))
                          .add(choices)
                          .finish();
    output.weights =
        job.calibrates ? job.shared_step("weights", output.identity) : job.work->step("weights", output.identity);
    writers.emplace_back(job.files(), output.blueprint, output.weights, keep_vision);
  }
  if (job.calibrates) calibrate_outputs(job, outputs, writers);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!job.calibrates) write_all_tensors(writers[i], job.backend);
    writers[i].finish();
    Report& report = outputs[i].report = report_blueprint(outputs[i].blueprint, &writers[i]);
    if (keep_vision) add_vision_tower(job.files(), outputs[i].blueprint.type, report);
    outputs[i].calibration = writers[i].notes();
    for (const Json& layer : member_or_null(outputs[i].calibration, "experts")) {
      report.unreached_experts.resize(job.files().config().layer_count());
      report.unreached_experts.at(layer["layer"]) = layer["unreached"];
    }
    check_folder(ModelFiles(outputs[i].weights.path()), report);
  }
}

// Of one model, without the teacher's pass.
Work calibration_work(const Job& job, const Blueprint& blueprint) {
  // GPTQ's search for a weight, in plain searches, and a Hessian's estimate and factor, in multiply-adds for each
  // input³.
  constexpr double kCoupledSearchCost = 5.5, kFactorCost = 0.3;
  const ModelConfig& config = job.files().config();
  const double all = real(job.tokens), teacher = real(teacher_tokens(config, job.tokens));
  Work work;
  for (const TensorChoice& choice : blueprint.tensors) {
    const TensorInfo& tensor = choice.tensor;
    const double cols = real(tensor.cols), product = real(tensor.rows) * cols;
    // About two input projections share a Hessian.
    const double hessians = tensor.writes || tensor.layer == kOutsideLayers ? 1 : 0.5;
    const bool only_looked_up =
        tensor.streamed || (tensor.tensor_class == TensorClass::kEmbeddings && !config.tied_embeddings);
    // Fitting a matrix takes as long for one token as for many. One that no token reaches gets the plain search.
    const double fitted = !choice.spec || only_looked_up || tensor.uncalibrated ? 0 : share_reached(tensor, job.tokens);
    work += {.mixed = real(tensor.count) * fitted * hessians * kFactorCost * cols * cols * cols,
             .bytes = real(tensor.parameters()) * fitted * cols,
             .searched = choice.spec ? real(tensor.parameters()) * (1 + fitted * (kCoupledSearchCost - 1)) : 0};
    if (!tensor.is_matrix() || tensor.layer == kOutsideLayers || tensor.streamed) continue;
    const double hessian = fitted * hessians * cols * cols / 2;
    double passes = 0;
    if (tensor.count > 1) {
      // The student's pass, and that of the input projections for statistics.
      passes = real(tensor.active) * all * ((tensor.writes ? 1 : 2) * product + hessian);
    } else {
      // The student reuses what the input projections gave for statistics. Output drift takes two products and a solve.
      passes = all * product + teacher * (hessian + (tensor.writes ? 2 * product : 0));
      work.mixed += tensor.writes ? product * cols : 0;
    }
    work.bytes += passes / kProductEfficiency;
  }
  return work;
}

// As many sizes go together as fit in memory.
void add_calibration_phases(Job& job) {
  // A plan's bits are not known yet, and it may give one layer the most of them.
  const Blueprint widest = job.plans() ? widest_blueprint(job.files(), job.plan_settings(job.outputs.front()))
                                       : job.outputs.front().blueprint;
  const CalibrationBudget budget =
      budget_calibration(job.files(), calibration_settings(job, widest), job.tokens, job.threads());
  const int64_t stream_memory = estimate_stream_memory(job.files(), job.threads());
  const size_t at_once =
      1 + std::max<int64_t>(job.bulk_memory_limit - budget.footprint.memory, 0) / budget.further_memory;
  const ModelConfig& config = job.files().config();
  for (size_t first = 0; first < job.outputs.size(); first += at_once) {
    const auto outputs = std::span(job.outputs).subspan(first, std::min(at_once, job.outputs.size() - first));
    JobPhase phase{"calibrate", format_count(job.tokens) + " tokens"};
    // Up to about this many bits for each weight, the teacher runs in 8.
    constexpr double kCoarseBits = 5.1;
    const bool coarse = 8 * real(outputs.back().budget_bytes) < kCoarseBits * real(widest.parameters());
    (coarse ? phase.work.bytes : phase.work.mixed) =
        real(config.body_multiply_adds()) * real(teacher_tokens(config, job.tokens)) / kProductEfficiency;
    Words sizes;
    for (const Output& output : outputs) {
      phase.work += calibration_work(job, widest);
      phase.kept_disk += job.folder_bytes(output.budget_bytes);
      sizes.push_back(format_size(output.budget_bytes));
    }
    if (job.options.is(cmd::kBuild)) phase.detail = fmt::format("{} on {}", fmt::join(sizes, ", "), phase.detail);
    phase.footprint = {
        std::max(budget.footprint.least_memory, stream_memory),
        std::max(budget.footprint.memory + (std::ssize(outputs) - 1) * budget.further_memory, stream_memory),
        std::ssize(outputs) * budget.footprint.disk + phase.kept_disk};
    phase.activity = "calibrating";
    phase.bulk = true;
    if (!job.options.is(cmd::kBuild)) phase.way_out = "use --method search";
    phase.run = [&job, outputs] { write_weights(job, outputs); };
    job.phases.push_back(std::move(phase));
  }
}

}  // namespace

double share_reached(const TensorInfo& tensor, int64_t tokens) {
  return 1 - std::pow(1 - real(tensor.active) / real(tensor.count), tokens);
}

double parameter_count(const ModelFiles& model) {
  double count = 0;
  for (const TensorInfo& tensor : model.tensors()) count += tensor.streamed ? 0 : real(tensor.parameters());
  return count;
}

JobPhase quantizing_phase(const Job& job, const Blueprint& blueprint) {
  constexpr double kClipRoundings = 12;
  const int64_t memory = estimate_stream_memory(job.files(), job.threads());
  JobPhase phase{"quantize", "",           {.products = kStoreCost * real(blueprint.parameters())}, {memory, memory},
                 0,          "quantizing", job.threads() > 1 ? "use fewer --threads" : ""};
  for (const TensorChoice& choice : blueprint.tensors) {
    const double weights = choice.spec ? real(choice.tensor.parameters()) : 0;
    const bool rounds = choice.method == Method::kRtn || choice.method == Method::kClip;
    (rounds ? phase.work.rounded : phase.work.searched) +=
        weights * (choice.method == Method::kClip ? kClipRoundings : 1);
  }
  return phase;
}

void fit(Job& job) {
  if (job.calibrates) return add_calibration_phases(job);
  // Rounding alone is bound by the disk, which other ranks cannot help with.
  if (!job.team().leads()) return;
  JobPhase& phase = job.phases.emplace_back(quantizing_phase(job, job.outputs.front().blueprint));
  phase.footprint.disk = job.folder_bytes(job.outputs.front().budget_bytes);
  phase.run = [&job] { write_weights(job, job.outputs); };
}

}  // namespace bitsmith
