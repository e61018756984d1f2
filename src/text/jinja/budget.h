#pragma once

#include <cstdint>

namespace bitsmith::jinja {

// Work is counted in bytes made or read. A step of the template, or a new value, counts as this many.
inline constexpr int64_t kStepCost = 64;

// While it lives, spend() on this thread draws on it. This bounds both the time and the memory of a rendering.
class Budget {
 public:
  explicit Budget(int64_t work);
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  int64_t spent() const { return spent_; }
  void set_limit(int64_t work) { limit_ = work; }

 private:
  friend void spend(uint64_t work);
  int64_t limit_, spent_ = 0;
  Budget* outer_;
};

// Throws once the budget is gone.
void spend(uint64_t work);

}  // namespace bitsmith::jinja
