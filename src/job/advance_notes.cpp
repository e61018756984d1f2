#include "job/advance_notes.h"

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
                                                                                const Options& options) {
  const ModelConfig& config = source.config();
  std::map<std::pair<std::string_view, std::string_view>, int64_t> parts;
  for (const Shard& shard : source.shards().shards()) {
    for (const StoredTensor& tensor : shard.tensors) {
      const auto spare = std::ranges::find_if(config.spare_tensors, [&](const SpareTensors& each) {
        return !each.what.empty() && tensor.name.find(each.name_part) != std::string::npos;
      });
      const int64_t bytes = std::ssize(tensor.data);
      if (config.vision_name(tensor.name)) {
        if (!options.keep_vision) parts[{"the vision tower", "; --keep-vision keeps it"}] += bytes;
      } else if (is_mtp_tensor(tensor.name)) {
        if (!options.keep_mtp)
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

LoaderFindings findings_for_build(const Job& job, const Blueprint& blueprint) {
  const bool keep_vision(job.options.keep_vision);
  const TensorChoice& embedding = blueprint.tensors.front();
  return check_for_loaders(mlx_config(job.files().config_json(), blueprint, {}, keep_vision),
                           {keep_vision, embedding.spec && embedding.copies() == 1});
}

std::vector<std::string> parts_left_out(const Job& job) {
  std::vector<std::string> lines;
  for (const auto& [part, bytes] : bytes_left_out(job.files(), job.options)) {
    lines.push_back(fmt::format("{}, {} in the source, is dropped{}", part.first, format_size(bytes), part.second));
  }
  return lines;
}

LoaderFindings findings_before_writing(const Job& job, const Blueprint& blueprint) {
  const ModelFiles& files = job.files();
  LoaderFindings findings = findings_for_build(job, blueprint);
  // A stray layer or bias would mean that the config describes another model than the weights.
  if (job.stray_tensor) {
    findings.problems.push_back(*job.stray_tensor +
                                " is no part of the model that config.json describes; it and any like it are left out");
  }
  findings.require(!vocabulary_file(files.folder()).empty(), missing_vocabulary(files.folder()));
  findings.require(
      !job.options.keep_vision || std::ranges::any_of(names_made_from(files.folder(), true), is_vision_side_file),
      "the source has no preprocessor_config.json, which vision loaders need; copy it from the original model");
  return findings;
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

void note_streamed_table(const ModelFiles& source) {
  int64_t bytes = 0;
  for (const TensorInfo& tensor : source.tensors()) {
    if (tensor.streamed) bytes += TensorChoice{tensor, AffineSpec{4, 32}, Method::kSearch, DType::kBf16}.bytes();
  }
  if (bytes == 0) return;
  note(
      "note: the size counts the n-gram table, of which a token reads only a few rows. To size the rest alone, give "
      "--set ngram_embedding=4/32 and add the table's {} to the size",
      format_size(bytes));
}

}  // namespace bitsmith
