#include "text/jinja/budget.h"

#include "base/error.h"

namespace bitsmith::jinja {

namespace {

thread_local Budget* current_budget = nullptr;

}  // namespace

Budget::Budget(int64_t work) : limit_(work), outer_(current_budget) { current_budget = this; }

Budget::~Budget() { current_budget = outer_; }

void spend(uint64_t work) {
  Budget* budget = current_budget;
  if (budget == nullptr) return;
  if (work > static_cast<uint64_t>(budget->limit_ - budget->spent_)) {
    fail(ErrorKind::kInput, "the template is past its limit of work ({} steps or {} bytes of text)",
         budget->limit_ / kStepCost, budget->limit_);
  }
  budget->spent_ += static_cast<int64_t>(work);
}

}  // namespace bitsmith::jinja
