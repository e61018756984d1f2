#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/types.h"
#include "blocks/layer_embedding.h"
#include "blocks/mtp_head.h"
#include "families/gguf_layout.h"

namespace bitsmith {

// The slots outside the layers. Any later ones are those of the per-layer embeddings, or of the streams.
inline constexpr Slot kEmbeddingSlot = 0, kFinalNormSlot = 1, kHeadSlot = 2;

// What comes before "layers.0" and before "lm_head" in a checkpoint's names.
struct NamePrefixes {
  std::string body = "model.", head;

  // The full name of a tensor, or of something else that lies beside it and is called `inner` there.
  std::string name_of(const TensorInfo& tensor) const { return name_of(tensor, tensor.path()); }
  std::string name_of(const TensorInfo& tensor, std::string_view inner) const;
};

// Without the "model.", "backbone." and "language_model." at its start, which each library and release stacks in its
// own way.
std::string_view without_wrappers(std::string_view name);

// The tensors of a vision tower, which can be carried along but are never run.
struct VisionTower {
  std::vector<std::pair<std::string, std::string>>
      prefixes;                   // as stored, without wrappers, and in MLX; the first that fits counts
  std::string patch_convolution;  // the end of its name, if it has one; MLX wants its channels last
  bool needs_config = false;      // mlx-vlm reads vision_config even if there is no tower
};

// Tensors that a source may hold and nothing runs.
struct SpareTensors {
  std::string name_part;
  std::string_view what = {};  // such as "the audio tower", if a user could miss them
};

// A model as its family describes it: checked, with defaults filled in, and put together from blocks.
struct ModelConfig {
  std::string model_type;  // as MLX names it; outside its family's file, for messages only
  // The files are MLX's, so where no config makes mlx-lm compute what transformers does, this is what mlx-lm computes.
  bool as_mlx_lm = false;
  int hidden = 0, vocab = 0;
  int64_t carried = 0;        // the width of Pass::carried
  int64_t max_positions = 0;  // with any lengthening by YaRN
  bool tied_embeddings = false;
  bool nested = false;  // the text model's fields stand under text_config

  NormOptions norm;  // of the final norm, and usually of all others
  float embedding_scale = 1, logit_scale = 1;
  float logit_cap = 0;  // unless it is 0, logits become cap · tanh(logit / cap)
  std::string embedding_name = "embed_tokens", final_norm_name = "norm";
  Norm embedding_norm;     // it has no gain
  Inlet::Streams streams;  // of the residual; with several, final_norm_name is the path of the head's Inlet
  // Pass::carried is the token's id. Such a model's maths depends on its eos_token_id, which a build then keeps.
  bool carries_tokens = false;
  std::optional<LayerEmbeddings::Options> per_layer;
  bool mlx_lm_protects_head = false;  // see TensorInfo
  bool mlx_lm_ignores_rope_scaling = false;
  bool only_in_mlx_vlm = false;
  std::vector<float> rotary_divisors;  // a GGUF file's, of each frequency; read_attention takes them if they fit
  // mlx-vlm copies a tied embedding's codes into a head of its own and leaves the scales behind, so a build stores it
  // again.
  bool repeats_embedding = false;
  bool loader_drops_prefix = false;  // a text loader looks a module's bits up without mlx_prefixes.head
  std::vector<Layer> layers;
  NamePrefixes mlx_prefixes, source_prefixes;
  std::optional<VisionTower> vision;
  std::optional<MtpHead> mtp;  // the files may or may not have it
  std::vector<SpareTensors> spare_tensors;
  GgufLayout gguf;

  // Derived from the above by complete().
  Layer outer;  // the embedding, the final norm and the head
  Inlet final_norm;
  std::optional<LayerEmbeddings> layer_embeddings;
  int experts = 0, top_k = 0, mlp_width = 0;  // the largest of any layer

  void complete();
  int layer_count() const { return static_cast<int>(layers.size()); }
  int64_t residual_width() const { return int64_t{hidden} * streams.count; }
  // What a row takes from layer to layer.
  int64_t row_floats() const { return residual_width() + carried; }
  // `index` may be kOutsideLayers.
  const Layer& layer(int index) const { return index == kOutsideLayers ? outer : layers[index]; }
  // Every tensor of the text model: the embeddings, each layer in order, the final norm, and the head unless it is
  // tied.
  std::vector<TensorInfo> tensors() const;
  // What one decoded token reads of a tensor that takes `stored_bytes`.
  int64_t decode_bytes(const TensorInfo& tensor, int64_t stored_bytes) const;
  // Of one token in the layers' matrices.
  int64_t body_multiply_adds() const;
  // A stored tensor's name in an MLX build, if it belongs to the vision tower.
  std::optional<std::string> vision_name(std::string_view stored_name) const;
};

}  // namespace bitsmith
