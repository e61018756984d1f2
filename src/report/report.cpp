#include "report/report.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/table.h"
#include "base/units.h"
#include "checkpoint/model_writer.h"
#include "checkpoint/tiles.h"
#include "checkpoint/vision.h"
#include "format/float_modes.h"
#include "format/shard_set.h"
#include "quant/error_sums.h"
#include "report/folder_check.h"

namespace bitsmith {

namespace {

using ClassSums = std::array<ErrorSums, kTensorClassCount>;

ClassReport& add_to_class(Report& report, TensorClass tensor_class, const WidthShare& share, int64_t bytes) {
  report.parameters += share.parameters;
  report.bytes += bytes;
  auto entry = std::ranges::lower_bound(report.classes, tensor_class, {}, &ClassReport::tensor_class);
  if (entry == report.classes.end() || entry->tensor_class != tensor_class) {
    entry = report.classes.insert(entry, {tensor_class});
  }
  entry->parameters += share.parameters;
  entry->bytes += bytes;
  const auto same = std::ranges::find_if(entry->widths, [&](const WidthShare& other) {
    return other.bits == share.bits && other.group_size == share.group_size;
  });
  if (same == entry->widths.end()) {
    entry->widths.push_back(share);
  } else {
    same->parameters += share.parameters;
  }
  std::ranges::stable_sort(entry->widths, std::greater(), &WidthShare::parameters);
  return *entry;
}

WidthShare width_share(const std::optional<AffineSpec>& spec, DType type, int64_t parameters) {
  return spec ? WidthShare{spec->bits, spec->group, parameters} : WidthShare{8 * dtype_bytes(type), 0, parameters};
}

std::optional<AffineSpec> spec_shown(const TensorInfo& tensor, std::optional<AffineSpec> spec) {
  return tensor.copied ? AffineSpec{kMxfp4->bits, kMxfp4->group} : spec;
}

void set_errors(Report& report, const ClassSums& sums) {
  for (ClassReport& entry : report.classes)
    entry.relative_rms = sums[static_cast<int>(entry.tensor_class)].relative_rms();
}

const TensorInfo& counterpart(const TensorInfo& tensor, const ModelFiles& source) {
  const TensorInfo* other = nullptr;
  if (tensor.layer < source.config().layer_count()) {
    for (const TensorInfo& candidate : source.config().layer(tensor.layer).tensors) {
      if (candidate.path() == tensor.path()) other = &candidate;
    }
  }
  if (!other || other->count != tensor.count || other->rows != tensor.rows || other->cols != tensor.cols) {
    fail(ErrorKind::kInput, "--source {} has no tensor of the shape of {}; give the model that this one was made from",
         source.folder().string(), tensor.name);
  }
  return *other;
}

ErrorSums measure_tensor(const TensorInfo& tensor, const ModelFiles& model, const ModelFiles& source, Backend& backend,
                         Progress& progress) {
  const TensorInfo& original = counterpart(tensor, source);
  if (!tensor.is_matrix()) {
    const std::vector<float> before = source.values(original), after = model.values(tensor);
    progress.advance(tensor.parameters());
    return compare_rows({before.data(), 1, std::ssize(before)}, {after.data(), 1, std::ssize(after)});
  }
  const std::vector<MatrixView>& before = source.matrices(original);
  const std::vector<MatrixView>& after = model.matrices(tensor);
  std::vector<std::array<RowBuffer, 2>> buffers(backend.pool().size());
  std::vector<ErrorSums> tiles(tile_count(tensor));
  for_each_tile(tensor, backend.pool(), &progress, [&](const Tile& tile, int worker) {
    auto& [exact, stored] = buffers[worker];
    decode_and_release(before[tile.expert], tile, exact.resize(tile.rows, tensor.cols), backend);
    decode_and_release(after[tile.expert], tile, stored.resize(tile.rows, tensor.cols), backend);
    tiles[tile.index] = compare_rows(exact, stored);
  });
  model.release();
  source.release();
  ErrorSums sums;
  for (const ErrorSums& part : tiles) sums += part;
  return sums;
}

ClassSums measure_model(const ModelFiles& model, const ModelFiles& source, Backend& backend) {
  int64_t parameters = 0;
  for (const TensorInfo& tensor : model.tensors()) parameters += counterpart(tensor, source).parameters();
  Progress progress("comparing", parameters);
  ClassSums sums;
  for (const TensorInfo& tensor : model.tensors()) {
    const ErrorSums part = measure_tensor(tensor, model, source, backend, progress);
    if (!part.finite()) {
      fail(ErrorKind::kInput, "tensor {} holds a NaN or an infinity in {}; fetch it again", tensor.name,
           (std::isfinite(part.energy) ? model : source).folder().string());
    }
    sums[static_cast<int>(tensor.tensor_class)] += part;
  }
  return sums;
}

Json width_json(const WidthShare& share) {
  Json json;
  json["bits"] = share.bits;
  if (share.group_size > 0) json["group_size"] = share.group_size;
  json["parameters"] = share.parameters;
  return json;
}

Json class_json(const ClassReport& entry) {
  Json json = width_json(entry.widths.front());
  json["parameters"] = entry.parameters;
  json["bytes"] = entry.bytes;
  if (entry.method) json["method"] = method_name(*entry.method);
  if (entry.relative_rms) json["relative_rms"] = *entry.relative_rms;
  if (entry.widths.size() == 1) return json;
  for (const WidthShare& share : entry.widths) json["widths"].push_back(width_json(share));
  return json;
}

}  // namespace

Report report_blueprint(const Blueprint& blueprint, const ModelWriter* writer) {
  Report report;
  ClassSums sums;
  std::array<std::set<Method>, kTensorClassCount> methods;
  for (const TensorChoice& choice : blueprint.tensors) {
    const auto index = static_cast<int>(choice.tensor.tensor_class);
    ClassReport& entry = add_to_class(
        report, choice.tensor.tensor_class,
        width_share(spec_shown(choice.tensor, choice.spec), choice.type, choice.tensor.parameters()), choice.bytes());
    report.tensors += choice.spec ? 3 * choice.copies() : choice.tensor.copied ? 2 : 1;
    if (choice.spec) methods[index].insert(choice.method);
    entry.method = methods[index].size() == 1 ? std::optional(*methods[index].begin()) : std::nullopt;
    if (writer) sums[index] += writer->error_sums(choice.tensor);
  }
  if (writer) set_errors(report, sums);
  return report;
}

void add_vision_tower(const ModelFiles& source, DType type, Report& report) {
  for (const TensorLayout& tensor : vision_layout(source, type)) {
    add_to_class(report, TensorClass::kUnquantized, width_share({}, type, tensor.elements()), tensor.bytes());
    ++report.tensors;
    report.vision_bytes += tensor.bytes();
    report.vision_parameters += tensor.elements();
  }
}

Report report_model(const ModelFiles& model, const ModelFiles* source, Backend& backend) {
  Report report;
  for (const TensorInfo& tensor : model.tensors()) {
    for (const MatrixView& matrix : model.matrices(tensor)) {
      const auto* affine = std::get_if<Affine>(&matrix.data);
      auto spec = spec_shown(tensor, affine ? std::optional(affine->spec) : std::nullopt);
      if (const auto* packed = std::get_if<PackedInts>(&matrix.data)) spec = {packed->bits, packed->group};
      add_to_class(report, tensor.tensor_class, width_share(spec, model.stored_type(tensor), matrix.rows * matrix.cols),
                   matrix.bytes() * (model.repeats_embedding() && &tensor == model.tensors().data() ? 2 : 1));
    }
  }
  for (const Shard& shard : model.shards().shards()) {
    report.tensors += std::ssize(shard.tensors);
    for (const StoredTensor& tensor : shard.tensors) {
      if (model.uses(tensor.name)) continue;
      add_to_class(report, TensorClass::kUnquantized, width_share({}, tensor.type, tensor.elements()),
                   std::ssize(tensor.data));
      if (!model.config().vision_name(tensor.name)) continue;
      report.vision_bytes += std::ssize(tensor.data);
      report.vision_parameters += tensor.elements();
    }
  }
  if (source) set_errors(report, measure_model(model, *source, backend));
  if (model.is_mlx()) check_folder(model, report);
  return report;
}

Json report_json(const Report& report) {
  Json json;
  json["bytes"] = report.bytes;
  json["tensors"] = report.tensors;
  json["parameters"] = report.parameters;
  json["bits_per_weight"] = report.bits_per_weight();
  if (report.vision_bytes > 0) {
    json["text_bits_per_weight"] = report.text_bits_per_weight();
    json["vision"] = {{"bytes", report.vision_bytes}, {"parameters", report.vision_parameters}};
  }
  for (const ClassReport& entry : report.classes) {
    json["classes"][std::string(class_name(entry.tensor_class))] = class_json(entry);
  }
  if (!report.unreached_experts.empty()) json["unreached_experts"] = report.unreached_experts;
  if (report.needs) json["needs"] = needs_json(*report.needs);
  json["problems"] = report.problems;
  json["notes"] = report.notes;
  return json;
}

std::string format_widths(const ClassReport& entry) {
  constexpr size_t kShown = 3;
  std::string text;
  for (size_t i = 0; i < std::min(kShown, entry.widths.size()); ++i) {
    const WidthShare& share = entry.widths[i];
    text += fmt::format("{}{}", i > 0 ? ", " : "", share.bits);
    if (share.group_size > 0) text += fmt::format("/{}", share.group_size);
    if (entry.widths.size() == 1) break;
    text +=
        fmt::format(" ({:.0f}%)", 100 * static_cast<double>(share.parameters) / static_cast<double>(entry.parameters));
  }
  return entry.widths.size() > kShown ? text + ", ..." : text;
}

std::string format_report(const Report& report) {
  const bool with_methods =
      std::ranges::any_of(report.classes, [](const auto& entry) { return entry.method.has_value(); });
  Table table = {{"class", "parameters", "size", "bits/group"}};
  if (with_methods) table[0].emplace_back("method");
  if (report.classes.front().relative_rms) table[0].emplace_back("relative RMS error");
  for (const ClassReport& entry : report.classes) {
    table.push_back({std::string(class_name(entry.tensor_class)), format_count(entry.parameters),
                     format_size(entry.bytes), format_widths(entry)});
    if (with_methods) table.back().emplace_back(entry.method ? method_name(*entry.method) : "-");
    if (entry.relative_rms) table.back().push_back(fmt::format("{:.2f}%", 100 * *entry.relative_rms));
  }
  std::string text = format_table(table);
  text += fmt::format("\n{} ({} bytes) in {} tensors, {:.3f} bits per weight\n", format_size(report.bytes),
                      format_count(report.bytes), format_count(report.tensors), report.bits_per_weight());
  if (report.vision_bytes > 0) {
    text += fmt::format("Of that, the vision tower takes {}; the text model has {:.3f} bits per weight\n",
                        format_size(report.vision_bytes), report.text_bits_per_weight());
  }
  if (report.needs) text += "\n" + format_needs(*report.needs);
  for (const std::string& problem : report.problems) text += fmt::format("problem: {}\n", printable(problem));
  for (const std::string& line : report.notes) text += fmt::format("note: {}\n", printable(line));
  return text;
}

}  // namespace bitsmith
