#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/types.h"
#include "blocks/layer.h"
#include "families/gguf_layout.h"

namespace bitsmith {

// The slots outside the layers.
inline constexpr Slot kEmbeddingSlot = 0, kFinalNormSlot = 1, kHeadSlot = 2;

// What comes before "layers.0" and before "lm_head" in a checkpoint's names.
struct NamePrefixes {
  std::string body = "model.", head;

  // The full name of a tensor, or of something else that lies beside it and is called `inner` there.
  std::string name_of(const TensorInfo& tensor) const { return name_of(tensor, tensor.role); }
  std::string name_of(const TensorInfo& tensor, std::string_view inner) const;
};

// The tensors of a vision tower, which can be carried along but are never run.
struct VisionTower {
  std::vector<std::pair<std::string, std::string>> prefixes;  // as stored, and in MLX; the first that fits counts
  std::string patch_convolution;                              // the end of its name; MLX wants its channels last
  bool needs_plain_embedding = false;  // mlx-vlm copies it into the head, and leaves any scales behind
};

// A model as its family describes it: checked, with defaults filled in, and put together from blocks.
struct ModelConfig {
  std::string model_type;  // as MLX names it; outside its family's file, for messages only
  int hidden = 0, vocab = 0;
  int64_t max_positions = 0;  // with any lengthening by YaRN
  bool tied_embeddings = false;
  bool nested = false;            // the text model's fields stand under text_config
  std::vector<Token> eos_tokens;  // from config.json alone

  NormOptions norm;  // of the final norm, and usually of all others
  float embedding_scale = 1, logit_scale = 1;
  std::optional<float> mlx_embedding_scale;  // what MLX builds run with, if that is another number
  bool mlx_lm_protects_head = false;         // see TensorInfo
  std::vector<Layer> layers;
  NamePrefixes mlx_prefixes, source_prefixes;
  std::optional<VisionTower> vision;
  GgufLayout gguf;

  // Derived from the above by complete().
  Layer outer;  // the embedding, the final norm and the head
  std::optional<Norm> final_norm;
  int experts = 0, top_k = 0, mlp_width = 0;  // the largest of any layer

  void complete();
  int layer_count() const { return static_cast<int>(layers.size()); }
  // `index` may be kOutsideLayers.
  const Layer& layer(int index) const { return index == kOutsideLayers ? outer : layers[index]; }
  // Every tensor of the text model: the embedding, each layer in order, the final norm, and the head unless it is tied.
  std::vector<TensorInfo> tensors() const;
  // What one decoded token reads of a tensor that takes `stored_bytes`.
  int64_t decode_bytes(const TensorInfo& tensor, int64_t stored_bytes) const;
  // A stored tensor's name in an MLX build, if it belongs to the vision tower.
  std::optional<std::string> vision_name(std::string_view stored_name) const;
};

}  // namespace bitsmith
