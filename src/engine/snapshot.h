#pragma once

#include <span>
#include <vector>

#include "engine/request.h"
#include "model/forward.h"

namespace bitsmith {

// A start that two prompts share is worth a snapshot, and a split pass, only if it saves this many tokens.
inline constexpr int64_t kMinSharedTokens = 32;

int64_t shared_length(std::span<const Token> a, std::span<const Token> b);

// A sequence's state with the tokens that made it, all of them prompt rows. Decode rows sum in another order, so a
// fresh run would not repeat them.
struct SequenceSnapshot {
  std::vector<Token> tokens;
  SequenceState state;
  bool byte_cache = false;  // as in the engine that made it; no other can start from it

  // How many tokens it saves a sequence whose first `shared` are the same. Recurrent state serves whole or not at all.
  int64_t usable_length(int64_t shared) const {
    return shared == std::ssize(tokens) || state.can_cut_back() ? shared : 0;
  }
  // For a usable length.
  SequenceState state_after(int64_t length) const;
};

// Where to take snapshots of a prompt whose state cannot be cut back. `position` tokens are done, and an earlier prompt
// began with the same `shared`.
std::vector<int64_t> snapshot_points(const Request& request, int64_t position, int64_t shared);

}  // namespace bitsmith
