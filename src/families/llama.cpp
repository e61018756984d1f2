#include "families/decoder.h"

namespace bitsmith {

namespace {

class Llama : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"llama"}; }

  std::vector<std::pair<std::string_view, std::string_view>> aliases() const override {
    return {{"iquestcoder", "llama"}, {"xverse", "llama"}};
  }

  std::string_view defaults(std::string_view) const override { return R"({"max_position_embeddings": 2048})"; }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    // IQuest's options.
    if (fields.given("clip_qkv")) fields.refuse("clip_qkv", "null");
    require_no_window(fields, config, 0);
    read_full_attention(fields);
    const Attention::Options attention = read_attention(fields, config);
    Mlp::Options mlp = read_mlp(fields);
    mlp.bias = fields.flag("mlp_bias", false);
    for (Layer& layer : config.layers) {
      add_mixer<Attention>(layer, config, "self_attn", attention);
      add_feed_forward<Mlp>(layer, config, "mlp", mlp);
    }
    config.gguf = {"llama", attention.shape, RopeConfig(fields).base()};
    config.gguf.interleave_rotary_pairs(attention.shape);
  }

  void check(const ConfigFields& fields, const ModelConfig&, const Json&, LoaderFindings& findings) const override {
    check_flat_config(fields, findings, 10'000);
    findings.note_if(RopeConfig(fields).type() == "yarn", "mlx-swift-lm's Llama refuses YaRN");
  }
};

}  // namespace

std::unique_ptr<Family> llama_family() { return std::make_unique<Llama>(); }

}  // namespace bitsmith
