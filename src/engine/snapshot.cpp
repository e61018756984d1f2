#include "engine/snapshot.h"

#include <algorithm>
#include <bit>

namespace bitsmith {

int64_t shared_length(std::span<const Token> a, std::span<const Token> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

SequenceState SequenceSnapshot::state_after(int64_t length) const {
  SequenceState copy = state;
  if (length < std::ssize(tokens)) copy.cut_back(length);
  return copy;
}

std::vector<int64_t> snapshot_points(const Request& request, int64_t position, int64_t shared) {
  // Each costs a copy of the recurrent state and cuts a pass in two, so a prompt gets few.
  constexpr int64_t kShortestInterval = 1024, kMostIntervals = 8;
  // The last token always runs, because its logits are needed.
  const int64_t most = std::ssize(request.prompt) - 1;
  std::vector<int64_t> points = request.shared_prefixes;
  points.push_back(shared);
  const auto interval =
      static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(kShortestInterval, most / kMostIntervals)));
  for (int64_t point = interval; point < most - kMinSharedTokens; point += interval) points.push_back(point);
  std::erase_if(points, [&](int64_t point) { return point < position + kMinSharedTokens || point > most; });
  points.push_back(std::min(request.reusable_tokens.value_or(most), most));
  return points;
}

}  // namespace bitsmith
