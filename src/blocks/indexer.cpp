#include "blocks/indexer.h"

#include <algorithm>

namespace bitsmith {

namespace {

constexpr int64_t kIndexBlock = KvCache::kBlockPositions;

void set_bits(uint64_t* words, int64_t first, int64_t end) {
  for (int64_t bit = first; bit < end; ++bit) words[bit / 64] |= uint64_t{1} << bit % 64;
}

}  // namespace

// Probes and calibration are too short for it to hide a key, so they cannot tell what rounding it costs.
Indexer::Indexer(Layer& layer, const std::string& path, const Options& options, Rotary rotary)
    : options_(options),
      rotary_(std::move(rotary)),
      projection_(layer.declare_uncalibrated(path + ".index_qk_proj", TensorClass::kUnquantized,
                                             int64_t{options.heads + 1} * options.head_dim, layer.hidden)),
      query_norm_(layer, path + ".q_layernorm", options.head_dim, options.norm),
      key_norm_(layer, path + ".k_layernorm", options.head_dim, options.norm) {}

float* Indexer::key_at(const KvCache& cache, int64_t position) const {
  return reinterpret_cast<float*>(cache.block(position / kIndexBlock)) + position % kIndexBlock * options_.head_dim;
}

float* Indexer::group_key_at(const KvCache& cache, int64_t group) const {
  const int64_t in_block = kIndexBlock / options_.group;
  return key_at(cache, group / in_block * kIndexBlock) + (kIndexBlock + group % in_block) * options_.head_dim;
}

void Indexer::choose(const Tensors& tensors, ConstRows x, AttentionShape& shape, const Pass& pass) const {
  const bool hides = !std::ranges::all_of(pass.batch, [&](const Slice& slice) { return sees_all(slice); });
  if (!hides && std::ranges::none_of(pass.batch, [](const Slice& slice) { return slice.state != nullptr; })) return;
  // As for a router, rounding its input would swap keys.
  const Product both = product_into(pass.scratch.inner[0], tensors.matrix(projection_), x);
  pass.project(Operation::kRouter, x, {both});
  const Timed timed(pass.profile, Operation::kAttention);
  const Rows queries = pass.scratch.inner[1].resize(x.rows, both.y.cols - options_.head_dim);
  if (hides) {
    query_norm_.forward(tensors, both.y.slice_cols(0, queries.cols), queries, pass.backend);
    pass.backend.rope(queries, options_.head_dim, pass.turns(rotary_, x.rows));
    for (const Slice& slice : pass.batch)
      shape.mask_stride = std::max(shape.mask_stride, ceil_div(slice.position + slice.length, 64));
    pass.scratch.key_mask.assign(x.rows * shape.mask_stride, 0);
    shape.mask = pass.scratch.key_mask.data();
  }
  for (int64_t row = 0, index = 0; const Slice& slice : pass.batch) {
    KvCache& cache = pass.state_of(options_.state, index++).cache;
    append(tensors, slice, both.y.slice_rows(row, slice.length).slice_cols(queries.cols, options_.head_dim), cache,
           pass);
    if (hides) {
      mark_chosen(slice, queries.slice_rows(row, slice.length), cache,
                  pass.scratch.key_mask.data() + row * shape.mask_stride, shape.mask_stride, pass);
    }
    row += slice.length;
  }
}

void Indexer::append(const Tensors& tensors, const Slice& slice, ConstRows keys, KvCache& cache,
                     const Pass& pass) const {
  const int64_t dim = options_.head_dim, size = options_.group, end = slice.position + slice.length;
  cache.prepare(slice.position, end, block_floats() * int64_t{sizeof(float)});
  for (int64_t t = 0; t < slice.length; ++t) std::ranges::copy(keys.row(t), key_at(cache, slice.position + t));
  for (int64_t group = slice.position / size; group < end / size; ++group) {
    const Rows mean(group_key_at(cache, group), 1, dim);
    pass.backend.fill(mean, 0);
    for (int64_t i = 0; i < size; ++i) pass.backend.add({key_at(cache, group * size + i), 1, dim}, mean);
    pass.backend.scale(mean, 1 / static_cast<float>(size));
    key_norm_.forward(tensors, mean, mean, pass.backend);
    const Slice start{nullptr, group * size, 1};
    pass.backend.rope(mean, options_.head_dim, Pass{pass.backend, pass.scratch, {&start, 1}}.turns(rotary_, 1));
  }
}

void Indexer::mark_chosen(const Slice& slice, ConstRows queries, const KvCache& cache, uint64_t* mask, int64_t stride,
                          const Pass& pass) const {
  constexpr int64_t kRowsAtOnce = 32;
  const int64_t size = options_.group, heads = options_.heads;
  RowBuffer keys, scores;
  keys.resize((slice.position + slice.length) / size, options_.head_dim);
  for (int64_t group = 0; group < keys.rows(); ++group)
    std::copy_n(group_key_at(cache, group), keys.cols(), keys[group]);
  for (int64_t first = 0; first < slice.length; first += kRowsAtOnce) {
    const int64_t count = std::min(kRowsAtOnce, slice.length - first);
    scores.resize(count * heads, keys.rows());
    if (!sees_all(slice)) {
      pass.backend.matmul(dense_view(keys), {queries[first], count * heads, keys.cols()}, scores,
                          {.phase = pass.mode.phase});
    }
    pass.backend.pool().parallel_for(count, [&](int64_t r, int) {
      const int64_t end = slice.position + first + r + 1, groups = end / size;
      uint64_t* words = mask + (first + r) * stride;
      if (groups <= options_.top_groups) return set_bits(words, 0, end);
      // The lowest first: the negated score, and then the earlier group.
      std::vector<std::pair<float, int64_t>> ranked(groups);
      for (int64_t group = 0; group < groups; ++group) {
        ranked[group].second = group;
        for (int64_t head = 0; head < heads; ++head)
          ranked[group].first -= std::max(0.F, scores[r * heads + head][group]);
      }
      std::ranges::nth_element(ranked, ranked.begin() + options_.top_groups);
      for (const auto& [score, group] : std::span(ranked).first(options_.top_groups))
        set_bits(words, group * size, (group + 1) * size);
      set_bits(words, groups * size, end);
    });
  }
}

}  // namespace bitsmith
