#include "workflow/quantize_job.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "base/version.h"
#include "checkpoint/dequantize.h"
#include "checkpoint/output_config.h"
#include "checkpoint/output_folder.h"
#include "checkpoint/side_files.h"
#include "checkpoint/stream.h"
#include "checkpoint/vision.h"
#include "format/shard_set.h"
#include "hub/hub.h"
#include "model/memory_model.h"
#include "plan/plan_report.h"
#include "report/folder_check.h"
#include "report/model_card.h"
#include "store/paths.h"
#include "store/result_cache.h"
#include "workflow/calibrated_build.h"
#include "workflow/provenance.h"
#include "workflow/quantize_settings.h"

namespace bitsmith {

namespace {

constexpr int kProvenanceVersion = 1;

// A stray layer or bias would mean that the config describes another model than the weights.
void warn_of_dropped_tensors(const ModelFiles& source) {
  for (const Shard& shard : source.shards().shards()) {
    for (const StoredTensor& tensor : shard.tensors) {
      const std::string& name = tensor.name;
      if (source.uses(name) || source.expects(name)) continue;
      warn("{} is no part of the model that config.json describes; it and any like it are left out", name);
      return;
    }
  }
}

Inputs quantize_inputs(const QuantizeJob& job) {
  Inputs inputs;
  inputs.add_model(job.source).add_files(job.calibration).add_file(job.recipe.value_or(""));
  return inputs;
}

FileSet output_names(const QuantizeJob& job, const fs::path& source) {
  FileSet names = names_made_from(source, job.keep_vision);
  names.insert({kCardName, std::string(kProvenanceName)});
  return names;
}

QuantizeSettings for_vision_loaders(QuantizeSettings settings, const QuantizeJob& job, const ModelConfig& config) {
  if (!job.keep_vision || !config.vision || !config.vision->needs_plain_embedding) return settings;
  const Rule plain{std::string(class_name(TensorClass::kEmbeddings)), kUnquantizedBits};
  settings.recipe.rules.push_back(plain);
  if (settings.plan) settings.plan->overrides.push_back(plain);
  return settings;
}

// One job on one opened source.
class QuantizeRun {
 public:
  QuantizeRun(const QuantizeJob& job, const QuantizeSettings& settings, const ModelFiles& source, Backend& backend)
      : job_(job),
        settings_(for_vision_loaders(settings, job, source.config())),
        source_(source),
        backend_(backend),
        blueprint_(make_blueprint(settings_.recipe, source, settings.type)) {
    if (source.is_affine() && job.bits != kUnquantizedBits) {
      fail(ErrorKind::kInput, "{} is quantized already; start from the model's BF16, F16, F32 or FP8 source",
           job.source);
    }
    if (job.keep_vision) add_vision_tower(source, blueprint_.type, tower_);
    if (!settings_.plan) return;
    settings_.plan->target.other_bytes = tower_.bytes;
    settings_.plan->target.other_parameters = tower_.parameters;
    settings_.plan->cache_folder = default_cache_folder();
    budget_ = check_plan(source, *settings_.plan);
  }

  void check_memory() const { estimate_needs(); }

  Report dry_run(int64_t download_bytes) const {
    warn_of_dropped_tensors(source_);
    warn_of_loaders();
    for (const std::string& line : blueprint_.fallbacks) warn("{}", line);
    Report report = make_report(nullptr);
    report.needs = estimate_needs();
    report.needs->download_bytes = download_bytes;
    if (settings_.plan) {
      report.notes.push_back(fmt::format(
          "the table is of mixed-4bit; the real run measures, then chooses bits that fit {}", format_size(budget_)));
    }
    return report;
  }

  Report run(OutputFolder& folder) {
    warn_of_dropped_tensors(source_);
    warn_of_loaders();
    folder.check_names(output_names(job_, source_.folder()));
    folder.require_space(estimate_needs().disk_bytes);
    const bool calibrates = blueprint_.uses(Method::kCalibrated);
    if (calibrates) text_ = load_text();
    if (settings_.plan) choose_bits();
    for (const std::string& line : blueprint_.fallbacks) warn("{}", line);
    folder.inputs().check_unchanged();
    ModelWriter writer(source_, blueprint_, folder, {job_.keep_vision, fingerprint_});
    Report report;
    try {
      std::vector<int64_t> unreached;
      if (calibrates) unreached = calibrate_into(writer);
      if (!calibrates && !writer.is_finished()) write_all_tensors(writer, backend_);
      report = make_report(&writer);
      report.unreached_experts = unreached;
      if (!writer.is_finished()) finish(writer, report);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kInput) folder.discard();
      throw;
    }
    check_folder(ModelFiles(folder.path()), report);
    return report;
  }

 private:
  Report make_report(const ModelWriter* writer) const {
    Report report = report_blueprint(blueprint_, writer);
    if (job_.keep_vision) add_vision_tower(source_, blueprint_.type, report);
    return report;
  }

