#include "families/decoder.h"

namespace bitsmith {

namespace {

// Llama, with biases on the queries, keys and values.
class Qwen2 : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"qwen2"}; }

  std::string_view defaults(std::string_view) const override {
    return R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "max_window_layers": 28})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    Attention::Options attention = read_attention(fields, config);
    attention.qkv_bias = true;
    attention.output_bias = false;
    require_no_window(fields, config, fields.size("max_window_layers", kMaxPositions, {}, 0));
    const Mlp::Options mlp = read_mlp(fields);
    for (Layer& layer : config.layers) {
      add_mixer<Attention>(layer, config, "self_attn", attention);
      add_feed_forward<Mlp>(layer, config, "mlp", mlp);
    }
    config.gguf = {"qwen2", attention.shape, RopeConfig(fields).base()};
  }

  void check(const ConfigFields& fields, const ModelConfig& config, const Json&,
             LoaderFindings& findings) const override {
    check_flat_config(fields, findings);
    check_plain_head_dim(fields, config, findings);
    findings.note_if(RopeConfig(fields).type() == "yarn",
                     "mlx-swift-lm's Qwen2 ignores YaRN, so it computes other logits than were measured");
  }
};

}  // namespace

std::unique_ptr<Family> qwen2_family() { return std::make_unique<Qwen2>(); }

}  // namespace bitsmith
