#include "blocks/tensor_info.h"

namespace bitsmith {

std::string_view class_name(TensorClass tensor_class) {
  constexpr std::string_view kNames[] = {"routed_experts", "shared_expert", "mlp",  "deltanet",
                                         "attention",      "embeddings",    "head", "unquantized"};
  return kNames[static_cast<int>(tensor_class)];
}

}  // namespace bitsmith
