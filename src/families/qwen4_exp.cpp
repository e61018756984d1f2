#include <algorithm>
#include <nlohmann/json.hpp>

#include "blocks/delta_net.h"
#include "blocks/ngram_embedding.h"
#include "families/qwen_parts.h"

namespace bitsmith {

namespace {

// Qwen3.5's MoE on several residual streams, with an indexer before attention, and n-gram embeddings in a few layers.
class Qwen4Exp : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"qwen4_exp", "qwen4_exp_text"}; }

  std::string_view defaults(std::string_view) const override {
    return R"({"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 1.0, "num_key_value_heads": 2,
               "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512, "norm_topk_prob": true,
               "shared_expert_intermediate_size": 512, "hc_count": 4, "hc_lowrank": 320, "ple_conv_kernel_size": 4,
               "ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20000000, "split_ngram_parts": 512,
               "make_ngram_vocab_size_divisible_by": 128, "seed": 1234})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    config.model_type = "qwen4_exp";
    config.only_in_mlx_vlm = true;
    config.norm.gain = Gain::kMinusOneEverywhere;
    use_qwen_vision_names(config);
    config.streams = {fields.size("hc_count", kMaxStreams, {}, 2), fields.size("hc_lowrank", kMaxHidden), config.norm};
    config.final_norm_name = "hyper_connection_mixer";
    Attention::Options attention = read_gated_attention(fields, config);
    Indexer::Options indexer = read_indexer(fields, config, attention.rotary);
    DeltaNet net = read_delta_net(fields, config);
    net.sigmoid_gate = gates_by_sigmoid(fields);
    MixtureOfExperts::Options experts = read_experts_with_shared(fields);
    experts.renormalize = fields.flag("norm_topk_prob", true);

    const std::vector<bool> full = attention_layers(fields);
    const std::vector<int> with_ngrams = fields.indices("ple_layer_ids");
    int next_state = config.layer_count(), tables = 0;
    for (Layer& layer : config.layers) {
      const auto inlet = [&](const std::string& path) {
        return Inlet(layer, path, Inlet::stream_norm(layer, path, config.streams), config.streams);
      };
      // They are counted from 1.
      if (std::ranges::count(with_ngrams, layer.index + 1) > 0) {
        layer.add({{}, layer.block<NgramEmbedding>("ple", read_ngrams(fields, config, tables++, next_state++))});
      }
      if (full[layer.index]) {
        indexer.state = next_state++;
        attention.indexer = indexer;
        layer.add({inlet("attn_hyper_connection"), layer.block<Attention>("self_attn", attention)});
      } else {
        layer.add({inlet("attn_hyper_connection"), layer.block<GatedDeltaNet>("linear_attn", {net})});
      }
      layer.add({inlet("mlp_hyper_connection"), layer.block<MixtureOfExperts>("mlp", experts)});
    }
    config.carries_tokens = tables > 0;
    config.carried = config.carries_tokens ? 1 : 0;
  }

  void write_mlx_config(const ConfigFields& fields, const ModelConfig& config, Json& json) const override {
    Json text = hybrid_text_config(fields, config);
    fields.add_defaults(text);
    text["layer_types"] = layer_types(attention_layers(fields), "linear_attention");
    text["output_gate_type"] = gates_by_sigmoid(fields) ? "sigmoid" : "silu";
    nest_text_config(text, config, json);
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    findings.notes.emplace_back("mlx-lm has no qwen4_exp, so this model loads in mlx-vlm and not in mlx-lm");
    note_unknown_to_swift(config, findings);
    findings.require(
        fields.given("output_gate_type") && fields.given("split_ngram_parts"),
        "config.json lacks output_gate_type or split_ngram_parts, for which mlx-vlm has defaults of its own; add them");
    RopeConfig(fields).check(findings);
  }

  void change_layer_count(const ConfigFields& fields, int layers, Json& text) const override {
    std::vector<int> with_ngrams = fields.indices("ple_layer_ids");
    std::erase_if(with_ngrams, [&](int number) { return number > layers; });
    text["ple_layer_ids"] = with_ngrams;
  }

 private:
  static constexpr int kMaxStreams = 16, kMaxNgram = 8, kMaxShards = 1024;

  static bool gates_by_sigmoid(const ConfigFields& fields) {
    const std::string gate = fields.text("output_gate_type", "silu");
    if (gate != "silu" && gate != "sigmoid") fields.refuse("output_gate_type", "silu or sigmoid");
    return gate == "sigmoid";
  }

  // Each library has a name of its own for them.
  static std::vector<bool> attention_layers(const ConfigFields& fields) {
    Json json = fields.json();
    for (Json& kind : json["layer_types"]) {
      if (kind == "indexed_attention" || kind == "qwen_sparse_attention") kind = "full_attention";
    }
    return read_hybrid_layers({json, "config.json"});
  }

  static Indexer::Options read_indexer(const ConfigFields& fields, const ModelConfig& config, const Rotary& rotary) {
    fields.size("indexer_kv_heads", 1);
    const int group = fields.size("indexer_compress_ratio", KvCache::kBlockPositions),
              budget = fields.size("indexer_budget", kMaxPositions);
    if (KvCache::kBlockPositions % group != 0 || budget % group != 0) {
      fields.refuse("indexer_compress_ratio", "a power of two that divides indexer_budget");
    }
    return {fields.size("indexer_n_heads", kMaxHeads),
            fields.size("indexer_head_dim", kMaxHeadDim, {}, 2 * static_cast<int>(rotary.frequencies.size())), group,
            budget / group, config.norm};
  }

  static NgramEmbedding::Options read_ngrams(const ConfigFields& fields, const ModelConfig& config, int number,
                                             int state) {
    constexpr int kMaxTables = 16, kMaxHeadsForEach = 64;
    if (number >= kMaxTables) fields.refuse("ple_layer_ids", "at most 16 layers");
    const std::vector<int> ends = fields.indices("eos_token_id");
    if (ends.empty() || ends.front() < 0 || ends.front() >= config.vocab)
      fields.refuse("eos_token_id", "a token, since n-grams end there");
    NgramTable::Options table{.longest = fields.size("ngram_size", kMaxNgram, {}, 2),
                              .heads_for_each = fields.size("heads_per_ngram", kMaxHeadsForEach),
                              .width = fields.size("ple_embed_dim", kMaxHidden, config.hidden),
                              .least_rows = fields.size("ngram_vocab_size_base", kMaxPositions),
                              .row_step = fields.size("make_ngram_vocab_size_divisible_by", kMaxWidth),
                              .number = number,
                              .vocab = config.vocab,
                              .seed = fields.size("seed", INT32_MAX, {}, 0),
                              .end_token = ends.front(),
                              .state = state};
    const int64_t heads = int64_t{table.longest - 1} * table.heads_for_each;
    if (table.width % heads != 0)
      fields.refuse("ple_embed_dim", "a multiple of (ngram_size - 1) times heads_per_ngram");
    table.shards =
        fields.size("split_ngram_parts", static_cast<int>(std::min<int64_t>(kMaxShards, heads * table.least_rows)));
    return {table, config.streams.count, fields.size("ple_conv_kernel_size", kMaxConvWidth, {}, 2), config.norm};
  }
};

}  // namespace

std::unique_ptr<Family> qwen4_exp_family() { return std::make_unique<Qwen4Exp>(); }

}  // namespace bitsmith
