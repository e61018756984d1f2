#include "workflow/quantize_job.h"

#include <nlohmann/json.hpp>

#include "base/code_hash.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/units.h"
#include "checkpoint/dequantize.h"
#include "checkpoint/mtp_folder.h"
#include "model/memory_model.h"
#include "plan/plan_report.h"
#include "plan/saved_sensitivity.h"
#include "store/result_cache.h"
#include "workflow/advance_notes.h"
#include "workflow/model_order.h"
#include "workflow/phase_costs.h"
#include "workflow/provenance.h"
#include "workflow/quantize_settings.h"

namespace bitsmith {

namespace {

// One job on one opened source.
class QuantizeRun {
 public:
  QuantizeRun(const QuantizeJob& job, QuantizeSettings settings, const Source& source, Backend& backend)
      : job_(job),
        settings_(std::move(settings)),
        source_(source),
        backend_(backend),
        budget_(settings_.fit_to(files(), job)),
        blueprint_(make_blueprint(settings_.recipe, files(), settings_.type)) {}

  // It is an error if --max-memory is too little.
  Needs estimate_needs() const {
    PhaseCosts costs(source_, job_.max_memory.value_or(0), backend_);
    const bool calibrates = blueprint_.uses(Method::kCalibrated);
    const std::optional<PlanSettings>& plan = settings_.plan;
    const CalibrationRequest text = plan ? plan_text_request(*plan) : settings_.calibration;
    const int64_t tokens = text.tokens > 0 ? text.tokens : default_calibration_tokens(files().config());
    const auto fetching = [&] { return costs.start(); };
    const auto drafting = [&] { return job_.keep_mtp ? costs.add_mtp_heads(blueprint_.type, 1) : 0; };
    const auto reading = [&] {
      if (!calibrates && !plan) return int64_t{0};
      const PhaseCost phase = costs.getting_text(text);
      return costs.add(phase, phase.disk_bytes);
    };
    const auto planning = [&] { return plan ? costs.add(costs.measuring(*plan), costs.folder_bytes(0)) : 0; };
    const auto writing = [&] {
      // A plan's bits are not known yet, and it may give one layer the most of them.
      PhaseCost phase = calibrates ? costs.calibrating(plan ? widest_blueprint(files(), *plan) : blueprint_, tokens)
                                   : costs.quantizing(blueprint_);
      phase.disk_bytes += costs.folder_bytes(budget_);
      costs.add_peak_search(blueprint_.type, phase);
      return costs.add(phase);
    };
    peak_of_phases({fetching, drafting, reading, planning, writing});
    return costs.needs();
  }

  Report dry_run() const {
    for (const std::string& line : blueprint_.fallbacks) warn("{}", line);
    Report report = report_blueprint(blueprint_);
    if (job_.keep_vision) add_vision_tower(files(), blueprint_.type, report);
    report.needs = estimate_needs();
    report.notes = parts_left_out(files(), job_.keep_vision, job_.keep_mtp);
    warn_before_writing(source_, blueprint_, job_.keep_vision);
    warn_if_machine_is_too_small(*report.needs, job_.output);
    if (!settings_.plan) return report;
    report.notes.push_back(fmt::format(
        "the table is of mixed-4bit; the real run measures, then chooses bits that fit {}", format_size(budget_)));
    if (!blueprint_.uses(Method::kCalibrated)) {
      report.notes.emplace_back("this does not calibrate; 'bitsmith build' makes a closer model of the same size");
    }
    return report;
  }

  // What can be refused, and the cost, before anything is downloaded.
  void check(const OutputFolder& folder) const {
    folder.check_names(ordered_model_names(files().folder(), job_.keep_vision));
    const Needs needs = estimate_needs();
    folder.require_space(disk_needed_at(needs, folder.path()));
    print_notes(parts_left_out(files(), job_.keep_vision, job_.keep_mtp));
    warn_before_writing(source_, blueprint_, job_.keep_vision);
    note_needs_if_long(needs);
  }

  Report run(std::optional<MtpFolder>& head, FunctionRef<Report(const ModelOrder&)> write) {
    settings_.settle_type(files(), backend_);
    blueprint_ = make_blueprint(settings_.recipe, files(), settings_.type);
    if (!settings_.plan) warn_of_lost_grid(files(), blueprint_, backend_);
    if (head) head->write(files(), blueprint_.type, backend_);
    Json record = provenance_record(job_, source_, quantize_command(job_, source_));
    std::vector<Sequence> text;
    if (blueprint_.uses(Method::kCalibrated)) {
      text = calibration_text(files(), settings_.calibration, backend_, default_cache_folder());
    }
    if (settings_.plan) {
      settings_.plan->cache_folder = default_cache_folder();
      const Plan plan = make_plan(files(), *settings_.plan, backend_, text);
      settings_.recipe = plan.recipe;
      blueprint_ = make_blueprint(plan.recipe, files(), settings_.type);
      record["plan"] = plan_summary_json(plan);
    }
    return write({settings_.recipe, blueprint_, job_.keep_vision, text, job_.max_memory.value_or(0), record});
  }

