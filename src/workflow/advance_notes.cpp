#include "workflow/advance_notes.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/units.h"
#include "calibrate/layer_work.h"
#include "checkpoint/model_names.h"
#include "checkpoint/output_config.h"
#include "format/shard_set.h"
#include "format/side_file_names.h"
#include "report/loader_rules.h"
#include "text/vocabulary_file.h"

namespace bitsmith {

namespace {

// For each part that a user could miss: what it is and what keeps it, and its bytes in the source.
std::map<std::pair<std::string_view, std::string_view>, int64_t> bytes_left_out(const ModelFiles& source,
                                                                                bool keep_vision, bool keep_mtp) {
  const ModelConfig& config = source.config();
  std::map<std::pair<std::string_view, std::string_view>, int64_t> parts;
  for (const Shard& shard : source.shards().shards()) {
    for (const StoredTensor& tensor : shard.tensors) {
      const auto spare = std::ranges::find_if(config.spare_tensors, [&](const SpareTensors& each) {
        return !each.what.empty() && tensor.name.find(each.name_part) != std::string::npos;
      });
      const int64_t bytes = std::ssize(tensor.data);
      if (config.vision_name(tensor.name)) {
        if (!keep_vision) parts[{"the vision tower", "; --keep-vision keeps it"}] += bytes;
      } else if (is_mtp_tensor(tensor.name)) {
        if (!keep_mtp)
          parts[{"the head for multi-token prediction (MTP)",
                 config.mtp ? "; --keep-mtp writes it to a folder of its own" : ""}] += bytes;
      } else if (spare != config.spare_tensors.end()) {
        parts[{spare->what, ""}] += bytes;
      }
    }
  }
  return parts;
}

}  // namespace

LoaderFindings findings_for_build(const ModelFiles& source, const Blueprint& blueprint, bool keep_vision) {
  const TensorChoice& embedding = blueprint.tensors.front();
  return check_for_loaders(mlx_config(source.config_json(), blueprint, {}, keep_vision),
                           {keep_vision, embedding.spec && embedding.copies() == 1});
}

std::vector<std::string> parts_left_out(const ModelFiles& source, bool keep_vision, bool keep_mtp) {
  std::vector<std::string> lines;
  for (const auto& [part, bytes] : bytes_left_out(source, keep_vision, keep_mtp)) {
    lines.push_back(fmt::format("{}, {} in the source, is dropped{}", part.first, format_size(bytes), part.second));
  }
  return lines;
}

void warn_before_writing(const Source& source, const Blueprint& blueprint, bool keep_vision) {
  const ModelFiles& files = source.files();
  LoaderFindings findings = findings_for_build(files, blueprint, keep_vision);
  // A stray layer or bias would mean that the config describes another model than the weights.
  if (const std::optional<std::string> stray = source.stray_tensor()) {
    findings.problems.push_back(*stray +
                                " is no part of the model that config.json describes; it and any like it are left out");
  }
  findings.require(!vocabulary_file(files.folder()).empty(), missing_vocabulary(files.folder()));
  findings.require(
      !keep_vision || std::ranges::any_of(names_made_from(files.folder(), true), is_vision_side_file),
      "the source has no preprocessor_config.json, which vision loaders need; copy it from the original model");
  for (const std::string& problem : findings.problems) warn("{}", problem);
  print_notes(findings.notes);
}

void print_notes(std::span<const std::string> notes) {
  for (const std::string& line : notes) note("note: {}", line);
}

void warn_of_lost_grid(const ModelFiles& source, const Blueprint& blueprint, Backend& backend) {
  // The largest matrix of the layers stands for all.
  const TensorChoice& choice = *std::ranges::max_element(blueprint.tensors, {}, [](const TensorChoice& each) {
    return each.spec && each.tensor.layer != kOutsideLayers ? each.tensor.parameters() : 0;
  });
  if (!choice.spec) return;
  const auto fits = [&](AffineSpec spec) { return stays_on_grid(source.matrices(choice.tensor), spec, backend); };
  const int finest = kAffineGroups[0];
  const bool is_lost = fits({choice.spec->bits, finest}) && !fits(*choice.spec);
  const int bits = is_lost ? *std::ranges::find_if(kAffineBits, [&](int each) { return fits({each, finest}); }) : 0;
  source.release();
  if (!is_lost) return;
  warn(
      "the source is quantized already, in smaller groups than this recipe has, so the weights are rounded twice; "
      "--bits {} --group-size {} keeps them as they are, and --target-bpw chooses by what that costs",
      bits, finest);
}

}  // namespace bitsmith
