#include "report/folder_check.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "base/error.h"
#include "base/safe_write.h"
#include "format/float_modes.h"
#include "format/shard_set.h"
#include "report/loader_rules.h"
#include "text/vocabulary_file.h"

namespace bitsmith {

namespace {

using Names = std::vector<std::string>;

std::string first_and_count(const Names& names) {
  return names.size() == 1 ? names.front() : fmt::format("{} (and {} more)", names.front(), names.size() - 1);
}

bool has_value(const Json& object, const char* key) { return object.contains(key) && !object[key].is_null(); }

class FolderCheck {
 public:
  FolderCheck(const ModelFiles& model, Report& report)
      : model_(model), config_(model.config()), json_(model.config_json()), report_(report) {
    for (const Shard& shard : model.shards().shards()) add_stored_names(shard);
  }

  void run() {
    check_files();
    check_stray_files();
    check_tensor_names();
    check_scale_types();
    check_quantization();
    const LoaderFindings findings = check_for_loaders(
        json_, {!vision_.empty(), is_affine(model_.tensors().front()) && !model_.repeats_embedding()});
    report_.problems.insert(report_.problems.end(), findings.problems.begin(), findings.problems.end());
    report_.notes.insert(report_.notes.end(), findings.notes.begin(), findings.notes.end());
    require(!model_.has_false_tie(),
            "config.json says tie_word_embeddings, so loaders drop or refuse the head that is stored; set it to false");
    if (config_.norm.gain == Gain::kMinusOneInSource) check_norms();
    if (config_.vision) check_vision();
  }

 private:
  bool is_affine(const TensorInfo& tensor) const {
    return std::holds_alternative<Affine>(model_.matrices(tensor).front().data);
  }

  void require(bool holds, std::string problem) {
    if (!holds) report_.problems.push_back(std::move(problem));
  }

  void require_none(const Names& names, std::string_view problem) {
    if (!names.empty()) report_.problems.push_back(fmt::format("{} {}", first_and_count(names), problem));
  }

  void add_stored_names(const Safetensors& file) {
    for (const StoredTensor& tensor : file.tensors) {
      if (is_mtp_tensor(tensor.name)) {
        mtp_.push_back(tensor.name);
      } else if (config_.vision_name(tensor.name)) {
        vision_.push_back(tensor.name);
      } else if (!model_.uses(tensor.name) && !model_.expects(tensor.name)) {
        surplus_.push_back(tensor.name);
      }
    }
  }

  void check_files() {
    Names misnamed, unmarked;
    for (const Shard& shard : model_.shards().shards()) {
      const std::string name = shard.path.filename().string();
      if (!name.starts_with("model")) misnamed.push_back(name);
      if (!shard.is_marked_mlx()) unmarked.push_back(name);
    }
    require_none(misnamed, "is not named model*.safetensors, so mlx-lm does not read it; rename it");
    require_none(unmarked, "lacks the metadata format=mlx, so vision loaders convert its tensors a second time");
    require(!model_.shards().has_stale_index(),
            "model.safetensors.index.json names none of the files present, and Swift goes by it; remove it");
    require(fs::exists(model_.folder() / "tokenizer.json"),
            vocabulary_file(model_.folder()).empty()
                ? missing_vocabulary(model_.folder())
                : "tokenizer.json is missing, and Swift reads no other kind; save the tokenizer with transformers");
  }

  void check_stray_files() {
    std::set<fs::path> shards;
    for (const Shard& shard : model_.shards().shards()) shards.insert(shard.path);
    Names strays;
    for (const auto& entry :
         fs::recursive_directory_iterator(model_.folder(), fs::directory_options::skip_permission_denied)) {
      const fs::path& path = entry.path();
      if (path.extension() != ".safetensors" || shards.contains(path) || !entry.is_regular_file()) continue;
      const std::string name = path.lexically_relative(model_.folder()).string();
      // A run that replaces a model checks the new one while the old one is still in its work folder.
      if (name.starts_with(kPartialSuffix)) continue;
      strays.push_back(name);
      if (!strays.back().starts_with("model")) continue;
      try {
        add_stored_names(parse_safetensors(MappedFile(path).bytes(), path.string()));
      } catch (const Error& error) {
        report_.problems.emplace_back(error.what());
      }
    }
    std::ranges::sort(strays);
    require_none(strays,
                 "is no part of the model, but Swift loads every .safetensors file under the folder and mlx-lm every "
                 "model*.safetensors; move it out");
  }

  void check_tensor_names() {
    require_none(surplus_, "is a tensor that the model does not have, which loaders refuse; remove it");
    Names unstacked;
    for (const TensorInfo& tensor : model_.tensors()) {
      const std::string path = model_.prefixes().name_of(tensor);
      if (tensor.tensor_class == TensorClass::kRoutedExperts && !model_.uses(path + ".weight"))
        unstacked.push_back(path);
    }
    if (model_.is_affine()) require_none(unstacked, "is stored expert by expert; loaders need one stacked tensor");
  }

