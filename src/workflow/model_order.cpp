#include "workflow/model_order.h"

#include <deque>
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
#include "workflow/advance_notes.h"
#include "workflow/calibrated_build.h"

namespace bitsmith {

namespace {

fs::path calibration_record(const ModelWriter& writer) { return writer.scratch_folder() / "calibrated.json"; }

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

struct Delivery {
  const ModelOrder& order;
  OutputFolder& folder;
};

Report finish_model(ModelWriter& writer, const ModelOrder& order, Backend& backend) {
  const ModelFiles& source = writer.source();
  const bool calibrates = order.blueprint.uses(Method::kCalibrated);
  Json provenance = order.record;
  provenance["recipe"] = recipe_json(order.recipe);
  if (calibrates) provenance["calibration"] = read_json(calibration_record(writer));
  if (!calibrates && !writer.is_finished()) write_all_tensors(writer, backend);
  Report report = report_blueprint(order.blueprint, &writer);
  if (order.keep_vision) add_vision_tower(source, order.blueprint.type, report);
  if (calibrates)
    report.unreached_experts = unreached_by_layer(provenance["calibration"].at("experts"), source.config());
  provenance["running_memory"] = running_memory_json(source, report.bytes);
  const LoaderFindings findings = findings_for_build(source, order.blueprint, order.keep_vision);
  for (const auto* lines : {&findings.problems, &findings.notes}) {
    for (const std::string& line : *lines) provenance["loaders"].push_back(line);
  }
  provenance["report"] = report_json(report);
  for (const char* checked_later : {"problems", "notes"}) provenance["report"].erase(checked_later);
  if (!writer.is_finished()) writer.finish(provenance, render_model_card(provenance, source.folder()));
  return report;
}

std::vector<Report> write_models(const ModelFiles& source, std::span<const Delivery> deliveries, Backend& backend) {
  std::deque<ModelWriter> writers;
  std::vector<ModelWriter*> uncalibrated;
  for (const auto& [order, folder] : deliveries) {
    const bool calibrates = order.blueprint.uses(Method::kCalibrated);
    for (const std::string& line : order.blueprint.fallbacks) warn("{}", line);
    folder.inputs().check_unchanged();
    ModelWriter& writer =
        writers.emplace_back(source, order.blueprint, folder,
                             WriterOptions{order.keep_vision, calibrates ? text_fingerprint(order.text) : ""});
    if (calibrates && !fs::exists(calibration_record(writer))) uncalibrated.push_back(&writer);
  }
  std::vector<Report> reports;
  try {
    if (!uncalibrated.empty()) {
      const ModelOrder& first = deliveries.front().order;
      const std::vector<CalibrationReport> done = write_calibrated(uncalibrated, first.text, first.max_memory, backend);
      for (size_t i = 0; i < done.size(); ++i) write_json(calibration_record(*uncalibrated[i]), to_json(done[i]));
    }
    for (size_t i = 0; i < writers.size(); ++i)
      reports.push_back(finish_model(writers[i], deliveries[i].order, backend));
  } catch (const Error& error) {
    for (const Delivery& delivery : deliveries) {
      if (error.kind() == ErrorKind::kInput) delivery.folder.discard();
    }
    throw;
  }
  for (size_t i = 0; i < reports.size(); ++i) check_folder(ModelFiles(deliveries[i].folder.path()), reports[i]);
  return reports;
}

std::string staging_key(const ModelFiles& source, const ModelOrder& order) {
  const Json key = {
      code_hash(),       model_identity(source.folder()), recipe_json(order.recipe), dtype_name(order.blueprint.type),
      order.keep_vision, text_fingerprint(order.text)};
  return Sha256().add(dump_json(key)).finish();
}

}  // namespace

Report write_ordered_model(const ModelFiles& source, const ModelOrder& order, OutputFolder& folder, Backend& backend) {
  const Delivery delivery{order, folder};
  return write_models(source, {&delivery, 1}, backend).front();
}

std::vector<Report> write_staged_models(const ModelFiles& source, std::span<const ModelOrder> orders,
                                        std::span<Staging* const> stagings, Backend& backend) {
  std::vector<Report> reports(orders.size());
  std::vector<size_t> unfinished;
  for (size_t i = 0; i < orders.size(); ++i) {
    stagings[i]->keep();
    if (stagings[i]->has_model(staging_key(source, orders[i]))) {
      note("resuming with the finished weights in {}", stagings[i]->model().string());
      reports[i] = saved_report(source, orders[i], stagings[i]->model());
    } else {
      unfinished.push_back(i);
    }
  }
  try {
    std::deque<OutputFolder> folders;
    std::vector<Delivery> deliveries;
    deliveries.reserve(unfinished.size());
    for (const size_t i : unfinished)
      deliveries.push_back(
          {orders[i], folders.emplace_back(stagings[i]->model(), Inputs().add_model(source.folder()), true)});
    const std::vector<Report> written = write_models(source, deliveries, backend);
    for (size_t i = 0; i < written.size(); ++i) reports[unfinished[i]] = written[i];
  } catch (const Error& error) {
    for (const size_t i : unfinished) {
      if (error.kind() == ErrorKind::kInput) stagings[i]->output().discard();
    }
    throw;
  }
  return reports;
}

Report write_staged_model(const ModelFiles& source, const ModelOrder& order, Staging& staging, Backend& backend) {
  Staging* const only = &staging;
  return write_staged_models(source, {&order, 1}, {&only, 1}, backend).front();
}

FileSet ordered_model_names(const fs::path& source, bool keep_vision) {
  FileSet names = names_made_from(source, keep_vision);
  names.insert({kCardName, std::string(kProvenanceName)});
  return names;
}

}  // namespace bitsmith
