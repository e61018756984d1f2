#include "model/profile.h"

namespace bitsmith {

std::string_view operation_name(Operation operation) {
  constexpr std::string_view kNames[kOperationCount] = {"deltanet_projections",
                                                        "delta_rule",
                                                        "attention_projections",
                                                        "attention",
                                                        "router",
                                                        "routed_experts",
                                                        "mlp",
                                                        "head",
                                                        "other"};
  return kNames[static_cast<int>(operation)];
}

}  // namespace bitsmith