  void check_scale_types() {
    std::map<DType, Names> by_type;
    for (const TensorInfo& tensor : model_.tensors()) {
      if (!tensor.keeps_float32 && !tensor.copied && tensor.integers.empty())
        by_type[model_.stored_type(tensor)].push_back(tensor.name);
    }
    if (by_type.size() < 2) return;
    const auto rarest = std::ranges::min_element(by_type, {}, [](const auto& entry) { return entry.second.size(); });
    require_none(rarest->second, fmt::format("is {}, unlike the rest; a mix of types makes MLX compute in float32",
                                             dtype_name(rarest->first)));
  }

  static bool is_setting(const std::string& key) { return key == "bits" || key == "group_size" || key == "mode"; }

  static bool describes(const Json& settings, AffineSpec spec, const char* mode) {
    return settings.contains("bits") && settings.contains("group_size") && settings["bits"] == spec.bits &&
           settings["group_size"] == spec.group && settings.value("mode", Json("affine")) == mode;
  }

  // Whether a loader that looks `module` up in the quantization object gets the form that the tensor is stored in.
  bool gives_form(const Json& object, const std::string& module, const TensorInfo& tensor) const {
    const auto entry = object.find(module);
    const bool listed = entry != object.end();
    const Json& settings = listed && *entry != true ? *entry : object;
    if (tensor.copied) return describes(settings, {kMxfp4->bits, kMxfp4->group}, "mxfp4");
    const auto* affine = std::get_if<Affine>(&model_.matrices(tensor).front().data);
    return affine ? describes(settings, affine->spec, "affine") : !listed || *entry == false;
  }

  void check_quantization() {
    if (!has_value(json_, "quantization")) {
      require(!model_.is_affine(), "config.json has no quantization object, which loaders need for quantized weights");
      return;
    }
    const Json& object = json_["quantization"];
    require(has_value(object, "bits") && has_value(object, "group_size"),
            "config.json: quantization needs both bits and group_size");
    Names wrong, wrong_without_prefix, unknown;
    std::set<std::string> modules;
    std::vector<TensorInfo> tensors = model_.tensors();
    if (model_.repeats_embedding()) tensors.push_back(config_.outer.tensors[kHeadSlot]);
    for (const TensorInfo& tensor : tensors) {
      if (!tensor.is_matrix()) continue;
      const std::string without_prefix =
          tensor.name.substr(config_.loader_drops_prefix ? config_.mlx_prefixes.head.size() : 0);
      modules.insert({tensor.name, without_prefix});
      if (!gives_form(object, tensor.name, tensor)) {
        wrong.push_back(tensor.name);
      } else if (!gives_form(object, without_prefix, tensor)) {
        wrong_without_prefix.push_back(without_prefix);
      }
    }
    for (const auto& item : object.items()) {
      if (is_setting(item.key()) || item.value() == false || config_.vision_name(item.key())) continue;
      if (!modules.contains(item.key())) {
        unknown.push_back(item.key());
      } else if (item.value().is_object()) {
        for (const auto& field : item.value().items()) {
          if (!is_setting(field.key())) unknown.push_back(item.key() + "." + field.key());
        }
      }
    }
    require_none(wrong, "is not stored with the bits and group_size that config.json's quantization gives it");
    require_none(wrong_without_prefix,
                 "needs an entry of this name in config.json's quantization too, for text loaders");
    require_none(unknown, "in config.json's quantization is neither a setting nor a module's full path; remove it");
  }

  void check_norms() {
    if (!model_.has_source_gains()) {
      require_none(mtp_,
                   "makes mlx-lm up to 0.31 and Swift add 1 to the norms a second time, and then print noise; remove "
                   "the mtp tensors");
    }
    // The first norm's gains stay near 1 in training, so a whole unit either way shows how it was converted.
    const Layer& first = config_.layers.front();
    const std::vector<float> gains = model_.values(first.tensors[first.branches.front().inlet.gain()]);
    const double mean = std::accumulate(gains.begin(), gains.end(), 0.0) / static_cast<double>(gains.size());
    const char* cause = model_.has_source_gains() ? "conv1d has the source's shape, so loaders shift the norms twice"
                                                  : "the norms seem to have been shifted by 1 twice";
    require(mean < 1.75, fmt::format("the first norm's mean gain comes to {:.2f}: {}; quantize again", mean, cause));
    require(mean > 0.25, fmt::format("the first norm's mean gain is {:.2f}: the norms seem to lack the 1 that MLX "
                                     "files include; quantize again",
                                     mean));
  }

  void check_vision() {
    if (vision_.empty()) {
      require(config_.vision->needs_config || !has_value(json_, "vision_config"),
              "config.json has a vision_config but there is no tower, so vision loaders fail; remove it");
      return;
    }
    require(has_value(json_, "vision_config"), "there is a vision tower, but config.json has no vision_config");
    require(config_.vision_name(vision_.front()) == vision_.front(),
            "the vision tower does not have the names that MLX gives it");
    require(fs::exists(model_.folder() / "preprocessor_config.json") ||
                fs::exists(model_.folder() / "processor_config.json"),
            "preprocessor_config.json is missing, and vision loaders need it; copy it from the source");
  }

  const ModelFiles& model_;
  const ModelConfig& config_;
  const Json& json_;
  Report& report_;
  Names mtp_, vision_, surplus_;
};

}  // namespace

void check_folder(const ModelFiles& model, Report& report) { FolderCheck(model, report).run(); }

}  // namespace bitsmith
