#pragma once

#include "blocks/layer.h"

namespace bitsmith {

// Chooses the keys that each query of an attention layer sees. Positions are taken in groups, each with the mean of its
// small keys. A query sees the groups that score highest against its own small heads, and the last, unfinished one.
class Indexer {
 public:
  struct Options {
    int heads = 0, head_dim = 0;
    int group = 1;  // positions; it divides KvCache::kBlockPositions
    int top_groups = 0;
    NormOptions norm = {};
    int state = 0;  // see SequenceState::layers
  };

  Indexer(Layer& layer, const std::string& path, const Options& options, Rotary rotary);

  // Adds the batch's keys to its state, and sets shape.mask unless every query sees all keys.
  void choose(const Tensors& tensors, ConstRows x, AttentionShape& shape, const Pass& pass) const;
  int64_t state_floats(int64_t positions) const { return block_floats() * positions / KvCache::kBlockPositions; }
  int64_t scratch_floats() const { return int64_t{options_.heads + 2} * options_.head_dim; }

 private:
  // A block of the cache holds each position's key, and then each finished group's.
  int64_t block_floats() const {
    return int64_t{KvCache::kBlockPositions + KvCache::kBlockPositions / options_.group} * options_.head_dim;
  }
  float* key_at(const KvCache& cache, int64_t position) const;
  float* group_key_at(const KvCache& cache, int64_t group) const;
  bool sees_all(const Slice& slice) const {
    return (slice.position + slice.length) / options_.group <= options_.top_groups;
  }
  void append(const Tensors& tensors, const Slice& slice, ConstRows keys, KvCache& cache, const Pass& pass) const;
  void mark_chosen(const Slice& slice, ConstRows queries, const KvCache& cache, uint64_t* mask, int64_t stride,
                   const Pass& pass) const;

  Options options_;
  Rotary rotary_;
  Slot projection_;
  Norm query_norm_, key_norm_;
};

}  // namespace bitsmith
