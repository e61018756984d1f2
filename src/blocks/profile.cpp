#include "blocks/profile.h"

#include "base/system.h"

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

Timed::Timed(Profile* profile, Operation operation)
    : entry_(profile == nullptr ? nullptr : &profile->entries[static_cast<int>(operation)]),
      start_(entry_ == nullptr ? 0 : monotonic_seconds()) {}

Timed::~Timed() {
  if (entry_ != nullptr) entry_->seconds += monotonic_seconds() - start_;
}

void Timed::count(int64_t bytes, int64_t multiply_adds) const {
  if (entry_ == nullptr) return;
  entry_->bytes += bytes;
  entry_->multiply_adds += multiply_adds;
}

}  // namespace bitsmith
