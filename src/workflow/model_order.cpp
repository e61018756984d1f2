#include "workflow/model_order.h"

#include <nlohmann/json.hpp>

#include "base/code_hash.h"
#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "checkpoint/output_config.h"
#include "checkpoint/side_files.h"
#include "checkpoint/stream.h"
#include "format/shard_set.h"
#include "model/memory_model.h"
#include "report/folder_check.h"
#include "report/model_card.h"
#include "workflow/calibrated_build.h"

namespace bitsmith {

namespace {

Json calibrate_into(ModelWriter& writer, const ModelOrder& order, Backend& backend) {
  const fs::path done = writer.scratch_folder() / "calibrated.json";
  if (!fs::exists(done)) write_json(done, to_json(write_calibrated(writer, order.text, order.max_memory, backend)));
  return read_json(done);
}

std::vector<int64_t> unreached_by_layer(const Json& layers, const ModelConfig& config) {
  std::vector<int64_t> unreached(layers.empty() ? 0 : config.layer_count());
  for (const Json& layer : layers) unreached.at(layer.at("layer").get<size_t>()) = layer.at("unreached");
  return unreached;
}

// The weights, one chat of the length that the card names, and a step of its prompt.
Json running_memory_json(const ModelFiles& source, int64_t bytes) {
  constexpr int64_t kContext = 4096, kPromptRows = 2048;
  const MemoryModel model(source);
  return {{"context", kContext}, {"bytes", bytes + model.state(kContext) + model.scratch(kPromptRows, 0)}};
}

Report saved_report(const ModelFiles& source, const ModelOrder& order, const fs::path& folder) {
  const Json saved = read_json(folder / kProvenanceName).at("report");
  Report report = report_blueprint(order.blueprint);
  if (order.keep_vision) add_vision_tower(source, order.blueprint.type, report);
  for (ClassReport& entry : report.classes) {
    const Json& figures = saved.at("classes").at(std::string(class_name(entry.tensor_class)));
    entry.relative_rms = figures.value("relative_rms", 0.0);
  }
  report.unreached_experts = saved.value("unreached_experts", std::vector<int64_t>());
  check_folder(ModelFiles(folder), report);
  return report;
}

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

}  // namespace

Report write_ordered_model(const ModelFiles& source, const ModelOrder& order, OutputFolder& folder, Backend& backend) {
  const Blueprint& blueprint = order.blueprint;
  const bool calibrates = blueprint.uses(Method::kCalibrated);
  for (const std::string& line : blueprint.fallbacks) warn("{}", line);
  folder.inputs().check_unchanged();
  ModelWriter writer(source, blueprint, folder, {order.keep_vision, calibrates ? text_fingerprint(order.text) : ""});
  Report report;
  try {
    Json provenance = order.record;
    provenance["recipe"] = recipe_json(order.recipe);
    if (calibrates) provenance["calibration"] = calibrate_into(writer, order, backend);
    if (!calibrates && !writer.is_finished()) write_all_tensors(writer, backend);
    report = report_blueprint(blueprint, &writer);
    if (order.keep_vision) add_vision_tower(source, blueprint.type, report);
    if (calibrates)
      report.unreached_experts = unreached_by_layer(provenance["calibration"].at("experts"), source.config());
    provenance["running_memory"] = running_memory_json(source, report.bytes);
    provenance["report"] = report_json(report);
    for (const char* checked_later : {"problems", "notes"}) provenance["report"].erase(checked_later);
    if (!writer.is_finished()) writer.finish(provenance, render_model_card(provenance, source.folder()));
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInput) folder.discard();
    throw;
  }
  check_folder(ModelFiles(folder.path()), report);
  return report;
}

Report write_staged_model(const ModelFiles& source, const ModelOrder& order, Staging& staging, Backend& backend) {
  const Json key = {
      code_hash(),       model_identity(source.folder()), recipe_json(order.recipe), dtype_name(order.blueprint.type),
      order.keep_vision, text_fingerprint(order.text)};
  staging.keep();
  if (staging.has_model(Sha256().add(dump_json(key)).finish())) {
    note("resuming with the finished weights in {}", staging.model().string());
    return saved_report(source, order, staging.model());
  }
  try {
    OutputFolder folder(staging.model(), Inputs().add_model(source.folder()), true);
    return write_ordered_model(source, order, folder, backend);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInput) staging.output().discard();
    throw;
  }
}

FileSet ordered_model_names(const fs::path& source, bool keep_vision) {
  FileSet names = names_made_from(source, keep_vision);
  names.insert({kCardName, std::string(kProvenanceName)});
  return names;
}

void warn_before_writing(const ModelFiles& source, const Blueprint& blueprint, bool keep_vision) {
  warn_of_dropped_tensors(source);
  const LoaderFindings findings = check_config_for_mlx(mlx_config(source.config_json(), blueprint, {}, keep_vision));
  for (const std::string& problem : findings.problems) warn("{}", problem);
  for (const std::string& line : findings.notes) warn("{}", line);
}

}  // namespace bitsmith
