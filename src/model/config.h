#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "base/types.h"

namespace bitsmith {

struct LayerKind {
  bool delta_net = false;  // else attention
  bool experts = false;    // else one MLP
};

// Everything in which the families differ, checked and with defaults filled in.
struct ModelConfig {
  std::string model_type;  // as MLX names it; for messages and output only

  int hidden = 0, vocab = 0;
  int64_t max_positions = 0;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  std::vector<LayerKind> layers;
  std::vector<Token> eos_tokens;  // from config.json alone

  int heads = 0, kv_heads = 0, head_dim = 0;
  bool attention_gate = false;  // q_proj holds a query and a gate for each head
  bool qk_norm = false, qkv_bias = false, attention_out_bias = false;
  std::vector<float> rope_frequencies;      // radians a position for each rotated pair, with any scaling applied
  double rope_base = 0, rope_fraction = 1;  // as the config gave them, to write them out again
  float rope_magnitude = 1;                 // YaRN's factor on the rotated values

  int delta_key_heads = 0, delta_value_heads = 0, delta_key_dim = 0, delta_value_dim = 0, conv_width = 0;

  int mlp_width = 0;
  bool mlp_bias = false;
  int experts = 0, top_k = 0, expert_width = 0, shared_expert_width = 0;  // a width of 0: no shared expert
  bool renormalize_routes = false;

  // Qwen3.5: sources store most gains minus one, and MLX names start with "language_model.".
  bool shifted_norms = false;

  int layer_count() const { return static_cast<int>(layers.size()); }
};

// The object that holds the text model's fields: text_config if there is one, else the whole.
const Json& text_fields(const Json& config);

// `name` is the file, for errors. An option that would change the maths and is not implemented is an error.
ModelConfig parse_model_config(const Json& config, std::string_view name);

}  // namespace bitsmith
