#include <nlohmann/json.hpp>

#include "families/decoder.h"

namespace bitsmith {

namespace {

// Llama, with no rotary in some layers.
class SmolLm3 : public Family {
 public:
  std::vector<std::string_view> model_types() const override { return {"smollm3"}; }

  std::string_view defaults(std::string_view) const override {
    return R"({"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true})";
  }

  void describe(const ConfigFields& fields, ModelConfig& config) const override {
    read_full_attention(fields);
    if (fields.given("sliding_window")) fields.require_flag("use_sliding_window", false);
    const Attention::Options rotated = read_attention(fields, config);
    Attention::Options plain = rotated;
    plain.rotary = {};
    Mlp::Options mlp = read_mlp(fields);
    mlp.bias = fields.flag("mlp_bias", false);
    // Despite its name, the list has a 1 for each layer that does rotate.
    const std::vector<int> listed = fields.indices("no_rope_layers");
    if (fields.given("no_rope_layers") && listed.size() != config.layers.size()) {
      fields.refuse("no_rope_layers", "a list with one entry for each of num_hidden_layers");
    }
    const int interval = fields.size("no_rope_layer_interval", kMaxLayers + 1, 4);
    for (Layer& layer : config.layers) {
      const bool rotates = (listed.empty() ? (layer.index + 1) % interval : listed[layer.index]) != 0;
      add_mixer<Attention>(layer, config, "self_attn", rotates ? rotated : plain);
      add_feed_forward<Mlp>(layer, config, "mlp", mlp);
    }
  }

  void check(const ConfigFields& fields, const ModelConfig&, const Json&, LoaderFindings& findings) const override {
    check_flat_config(fields, findings, 10'000);
  }
};

}  // namespace

std::unique_ptr<Family> smollm3_family() { return std::make_unique<SmolLm3>(); }

}  // namespace bitsmith