 private:
  const ModelFiles& files() const { return source_.files(); }

  const QuantizeJob& job_;
  QuantizeSettings settings_;
  const Source& source_;
  Backend& backend_;
  int64_t budget_;
  Blueprint blueprint_;
};

// The merged tensors have to outlast the model's own work folder, so the model is staged.
Report write_merged(const QuantizeJob& job, const QuantizeSettings& settings, Source& source, Staging& staging,
                    std::optional<MtpFolder>& head, Backend& backend) {
  const Json key = {code_hash(), source.identity(), quantize_command(job, source), recipe_json(settings.recipe),
                    text_files_json(job.calibration, job.calibration)};
  staging.start(Sha256().add(dump_json(key)).finish());
  source.merge(staging.folder() / "merged", backend);
  Report report = QuantizeRun(job, settings, source, backend).run(head, [&](const ModelOrder& order) {
    return write_staged_model(source.files(), order, staging, backend);
  });
  staging.deliver();
  return report;
}

Report write_model(const QuantizeJob& job, std::string_view advice_if_not_empty, Backend& backend) {
  const QuantizeSettings settings(job);
  Staging staging(job.output, quantize_inputs(job), job.overwrite, advice_if_not_empty);
  OutputFolder& output = staging.output();
  std::optional<MtpFolder> head;
  if (job.keep_mtp) head.emplace(job.output, quantize_inputs(job), job.overwrite);
  try {
    Source source(job.source, job.revision, job.adapter);
    QuantizeRun(job, settings, source, backend).check(output);
    source.download(output.inputs());

    const auto write = [&](const ModelOrder& order) {
      return write_ordered_model(source.files(), order, output, backend);
    };
    Report report = job.adapter ? write_merged(job, settings, source, staging, head, backend)
                                : QuantizeRun(job, settings, source, backend).run(head, write);
    if (head) head->deliver();
    return report;
  } catch (const Error&) {
    // A source that changed is the likely cause of whatever else went wrong.
    output.inputs().check_unchanged();
    throw;
  }
}

}  // namespace

Report run_quantize(const QuantizeJob& job, Backend& backend) {
  if (!job.dry_run) return write_model(job, kOverwriteAdvice, backend);
  const QuantizeSettings settings(job);
  const Inputs inputs = quantize_inputs(job);
  if (!job.output.empty()) check_output(job.output, inputs, job.overwrite);
  if (!job.output.empty() && job.keep_mtp) MtpFolder::check(job.output, inputs, job.overwrite);
  const Source source(job.source, job.revision, job.adapter);
  if (!job.output.empty()) {
    check_output_names(job.output, inputs, ordered_model_names(source.files().folder(), job.keep_vision));
  }
  return QuantizeRun(job, settings, source, backend).dry_run();
}

Report run_convert(const ConvertJob& job, Backend& backend) {
  if (job.quantize && job.dequantize) fail(ErrorKind::kUsage, "-q and -d are opposites; give one of them");
  QuantizeJob quantize{.source = job.source, .revision = job.revision, .output = job.output, .dtype = job.dtype};
  quantize.bits = job.quantize ? job.bits.value_or(4) : kUnquantizedBits;
  if (job.quantize) {
    quantize.group_size = job.group_size.value_or(64);
    quantize.method = job.method;
    quantize.protect_as_mlx_lm = true;
  } else if (job.bits || job.group_size || job.method) {
    warn("without -q nothing is quantized");
  }
  return write_model(quantize, "remove it, or choose another --mlx-path", backend);
}

Report run_report(const std::string& model, const std::string& source, Backend& backend) {
  const ModelFiles files(resolve_model(model));
  if (source.empty()) return report_model(files, nullptr, backend);
  const ModelFiles original(resolve_model(source));
  return report_model(files, &original, backend);
}

void run_dequantize(const std::string& model, const std::string& output, bool overwrite, Backend& backend) {
  // Before any download. A folder's own checks follow at once, and also tidy up after a killed run.
  if (!fs::is_directory(model)) check_output(output, {}, overwrite);
  dequantize_model(ModelFiles(resolve_model(model)), output, overwrite, backend);
}

}  // namespace bitsmith