  // It is an error if --max-memory is too little.
  Needs estimate_needs() const {
    const int threads = backend_.pool().size();
    const bool calibrates = blueprint_.uses(Method::kCalibrated);
    Needs needs{.disk_bytes = settings_.plan ? budget_ : blueprint_.bytes() + tower_.bytes};
    const auto reading = [&] { return calibrates ? estimate_text_memory(source_, settings_.calibration) : 0; };
    const auto planning = [&] { return settings_.plan ? estimate_plan_memory(source_, *settings_.plan, threads) : 0; };
    const auto calibrating = [&] {
      const CalibrationEstimate estimate = calibrates ? estimate_widest_calibration() : CalibrationEstimate();
      needs.disk_bytes += estimate.disk_bytes;
      return estimate.memory_bytes;
    };
    const auto writing = [&] {
      const int64_t bytes = estimate_stream_memory(source_, threads);
      require_memory(bytes, job_.max_memory.value_or(0), "quantizing", threads > 1 ? "use fewer --threads" : "");
      return bytes;
    };
    needs.memory_bytes = peak_of_phases({reading, planning, calibrating, writing});
    return needs;
  }

  // A plan's bits are not known yet, and it may give one layer the most of them.
  CalibrationEstimate estimate_widest_calibration() const {
    const Blueprint widest = settings_.plan ? widest_blueprint(source_, *settings_.plan) : blueprint_;
    const int64_t tokens = job_.calibration_tokens.value_or(default_calibration_tokens(source_.config()));
    return estimate_calibration(source_, calibration_settings(widest, job_.max_memory.value_or(0)), tokens,
                                backend_.pool().size());
  }

  // Before the work, since a build that stock loaders run differently may not be worth making.
  void warn_of_loaders() const {
    const LoaderFindings findings =
        check_config_for_mlx(mlx_config(source_.config_json(), blueprint_, {}, job_.keep_vision));
    for (const std::string& problem : findings.problems) warn("{}", problem);
    for (const std::string& line : findings.notes) warn("{}", line);
  }

  std::vector<Sequence> load_text() {
    std::vector<Sequence> text = calibration_text(source_, settings_.calibration, backend_, default_cache_folder());
    fingerprint_ = text_fingerprint(text);
    return text;
  }

  void choose_bits() {
    const Plan plan = make_plan(source_, *settings_.plan, backend_, text_);
    settings_.recipe = plan.recipe;
    blueprint_ = make_blueprint(plan.recipe, source_, settings_.type);
    details_["plan"] = plan_summary_json(plan);
  }

  // Returns the number of experts that no token reached, by layer.
  std::vector<int64_t> calibrate_into(ModelWriter& writer) {
    const fs::path done = writer.scratch_folder() / "calibrated.json";
    if (!fs::exists(done)) {
      write_json(done, to_json(write_calibrated(writer, text_, job_.max_memory.value_or(0), backend_)));
    }
    const Json& layers = (details_["calibration"] = read_json(done)).at("experts");
    std::vector<int64_t> unreached(layers.empty() ? 0 : source_.config().layer_count());
    for (const Json& layer : layers) unreached.at(layer.at("layer").get<size_t>()) = layer.at("unreached");
    return unreached;
  }

  std::optional<HubSnapshot> hub_origin() const {
    if (source_.folder() == job_.source) return hub_snapshot(source_.folder());
    return HubSnapshot{job_.source, source_.folder().filename().string()};
  }

  void finish(ModelWriter& writer, const Report& report) const {
    // The files may be published, so a folder goes by its own name, without the path to it.
    const std::optional<HubSnapshot> hub = hub_origin();
    const std::string name = hub ? hub->name : resolve_path(source_.folder()).filename().string();
    QuantizeJob repeated = job_;
    if (hub && hub->name != job_.source) repeated.revision = hub->commit;
    const std::vector<std::string> command = quantize_command(repeated, name);
    Json figures = report_json(report), provenance;
    for (const char* checked_later : {"problems", "notes"}) figures.erase(checked_later);
    provenance["version"] = kProvenanceVersion;
    provenance["bitsmith"] = version();
    provenance["source"] = name;
    if (hub) provenance["source_revision"] = hub->commit;
    provenance["command"] = command;
    provenance["recipe"] = recipe_json(settings_.recipe);
    if (!job_.calibration.empty()) provenance[kCalibrationFilesKey] = calibration_files_json(job_.calibration);
    provenance.update(details_);
    provenance["report"] = figures;
    writer.finish(provenance, render_model_card({name, hub.has_value(), source_.folder(), command, figures}));
  }

  const QuantizeJob& job_;
  QuantizeSettings settings_;
  const ModelFiles& source_;
  Backend& backend_;
  Blueprint blueprint_;
  Report tower_;
  int64_t budget_ = 0;
  std::vector<Sequence> text_;
  std::string fingerprint_;
  Json details_ = Json::object();
};

Report write_model(const QuantizeJob& job, std::string_view advice_if_not_empty, Backend& backend) {
  const QuantizeSettings settings(job);
  OutputFolder output(job.output, quantize_inputs(job), job.overwrite, advice_if_not_empty);
  if (job.max_memory) {
    const ModelHeaders before_the_download(job.source, {job.revision});
    if (before_the_download.download_bytes() > 0) {
      QuantizeRun(job, settings, ModelFiles(before_the_download.folder()), backend).check_memory();
    }
  }
  const fs::path folder = resolve_model(job.source, {job.revision});
  if (folder != job.source) output.inputs().add_model(folder);
  try {
    const ModelFiles source(folder);
    return QuantizeRun(job, settings, source, backend).run(output);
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
  const ModelHeaders headers(job.source, {job.revision});
  if (!job.output.empty()) check_output_names(job.output, inputs, output_names(job, headers.folder()));
  const ModelFiles source(headers.folder());
  return QuantizeRun(job, settings, source, backend).dry_run(headers.download_bytes());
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
