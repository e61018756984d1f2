#include "families/model_config.h"

#include <fmt/format.h>

#include <algorithm>

namespace bitsmith {

std::string NamePrefixes::name_of(const TensorInfo& tensor, std::string_view inner) const {
  if (tensor.layer != kOutsideLayers) return fmt::format("{}layers.{}.{}", body, tensor.layer, inner);
  return fmt::format("{}{}", tensor.slot == kHeadSlot ? head : body, inner);
}

std::string_view without_wrappers(std::string_view name) {
  while (name.starts_with("model.") || name.starts_with("language_model.") || name.starts_with("backbone.")) {
    name.remove_prefix(name.find('.') + 1);
  }
  return name;
}

void ModelConfig::complete() {
  outer = {kOutsideLayers, hidden};
  outer.declare_input(embedding_name, TensorClass::kEmbeddings, vocab);
  const Norm last =
      streams.count > 1 ? Inlet::stream_norm(outer, final_norm_name, streams) : outer.norm(final_norm_name, norm);
  outer.declare_input("lm_head", TensorClass::kHead, vocab);
  outer.tensors[kHeadSlot].mlx_lm_protects = mlx_lm_protects_head;
  final_norm = streams.count > 1 ? Inlet(outer, final_norm_name, last, streams, false) : last;
  if (per_layer) layer_embeddings.emplace(outer, *per_layer);
  for (TensorInfo& tensor : outer.tensors) tensor.name = mlx_prefixes.name_of(tensor);
  for (Layer& layer : layers) {
    for (TensorInfo& tensor : layer.tensors) {
      tensor.name = mlx_prefixes.name_of(tensor);
      if (tensor.tensor_class == TensorClass::kRoutedExperts) {
        experts = std::max(experts, static_cast<int>(tensor.count));
        top_k = std::max(top_k, static_cast<int>(tensor.active));
      } else if (tensor.tensor_class == TensorClass::kMlp && tensor.writes) {
        mlp_width = std::max(mlp_width, static_cast<int>(tensor.cols));
      }
    }
  }
}

std::vector<TensorInfo> ModelConfig::tensors() const {
  std::vector<TensorInfo> all{outer.tensors[kEmbeddingSlot]};
  all.insert(all.end(), outer.tensors.begin() + kHeadSlot + 1, outer.tensors.end());
  for (const Layer& layer : layers) all.insert(all.end(), layer.tensors.begin(), layer.tensors.end());
  all.push_back(outer.tensors[kFinalNormSlot]);
  if (!tied_embeddings) all.push_back(outer.tensors[kHeadSlot]);
  return all;
}

int64_t ModelConfig::body_multiply_adds() const {
  int64_t total = 0;
  for (const Layer& each : layers) {
    for (const TensorInfo& tensor : each.tensors) {
      if (tensor.is_matrix() && !tensor.streamed) total += tensor.active * tensor.rows * tensor.cols;
    }
  }
  return total;
}

int64_t ModelConfig::decode_bytes(const TensorInfo& tensor, int64_t stored_bytes) const {
  if (!tensor.is_matrix()) return 0;
  if (tensor.tensor_class != TensorClass::kEmbeddings) return stored_bytes / tensor.count * tensor.active;
  return stored_bytes / tensor.rows + (tied_embeddings && tensor.slot == kEmbeddingSlot ? stored_bytes : 0);
}

std::optional<std::string> ModelConfig::vision_name(std::string_view stored_name) const {
  if (!vision) return {};
  stored_name = without_wrappers(stored_name);
  for (const auto& [stored, in_mlx] : vision->prefixes) {
    if (stored_name.starts_with(stored)) return in_mlx + std::string(stored_name.substr(stored.size()));
  }
  return {};
}

}  // namespace bitsmith
