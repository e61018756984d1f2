#include "blocks/attention.h"

#include <algorithm>

#include "base/error.h"

namespace bitsmith {

namespace {

// Contiguous rows seen as one row for each head.
Rows by_head(Rows rows, int heads) { return {rows.data, rows.rows * heads, rows.cols / heads}; }

ConstRows turns_of_batch(const Rotary& rotary, int64_t rows, const Pass& pass) {
  std::vector<RotaryTable>& tables = pass.scratch.rotary_tables;
  const auto found = std::ranges::find(tables, rotary, &RotaryTable::rotary);
  RotaryTable& table = found != tables.end() ? *found : tables.emplace_back(rotary);
  table.begin(rows);
  int64_t row = 0;
  for (const Slice& slice : pass.batch) {
    BITSMITH_CHECK(row + slice.length <= rows);
    for (int64_t t = 0; t < slice.length; ++t) table.set_position(row++, slice.position + t);
  }
  BITSMITH_CHECK(row == rows);
  return table.turns();
}

}  // namespace

Attention::Attention(Layer& layer, const std::string& path, const Options& options)
    : options_(options), layer_(layer.index) {
  BITSMITH_CHECK(options.qk_norm || !options.output_gate);
  constexpr TensorClass kClass = TensorClass::kAttention;
  query_ = layer.declare_reader(path + ".q_proj", kClass, (options.output_gate ? 2 : 1) * query_width());
  key_ = layer.declare_reader(path + ".k_proj", kClass, key_width());
  value_ = layer.declare_reader(path + ".v_proj", kClass, key_width());
  readers_ = {query_, key_, value_};
  writer_ = layer.declare_writer(path + ".o_proj", kClass, query_width());
  if (options.qk_norm) {
    query_norm_.emplace(layer, path + ".q_norm", options.shape.head_dim, *options.qk_norm);
    key_norm_.emplace(layer, path + ".k_norm", options.shape.head_dim, *options.qk_norm);
  }
  query_bias_ = layer.declare_bias(query_, options.qkv_bias);
  key_bias_ = layer.declare_bias(key_, options.qkv_bias);
  value_bias_ = layer.declare_bias(value_, options.qkv_bias);
  output_bias_ = layer.declare_bias(writer_, options.output_bias);
}

void Attention::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  const Product query = product_into(pass.scratch.wide[0], tensors.matrix(query_), x);
  const Product key = product_into(pass.scratch.narrow[0], tensors.matrix(key_), x);
  const Product value = product_into(pass.scratch.narrow[1], tensors.matrix(value_), x);
  pass.project(Operation::kAttentionProjections, x, {query, key, value});
  const Rows mixed = attend(tensors, query.y, key.y, value.y, pass);
  pass.write(Operation::kAttentionProjections, tensors, writer_, output_bias_, mixed, y);
}

Rows Attention::attend(const Tensors& tensors, Rows query, Rows key, Rows value, const Pass& pass) const {
  const Timed timed(pass.profile, Operation::kAttention);
  const AttentionShape& shape = options_.shape;
  Backend& backend = pass.backend;
  Workspace& scratch = pass.scratch;
  pass.add_bias(tensors, query_bias_, query);
  pass.add_bias(tensors, key_bias_, key);
  pass.add_bias(tensors, value_bias_, value);
  const Rows heads = by_head(query, shape.heads);
  const Rows q = options_.output_gate ? scratch.wide[1].resize(query.rows, query_width()) : query;
  if (query_norm_) query_norm_->forward(tensors, heads.slice_cols(0, shape.head_dim), by_head(q, shape.heads), backend);
  if (key_norm_) key_norm_->forward(tensors, key, key, backend);

  const ConstRows turns = turns_of_batch(options_.rotary, q.rows, pass);
  backend.rope(q, shape.head_dim, turns);
  backend.rope(key, shape.head_dim, turns);

  scratch.attention_slices.clear();
  for (const Slice& slice : pass.batch) {
    KvCache& cache = pass.state_of(layer_, scratch.attention_slices.size()).cache;
    scratch.attention_slices.push_back({&cache, slice.position, slice.length});
    // Scores and values each cost a multiply-add for every visible position; this counts by the middle row.
    const int64_t unseen = shape.first_visible(slice.position + slice.length / 2);
    timed.count(cache.bytes(), query_width() * slice.length * (2 * (slice.position - unseen) + slice.length + 1));
  }
  const Rows mixed = scratch.mixed.resize(q.rows, query_width());
  backend.attention(shape, scratch.attention_slices, q, key, value, mixed, pass.mode);
  if (options_.output_gate) {
    backend.sigmoid_gate(by_head(mixed, shape.heads), heads.slice_cols(shape.head_dim, shape.head_dim));
  }
  return mixed;
}

int64_t Attention::state_floats(int64_t positions) const {
  const int64_t held = positions - options_.shape.first_visible(positions);
  return 2 * key_width() * std::min(positions, held + 2 * int64_t{KvCache::kBlockPositions});
}

// Keys and values count twice: as outputs, and in the cache of a slice that has no state.
int64_t Attention::scratch_floats() const { return (options_.output_gate ? 4 : 2) * query_width() + 4 * key_width(); }

}  // namespace bitsmith
