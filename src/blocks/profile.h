#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace bitsmith {

enum class Operation {
  kDeltaProjections,
  kDeltaRule,
  kAttentionProjections,
  kAttention,
  kRouter,
  kRoutedExperts,
  kMlp,  // the dense MLP or the shared expert
  kHead,
  kOther,  // embedding, norms, residual sums
};
inline constexpr int kOperationCount = static_cast<int>(Operation::kOther) + 1;
std::string_view operation_name(Operation operation);

// Where the passes that were given this profile spent their time.
struct Profile {
  struct Entry {
    double seconds = 0;
    int64_t bytes = 0;  // weights, keys, values and recurrent state, each counted once a pass
    int64_t multiply_adds = 0;
  };
  std::array<Entry, kOperationCount> entries;
  std::vector<std::vector<bool>> experts_reached;  // [layer][expert]; empty for a dense layer
};

// Charges its lifetime to one operation of a profile, if there is one.
class Timed {
 public:
  Timed(Profile* profile, Operation operation);
  ~Timed();
  Timed(const Timed&) = delete;
  Timed& operator=(const Timed&) = delete;

  void count(int64_t bytes, int64_t multiply_adds) const;

 private:
  Profile::Entry* entry_;
  double start_;
};

}  // namespace bitsmith
