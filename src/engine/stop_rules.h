#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/request.h"

namespace bitsmith {

inline constexpr int kMaxStopStrings = 32;
inline constexpr int kMaxStopStringBytes = 256;

void check_stop_strings(const std::vector<std::string>& stops);

// Passes text on up to the first stop string, and holds back only what may turn out to begin one.
class StopStrings {
 public:
  explicit StopStrings(std::vector<std::string> stops) : stops_(std::move(stops)) {}

  std::string add(std::string_view text);
  bool found() const { return !found_.empty(); }
  const std::string& which() const { return found_; }
  // What was held back.
  std::string finish() { return std::move(held_); }

 private:
  std::vector<std::string> stops_;
  std::string held_, found_;
};

// Follows the answer's tokens, and dictates those that close a think block which has run too long.
class ThinkingBudget {
 public:
  explicit ThinkingBudget(ThinkingLimit limit) : limit_(std::move(limit)), open_(limit_.starts_open) {}

  std::optional<Token> forced_token();
  void add(Token token);

 private:
  ThinkingLimit limit_;
  bool open_;
  int64_t spent_ = 0;
  size_t matched_ = 0;           // of before_open
  std::vector<Token> to_force_;  // last first
};

}  // namespace bitsmith
