#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "families/decoder.h"

namespace bitsmith {

namespace {

// Gemma 3's layer, with wider heads where attention is full. The larger models run experts beside the MLP. The small
// ones give each layer an embedding of its own, and their last layers reuse earlier keys and values.
class Gemma4 : public Family {
 public:
  std::vector<std::string_view> model_types() const override {
    return {"gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"};
  }

  std::string_view defaults(std::string_view model_type) const override {
    if (is_unified(model_type)) {
      return R"({"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
                 "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 262144,
                 "sliding_window": 1024, "tie_word_embeddings": true, "final_logit_softcapping": null,
                 "hidden_size_per_layer_input": 0, "attention_k_eq_v": false, "num_kv_shared_layers": 0,
                 "enable_moe_block": false, "use_double_wide_mlp": false})";
    }
    return R"({"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
               "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
               "sliding_window": 512, "tie_word_embeddings": true, "final_logit_softcapping": null,
               "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256, "attention_k_eq_v": false,
               "num_kv_shared_layers": 0, "enable_moe_block": false, "use_double_wide_mlp": false})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    fields.require_text("hidden_activation", "gelu_pytorch_tanh");
    // "vision" concerns only the tokens of images.
    fields.require_text("use_bidirectional_attention", "vision");
    fields.require_flag("attention_bias", false);
    if (fields.is_null("sliding_window")) fail(ErrorKind::kInput, "config.json: sliding_window is null; give a number");
    config.model_type = !config.nested ? "gemma4_text" : is_unified(config.model_type) ? "gemma4_unified" : "gemma4";
    config.embedding_scale = std::sqrt(static_cast<float>(config.hidden));
    config.logit_cap = static_cast<float>(fields.positive("final_logit_softcapping", 0));
    if (config.nested) describe_wrapper(config);
    constexpr const char* kPerLayer = "hidden_size_per_layer_input";
    const int per_layer = fields.is_null(kPerLayer) ? 0 : fields.size(kPerLayer, kMaxHeadDim, {}, 0);
    if (per_layer > 0) {
      const int vocab = fields.size("vocab_size_per_layer_input", kMaxVocab, {}, config.vocab);
      config.per_layer = {vocab, config.layer_count(), per_layer, config.norm};
      config.carried = int64_t{per_layer} * config.layer_count();
    }

    const std::vector<Attention::Options> attention = attention_by_layer(fields, config);
    const bool sparse = fields.flag("enable_moe_block", false);
    const int64_t mlp_column = std::exchange(config.carried, config.carried + (sparse ? config.hidden : 0));
    for (Layer& layer : config.layers) {
      const auto norm = [&](const char* name) { return layer.norm(name, config.norm); };
      const bool shares = attention[layer.index].projections == Attention::Projections::kQueriesOnly;
      layer.add({norm("input_layernorm"), layer.block<Attention>("self_attn", attention[layer.index]),
                 norm("post_attention_layernorm")});
      if (!shares) {
        // The scores have no scale but this gain.
        TensorInfo& gain = layer.tensor("self_attn.k_norm.weight");
        gain.mean = 1 / std::sqrt(static_cast<float>(gain.cols));
        gain.spread *= gain.mean;
      }
      Mlp::Options mlp{fields.size("intermediate_size", kMaxWidth), Nonlinearity::kGeluTanh};
      if (shares && fields.flag("use_double_wide_mlp", false)) mlp.width *= 2;
      if (sparse) mlp.tensor_class = TensorClass::kSharedExpert;
      layer.add({norm("pre_feedforward_layernorm"), layer.block<Mlp>("mlp", mlp),
                 norm(sparse ? "post_feedforward_layernorm_1" : "post_feedforward_layernorm")});
      if (sparse) {
        layer.branches.back().pairing = {mlp_column};
        layer.add({norm("pre_feedforward_layernorm_2"), layer.block<MixtureOfExperts>("", experts(fields, config)),
                   norm("post_feedforward_layernorm_2"), 1, Pairing{mlp_column, norm("post_feedforward_layernorm")}});
      }
      if (per_layer > 0) {
        layer.add({{}, layer.block<LayerEmbeddingGate>("per_layer", {per_layer}), norm("post_per_layer_input_norm")});
      }
      layer.branches.back().residual_gain = layer.declare({.role = "layer_scalar", .mean = 1});
      layer.tensors.back().branch -= 1;
      if (!shares) continue;
      for (const char* part : {"k_proj", "v_proj", "k_norm"}) {
        config.spare_tensors.push_back({fmt::format("layers.{}.self_attn.{}.", layer.index, part)});
      }
    }
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    Json& text = text_fields(json);
    fields.add_defaults(text);
    spell_out_sizes(fields, config, text);
    const std::vector<bool> full = full_attention(fields);
    const AttentionShape wide = shape_of(fields, config, config.layer_count() - 1, true);
    if (!fits_flat_keys(fields, config, wide.head_dim, wide.kv_heads)) {
      fail(ErrorKind::kInput,
           "config.json: per_layer_config gives heads that MLX loaders cannot build; they know one "
           "size for all full layers, and another number of key heads only with attention_k_eq_v");
    }
    text["model_type"] = is_unified(config.model_type) ? "gemma4_unified_text" : "gemma4_text";
    text["layer_types"] = layer_types(full, "sliding_attention");
    text["global_head_dim"] = wide.head_dim;
    text["num_global_key_value_heads"] = wide.kv_heads;
    json["model_type"] = config.model_type;
    json["tie_word_embeddings"] = config.tied_embeddings;
    json["vocab_size"] = config.vocab;
    // mlx-vlm builds an audio tower unless this is null.
    if (config.nested) json["audio_config"] = nullptr;
    if (is_unified(config.model_type) && json.value("vision_config", Json()).is_object()) {
      // transformers derives it, and mlx-vlm reads it.
      const ConfigFields embedder = ConfigFields(json, "config.json").object("vision_config");
      const int64_t side =
          embedder.size("patch_size", kMaxHidden, 16) * embedder.size("pooling_kernel_size", kMaxHidden, 3);
      json["vision_config"]["model_patch_size"] = side;
    }
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json& json,
             LoaderFindings& findings) const override {
    check_keys(fields,
               {"num_kv_shared_layers", "use_double_wide_mlp", "final_logit_softcapping", "num_key_value_heads"},
               findings);
    const Json* kinds = fields.find("layer_types");
    findings.require(
        kinds && kinds->back() == "full_attention",
        "config.json has no layer_types that end in full_attention, so mlx-lm builds other layers; add them");
    findings.require(fits_flat_keys(fields, config, fields.size("global_head_dim", kMaxHeadDim, 512),
                                    fields.size("num_global_key_value_heads", kMaxHeads,
                                                read_attention_shape(fields, config).kv_heads)),
                     "config.json sizes its heads only in per_layer_config, which mlx-lm ignores; add global_head_dim "
                     "and num_global_key_value_heads");
    findings.require(!config.nested || json.value("vocab_size", Json(262'144)) == config.vocab,
                     "config.json has no top-level vocab_size, so mlx-lm takes 262,144; add it");
    findings.note_if(
        !config.tied_embeddings,
        "mlx-vlm's Gemma 4, which LM Studio uses, always ties the head to the embedding, so it refuses this model or "
        "ignores its head");
    findings.note_if(config.experts > 0,
                     "mlx-swift-lm's text loader has no Gemma 4 experts up to 3.31.4, and refuses this model");
  }

  void change_layer_count(const ConfigFields& fields, int layers, Json& text) const override {
    const std::vector<bool> before = full_attention(fields);
    const ModelConfig sizes{.hidden = fields.size("hidden_size", kMaxHidden)};
    const AttentionShape wide = shape_of(fields, sizes, static_cast<int>(before.size()) - 1, true);
    text.erase("per_layer_config");
    text["global_head_dim"] = wide.head_dim;
    text["num_global_key_value_heads"] = wide.kv_heads;
    const std::vector<bool> full = full_attention(ConfigFields(text, "config.json"));
    text["layer_types"] = layer_types(full, "sliding_attention");
    // The same share of the layers reuses keys, as far as there are layers to take them from.
    int64_t sharing = ceil_div(int64_t{sharing_layers(fields)} * layers, std::ssize(before));
    while (!has_donors(full, layers - sharing)) --sharing;
    text["num_kv_shared_layers"] = sharing;
  }

 private:
  // The 12B model, whose images go through an embedder in the place of a tower.
  static bool is_unified(std::string_view model_type) { return model_type.starts_with("gemma4_unified"); }

  static void describe_wrapper(ModelConfig& config) {
    config.mlx_prefixes = {"language_model.model.", "language_model."};
    config.source_prefixes.body = "model.language_model.";
    config.vision.emplace();
    // transformers' own names for the embedder's parts, which its adapters have.
    for (const std::string part : {"patch_", "pos_"})
      config.vision->prefixes.emplace_back("embed_vision." + part, "vision_embedder." + part);
    config.vision->prefixes.emplace_back("embed_vision.multimodal_embedder.", "embed_vision.");
    for (const char* part : {"vision_tower.", "vision_embedder.", "embed_vision."})
      config.vision->prefixes.emplace_back(part, part);
    for (const char* part : {"audio_tower.", "embed_audio."}) config.spare_tensors.push_back({part, "the audio tower"});
  }

  // transformers makes the last layer full whatever the config says.
  static std::vector<bool> full_attention(const ConfigFields& fields) {
    std::vector<bool> full = read_full_attention(fields, "sliding_attention", 6);
    full.back() = true;
    return full;
  }

  static int sharing_layers(const ConfigFields& fields) {
    return fields.size("num_kv_shared_layers", kMaxLayers, {}, 0);
  }

  // Whether each kind of layer occurs among the first `own`.
  static bool has_donors(const std::vector<bool>& full, int64_t own) {
    return own > 0 && std::ranges::all_of(full, [&](bool kind) {
             return std::find(full.begin(), full.begin() + own, kind) != full.begin() + own;
           });
  }

  // transformers 5 saves the exceptions under per_layer_config, by layer. Before it, two keys covered the full layers.
  static AttentionShape shape_of(const ConfigFields& fields, const ModelConfig& config, int layer, bool full) {
    AttentionShape shape = read_attention_shape(fields, config);
    shape.scale = 1;
    shape.window = full ? 0 : fields.size("sliding_window", kMaxPositions);
    const ConfigFields exceptions = fields.object("per_layer_config");
    for (const auto& item : exceptions.json().items()) {
      if (item.key().empty() || item.key().find_first_not_of("0123456789") != std::string::npos) {
        fields.refuse("per_layer_config", "an object whose keys are layer numbers");
      }
      if (std::strtol(item.key().c_str(), nullptr, 10) != layer) continue;
      const ConfigFields own = exceptions.object(item.key().c_str());
      for (const auto& field : own.json().items()) {
        if (field.key() == "head_dim" || field.key() == "num_key_value_heads") continue;
        own.refuse(field.key().c_str(), "absent from per_layer_config");
      }
      shape.head_dim = own.size("head_dim", kMaxHeadDim, shape.head_dim);
      shape.kv_heads = own.size("num_key_value_heads", kMaxHeads, shape.kv_heads);
    }
    if (full && !fields.json().contains("per_layer_config")) {
      shape.head_dim = fields.size("global_head_dim", kMaxHeadDim, 512);
      if (fields.flag("attention_k_eq_v", false)) {
        shape.kv_heads = fields.size("num_global_key_value_heads", kMaxHeads, shape.kv_heads);
      }
    }
    if (shape.heads % shape.kv_heads != 0)
      fields.refuse("num_attention_heads", "a multiple of every layer's key heads");
    return shape;
  }

  // Whether mlx-lm builds the same heads, given these for the full layers.
  static bool fits_flat_keys(const ConfigFields& fields, const ModelConfig& config, int head_dim, int kv_heads) {
    const AttentionShape usual = read_attention_shape(fields, config);
    if (!fields.flag("attention_k_eq_v", false)) kv_heads = usual.kv_heads;
    const std::vector<bool> full = full_attention(fields);
    return std::ranges::all_of(config.layers, [&](const Layer& layer) {
      const bool wide = full[layer.index];
      const AttentionShape shape = shape_of(fields, config, layer.index, wide);
      return shape.head_dim == (wide ? head_dim : usual.head_dim) &&
             shape.kv_heads == (wide ? kv_heads : usual.kv_heads);
    });
  }

  // The "proportional" rotary spreads its frequencies over the whole head, and then turns only the first pairs.
  static Rotary rotary_of(const ConfigFields& fields, int head_dim, bool full) {
    static const Json usual = parse_json(R"({"rope_parameters": {"sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})",
                                         "the defaults");
    const ConfigFields all =
        (fields.given("rope_parameters") ? fields : ConfigFields(usual, "")).object("rope_parameters");
    const char* kind = full ? "full_attention" : "sliding_attention";
    const ConfigFields own = all.object(kind);
    if (!own.given("rope_theta")) all.refuse(kind, "an object with rope_theta, in rope_parameters");
    if (own.text("rope_type", "") != "proportional") return RopeConfig(fields, own, own, "rope_theta").rotary(head_dim);
    const double share = own.positive("partial_rotary_factor", 1), base = own.positive("rope_theta");
    if (share > 1 || head_dim % 2 != 0) own.refuse("partial_rotary_factor", "at most 1, of an even head_dim");
    Rotary rotary{std::vector<float>(head_dim / 2)};
    for (int i = 0; i < static_cast<int>(share * head_dim) / 2; ++i) {
      rotary.frequencies[i] = static_cast<float>(std::pow(base, -2.0 * i / head_dim) / own.positive("factor", 1));
    }
    return rotary;
  }

  // It widens config.carried by the keys and values that are shared.
  static std::vector<Attention::Options> attention_by_layer(const ConfigFields& fields, ModelConfig& config) {
    const std::vector<bool> full = full_attention(fields);
    const int own = config.layer_count() - sharing_layers(fields);
    if (!has_donors(full, own))
      fields.refuse("num_kv_shared_layers", "so few that each kind of layer has one with keys");
    std::vector<Attention::Options> all;
    int donors[2] = {};  // sliding, full
    for (int index = 0; index < config.layer_count(); ++index) {
      Attention::Options options{shape_of(fields, config, index, full[index])};
      options.rotary = rotary_of(fields, options.shape.head_dim, full[index]);
      options.qk_norm = config.norm;
      options.value_norm = true;
      int& donor = donors[full[index] ? 1 : 0];
      if (index < own) {
        donor = index;
        if (full[index] && fields.flag("attention_k_eq_v", false)) {
          options.projections = Attention::Projections::kValuesAreKeys;
        }
      } else {
        const AttentionShape& given = all[donor].shape;
        if (given.head_dim != options.shape.head_dim || given.kv_heads != options.shape.kv_heads) {
          fields.refuse("per_layer_config", "the same for the layers that share keys");
        }
        if (!all[donor].shared_column) {
          all[donor].shared_column = config.carried;
          config.carried += 2 * int64_t{given.kv_heads} * given.head_dim;
        }
        options.projections = Attention::Projections::kQueriesOnly;
        options.shared_column = all[donor].shared_column;
      }
      all.push_back(std::move(options));
    }
    return all;
  }

  static MixtureOfExperts::Options experts(const ConfigFields& fields, const ModelConfig& config) {
    const int count = fields.size("num_experts", kMaxExperts);
    MixtureOfExperts::Options options{count, fields.size("top_k_experts", count),
                                      fields.size("moe_intermediate_size", kMaxWidth)};
    options.renormalize = true;
    options.router = "router.proj";
    options.router_norm = config.norm.epsilon;
    options.stack = "experts.switch_glu";
    options.nonlinearity = Nonlinearity::kGeluTanh;
    add_fused_sources(options);
    add_numbered_sources(options);
    return options;
  }
};

}  // namespace

std::unique_ptr<Family> gemma4_family() { return std::make_unique<Gemma4>(); }

}  // namespace bitsmith
