#include "report/folder_check.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "base/error.h"
#include "checkpoint/output_config.h"
#include "checkpoint/vision.h"
#include "format/shard_set.h"

namespace bitsmith {

namespace {

using Names = std::vector<std::string>;

std::string first_and_count(const Names& names) {
  return names.size() == 1 ? names.front() : fmt::format("{} (and {} more)", names.front(), names.size() - 1);
}

bool has_value(const Json& object, const char* key) { return object.contains(key) && !object[key].is_null(); }

bool is_marked_mlx(const Shard& shard) {
  const auto format = shard.metadata.find("format");
  return format != shard.metadata.end() && format->second == "mlx";
}

class FolderCheck {
 public:
  FolderCheck(const ModelFiles& model, Report& report)
      : model_(model),
        config_(model.config()),
        json_(model.config_json()),
        fields_(text_fields(json_)),
        report_(report) {
    for (const Shard& shard : model.shards().shards()) add_stored_names(shard);
  }

  void run() {
    check_files();
    check_stray_files();
    check_tensor_names();
    check_scale_types();
    check_quantization();
    config_.shifted_norms ? check_nested_config() : check_flat_config();
    if (!config_.shifted_norms) return;
    check_norms();
    check_vision();
  }

 private:
  void require(bool holds, std::string problem) {
    if (!holds) report_.problems.push_back(std::move(problem));
  }

  void require_none(const Names& names, std::string_view problem) {
    if (!names.empty()) report_.problems.push_back(fmt::format("{} {}", first_and_count(names), problem));
  }

  void add_stored_names(const Safetensors& file) {
    for (const StoredTensor& tensor : file.tensors) {
      if (tensor.name.find("mtp.") != std::string::npos) {
        mtp_.push_back(tensor.name);
      } else if (is_vision_tensor(tensor.name)) {
        vision_.push_back(tensor.name);
      } else if (!model_.uses(tensor.name) && !tensor.name.ends_with("rotary_emb.inv_freq") &&
                 !tensor.name.ends_with("lm_head.weight")) {
        surplus_.push_back(tensor.name);
      }
    }
  }

  void check_files() {
    Names misnamed, unmarked;
    for (const Shard& shard : model_.shards().shards()) {
      const std::string name = shard.path.filename().string();
      if (!name.starts_with("model")) misnamed.push_back(name);
      if (!is_marked_mlx(shard)) unmarked.push_back(name);
    }
    require_none(misnamed, "is not named model*.safetensors, so mlx-lm does not read it; rename it");
    require_none(unmarked, "lacks the metadata format=mlx, so vision loaders convert its tensors a second time");
    require(!model_.shards().has_stale_index(),
            "model.safetensors.index.json names none of the files present, and Swift goes by it; remove it");
    require(fs::exists(model_.folder() / "tokenizer.json"),
            "tokenizer.json is missing, and Swift reads no other kind; copy it from the source");
  }

  void check_stray_files() {
    std::set<fs::path> shards;
    for (const Shard& shard : model_.shards().shards()) shards.insert(shard.path);
    Names strays;
    for (const auto& entry :
         fs::recursive_directory_iterator(model_.folder(), fs::directory_options::skip_permission_denied)) {
      const fs::path& path = entry.path();
      if (path.extension() != ".safetensors" || shards.contains(path) || !entry.is_regular_file()) continue;
      strays.push_back(path.lexically_relative(model_.folder()).string());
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
      const std::string path = prefixed_name(tensor, model_.prefixes());
      if (is_expert_stack(tensor.role) && !model_.uses(path + ".weight")) unstacked.push_back(path);
    }
    if (model_.is_affine()) require_none(unstacked, "is stored expert by expert; loaders need one stacked tensor");
  }

  void check_scale_types() {
    std::map<DType, Names> by_type;
    for (const TensorInfo& tensor : model_.tensors()) {
      if (tensor.role != Role::kDeltaALog) by_type[model_.stored_type(tensor)].push_back(tensor.name);
    }
    if (by_type.size() < 2) return;
    const auto rarest = std::ranges::min_element(by_type, {}, [](const auto& entry) { return entry.second.size(); });
    require_none(rarest->second, fmt::format("is {}, unlike the rest; a mix of types makes MLX compute in float32",
                                             dtype_name(rarest->first)));
  }

  static bool is_setting(const std::string& key) { return key == "bits" || key == "group_size" || key == "mode"; }

  static bool describes(const Json& settings, AffineSpec spec) {
    return settings.contains("bits") && settings.contains("group_size") && settings["bits"] == spec.bits &&
           settings["group_size"] == spec.group;
  }

