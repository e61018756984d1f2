#include "backend/kv_cache.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/types.h"

namespace bitsmith {

void KvCache::prepare(int64_t first, int64_t end, int64_t block_bytes) {
  BITSMITH_CHECK(first <= std::ssize(blocks_) * kBlockPositions);
  for (int64_t index = first / kBlockPositions; index < ceil_div(end, kBlockPositions); ++index) {
    if (index == std::ssize(blocks_)) blocks_.emplace_back();
    std::shared_ptr<AlignedBuffer>& block = blocks_[index];
    BITSMITH_CHECK(!block || block->bytes() == static_cast<size_t>(block_bytes));
    if (block.use_count() == 1) continue;
    auto own = std::make_shared<AlignedBuffer>();
    auto* data = own->reserve<uint8_t>(block_bytes);
    if (block) {
      std::memcpy(data, block->as<uint8_t>(), block_bytes);
    } else {
      std::memset(data, 0, block_bytes);
    }
    block = std::move(own);
  }
}

void KvCache::drop_before(int64_t position) {
  blocks_.resize(std::max(blocks(), position / kBlockPositions));
  while (dropped_ < position / kBlockPositions) blocks_[dropped_++].reset();
}

void KvCache::cut_back(int64_t position) {
  BITSMITH_CHECK(dropped_ == 0);
  blocks_.resize(std::min(blocks(), ceil_div(position, kBlockPositions)));
}

}  // namespace bitsmith
