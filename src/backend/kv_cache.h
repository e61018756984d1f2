#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/aligned_buffer.h"

namespace bitsmith {

// One attention layer's keys and values, in blocks of positions. The back end chooses the layout inside a block.
// Copies share their blocks until one is written, so a snapshot costs little.
class KvCache {
 public:
  static constexpr int kBlockPositions = 64;

  // Makes the blocks of positions first…end−1 exist and belong to this cache alone. New blocks are zero.
  void prepare(int64_t first, int64_t end, int64_t block_bytes);
  // Frees the blocks that end before `position`.
  void drop_before(int64_t position);
  // Frees the blocks that hold nothing before `position`. What lies past it in the last one is never read.
  void cut_back(int64_t position);

  // The blocks dropped()…blocks()−1 are held.
  int64_t dropped() const { return dropped_; }
  int64_t blocks() const { return std::ssize(blocks_); }
  int64_t block_bytes() const { return blocks() > dropped_ ? static_cast<int64_t>(blocks_.back()->bytes()) : 0; }
  // Null once it is dropped.
  uint8_t* block(int64_t index) const { return index < dropped_ ? nullptr : blocks_[index]->as<uint8_t>(); }
  // Counts shared blocks in full.
  int64_t bytes() const { return (blocks() - dropped_) * block_bytes(); }

 private:
  std::vector<std::shared_ptr<AlignedBuffer>> blocks_;
  int64_t dropped_ = 0;
};

}  // namespace bitsmith