  void check_quantization() {
    if (!has_value(json_, "quantization")) {
      require(!model_.is_affine(), "config.json has no quantization object, which loaders need for quantized weights");
      return;
    }
    const Json& object = json_["quantization"];
    require(has_value(object, "bits") && has_value(object, "group_size"),
            "config.json: quantization needs both bits and group_size");
    Names wrong, unknown;
    std::set<std::string> modules;
    for (const TensorInfo& tensor : model_.tensors()) {
      if (!is_matrix(tensor.role)) continue;
      modules.insert(tensor.name);
      const MatrixView matrix = model_.matrices(tensor).front();
      const auto* affine = std::get_if<Affine>(&matrix.data);
      const auto entry = object.find(tensor.name);
      const bool listed = entry != object.end();
      const bool right =
          affine ? describes(listed && *entry != true ? *entry : object, affine->spec) : !listed || *entry == false;
      if (!right) wrong.push_back(tensor.name);
    }
    for (const auto& item : object.items()) {
      if (is_setting(item.key()) || item.value() == false || is_vision_tensor(item.key())) continue;
      if (!modules.contains(item.key())) {
        unknown.push_back(item.key());
      } else if (item.value().is_object()) {
        for (const auto& field : item.value().items()) {
          if (!is_setting(field.key())) unknown.push_back(item.key() + "." + field.key());
        }
      }
    }
    require_none(wrong, "is not stored with the bits and group_size that config.json's quantization gives it");
    require_none(unknown, "in config.json's quantization is neither a setting nor a module's full path; remove it");
  }

  void check_flat_config() {
    const bool nested_rope = has_value(json_, "rope_parameters");
    require(has_value(json_, "rope_theta") || (!nested_rope && config_.model_type == "llama"),
            "config.json has no top-level rope_theta, so loaders fail or use a wrong rotary base; add it");
    require(!nested_rope || has_value(json_, "rope_scaling") || !has_value(json_["rope_parameters"], "factor"),
            "config.json has its rotary scaling only in rope_parameters, which loaders ignore; add rope_scaling");
    require(has_value(json_, "tie_word_embeddings"),
            "config.json has no tie_word_embeddings, and loaders disagree on its default; add it");
    require(config_.experts == 0 || has_value(json_, "num_experts"),
            "config.json has no num_experts, and loaders do not read num_local_experts; add it");
    require(!config_.qk_norm || !config_.qkv_bias, "mlx-lm's Qwen3 has no attention biases, so it refuses this model");
    require(config_.model_type != "qwen2" || config_.head_dim * config_.heads == config_.hidden,
            "mlx-lm's Qwen2 ignores head_dim, so it refuses this model");
  }

  void check_nested_config() {
    require(json_["model_type"] == config_.model_type,
            fmt::format("config.json: loaders do not know this model_type; write {}", config_.model_type));
    const Json interval = has_value(fields_, "full_attention_interval") ? fields_["full_attention_interval"] : Json(4);
    const int wanted = attention_interval(config_);
    require(interval == wanted || (wanted > config_.layer_count() && interval > wanted),
            "config.json: full_attention_interval disagrees with layer_types, and loaders go by the interval");
    require(has_value(fields_, "rope_parameters") && has_value(fields_["rope_parameters"], "rope_theta"),
            "config.json has no rope_parameters.rope_theta, so loaders use a wrong rotary base; add it");
    require(!config_.tied_embeddings ||
                (has_value(fields_, "tie_word_embeddings") && fields_["tie_word_embeddings"] == true),
            "config.json: text_config lacks tie_word_embeddings, so loaders look for a head that is not there");
  }

  void check_norms() {
    if (!model_.stores_shifted_norms()) {
      require_none(mtp_,
                   "makes mlx-lm up to 0.31 and Swift add 1 to the norms a second time, and then print noise; remove "
                   "the mtp tensors");
    }
    // The first norm's gains stay near 1 in training, so a whole unit either way shows how it was converted.
    const std::vector<float> gains = model_.values(*model_.find(Role::kMixerNorm, 0));
    const double mean = std::accumulate(gains.begin(), gains.end(), 0.0) / static_cast<double>(gains.size());
    const char* cause = model_.stores_shifted_norms()
                            ? "conv1d has the source's shape, so loaders shift the norms twice"
                            : "the norms seem to have been shifted by 1 twice";
    require(mean < 1.75, fmt::format("the first norm's mean gain comes to {:.2f}: {}; quantize again", mean, cause));
    require(mean > 0.25, fmt::format("the first norm's mean gain is {:.2f}: the norms seem to lack the 1 that MLX "
                                     "files include; quantize again",
                                     mean));
  }

  void check_vision() {
    if (vision_.empty()) {
      report_.notes.emplace_back(
          "there is no vision tower; some versions of LM Studio's engine need one (--keep-vision)");
      require(!has_value(json_, "vision_config"),
              "config.json has a vision_config but there is no tower, so vision loaders fail; remove it");
      return;
    }
    require(has_value(json_, "vision_config"), "there is a vision tower, but config.json has no vision_config");
    require(vision_.front().starts_with("vision_tower."), "the vision tower is not named vision_tower.*");
    require(fs::exists(model_.folder() / "preprocessor_config.json") ||
                fs::exists(model_.folder() / "processor_config.json"),
            "preprocessor_config.json is missing, and vision loaders need it; copy it from the source");
  }

  const ModelFiles& model_;
  const ModelConfig& config_;
  const Json &json_, &fields_;
  Report& report_;
  Names mtp_, vision_, surplus_;
};

}  // namespace

bool is_mlx_folder(const ModelFiles& model) {
  return model.is_affine() || is_marked_mlx(model.shards().shards().front());
}

void check_folder(const ModelFiles& model, Report& report) { FolderCheck(model, report).run(); }

}  // namespace bitsmith
