#pragma once

#include "families/decoder.h"

namespace bitsmith {

// The names of a text model beside Qwen's vision tower.
void use_qwen_vision_names(ModelConfig& config);
// Makes `text` the text_config of `json`. MLX loaders know only that form, even for a model without a vision tower.
void nest_text_config(Json text, const ModelConfig& config, Json& json);

// From Qwen3.5 on: gated attention, and experts beside a shared one.
Attention::Options read_gated_attention(const ConfigFields& fields, ModelConfig& config);
MixtureOfExperts::Options read_experts_with_shared(const ConfigFields& fields);
// Their text model's fields, with its sizes and rotary spelled out.
Json hybrid_text_config(const ConfigFields& fields, const ModelConfig& config);

}  // namespace bitsmith
