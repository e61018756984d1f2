#include "blocks/attention.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace bitsmith {

namespace {

// Σ m mᵀ over the heads m that one head meets. Its own error passes the gain of its norm first.
RowBuffer head_metric(ConstRows met, int64_t head, int64_t size, std::span<const float> gains, Backend& backend) {
  RowBuffer metric(size, size);
  for (int64_t first = 0; first < met.cols; first += size) {
    const ConstRows one = met.slice_cols(first, size);
    backend.gemm(one, one, metric, {.transpose_a = true, .accumulate = true});
  }
  if (gains.empty()) return metric;
  const std::span<const float> own = gains.subspan(head * size % std::ssize(gains), size);
  scale_columns(metric, own);
  for (int64_t row = 0; row < size; ++row) backend.scale(metric.view().slice_rows(row, 1), own[row]);
  return metric;
}

}  // namespace

Attention::Attention(Layer& layer, const std::string& path, const Options& options)
    : options_(options), layer_(layer.index) {
  const Projections projections = options.projections;
  BITSMITH_CHECK(options.qk_norm || (!options.output_gate && !options.value_norm));
  BITSMITH_CHECK(projections == Projections::kThree || (!options.qkv_bias && !options.output_gate));
  constexpr TensorClass kClass = TensorClass::kAttention;
  const auto read = [&](const char* name, int64_t outputs) {
    input_projections_.push_back(layer.declare_input(path + name, kClass, outputs));
  };
  if (projections == Projections::kFused) {
    read(".qkv_proj", query_width() + 2 * key_width());
  } else {
    read(".q_proj", (options.output_gate ? 2 : 1) * query_width());
    if (projections != Projections::kQueriesOnly) read(".k_proj", key_width());
    if (projections == Projections::kThree) read(".v_proj", key_width());
  }
  if (options.gate_projection) {
    BITSMITH_CHECK(projections == Projections::kThree && !options.output_gate);
    read(".gate_proj", query_width());
    gate_ = input_projections_.back();
  }
  output_projection_ = layer.declare_output(path + "." + options.output_name, kClass, query_width());
  if (options.qk_norm) {
    const auto norm = [&](const char* name, int64_t all_heads) {
      if (!options.norms_have_gains) return Norm::without_gain(options.shape.head_dim, options.qk_norm->epsilon);
      return Norm(layer, path + name + options.norm_suffix,
                  options.norms_span_heads ? all_heads : options.shape.head_dim, *options.qk_norm);
    };
    query_norm_ = norm(".q", query_width());
    if (projections != Projections::kQueriesOnly) key_norm_ = norm(".k", key_width());
    if (options.value_norm) value_norm_ = Norm::without_gain(options.shape.head_dim, options.qk_norm->epsilon);
  }
  if (options.qkv_bias) {
    query_bias_ = layer.declare_bias(input_projections_[0], true);
    key_bias_ = layer.declare_bias(input_projections_[1], true);
    value_bias_ = layer.declare_bias(input_projections_[2], true);
  }
  output_bias_ = layer.declare_bias(output_projection_, options.output_bias);
  if (options.sinks) sinks_ = layer.declare({.role = path + ".sinks", .cols = options.shape.heads, .spread = 1});
  if (options.indexer) indexer_.emplace(layer, path + ".indexer", *options.indexer, options.rotary);
}

void Attention::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  AttentionShape shape = options_.shape;
  if (indexer_) indexer_->choose(tensors, x, shape, pass);
  const Rows mixed = attend(tensors, project(tensors, x, pass), shape, pass);
  if (gate_ != kNoSlot) {
    const Product gate = product_into(pass.scratch.wide[0], tensors.matrix(gate_), x);
    pass.project(Operation::kAttentionProjections, x, {gate});
    pass.backend.sigmoid_gate(mixed, gate.y);
  }
  finish(Operation::kAttentionProjections, tensors, mixed, y, pass);
}

void Attention::visit_head_metrics(const Tensors& tensors, ConstRows x, std::span<const int64_t> distances,
                                   const Pass& pass, HeadVisitor visit) const {
  const bool fused = options_.projections == Projections::kFused;
  // Keys that also serve as values, or in other layers, have errors that count elsewhere too.
  if (options_.shared_column || (!fused && options_.projections != Projections::kThree)) return;
  std::vector<Slice> places;
  for (const int64_t distance : distances) places.push_back({nullptr, distance, 1});
  const Pass apart{pass.backend, pass.scratch, places, pass.mode};
  const Inputs inputs = project(tensors, x, apart);
  // A key sees queries turned forward by their distance, and a query sees keys turned back.
  const Rows queries = finish_queries(tensors, inputs.query, apart);
  for (Slice& place : places) place.position = -place.position;
  finish_keys(tensors, inputs.key, inputs.value, apart);

  const auto gains = [&](const Norm& norm) {
    return norm.gain() == kNoSlot ? std::span<const float>() : tensors.values(norm.gain());
  };
  const int64_t size = options_.shape.head_dim, sharing = options_.shape.heads / options_.shape.kv_heads;
  for (int64_t head = 0; head < options_.shape.heads; ++head) {
    visit(
        input_projections_[0], head * size * (options_.output_gate ? 2 : 1),
        head_metric(inputs.key.slice_cols(head / sharing * size, size), head, size, gains(query_norm_), pass.backend));
  }
  for (int64_t head = 0; head < options_.shape.kv_heads; ++head) {
    visit(input_projections_[fused ? 0 : 1], (fused ? query_width() : 0) + head * size,
          head_metric(queries.slice_cols(head * sharing * size, sharing * size), head, size, gains(key_norm_),
                      pass.backend));
  }
}

Attention::Inputs Attention::project(const Tensors& tensors, ConstRows x, const Pass& pass) const {
  constexpr Operation kOperation = Operation::kAttentionProjections;
  const int64_t width = key_width();
  const Product first = product_into(pass.scratch.wide[0], tensors.matrix(input_projections_[0]), x);
  if (input_projections_.size() == 1) {
    pass.project(kOperation, x, {first});
    const bool fused = options_.projections == Projections::kFused;
    BITSMITH_CHECK(fused || pass.carried.rows == x.rows);
    const Rows both = fused ? first.y.slice_cols(query_width(), 2 * width)
                            : pass.carried.slice_cols(options_.shared_column.value_or(0), 2 * width);
    return {first.y.slice_cols(0, query_width()), both.slice_cols(0, width), both.slice_cols(width, width)};
  }
  const Product key = product_into(pass.scratch.narrow[0], tensors.matrix(input_projections_[1]), x);
  const Rows value = pass.scratch.narrow[1].resize(x.rows, width);
  if (options_.projections == Projections::kThree) {
    pass.project(kOperation, x, {first, key, {&tensors.matrix(input_projections_[2]), value}});
  } else {
    pass.project(kOperation, x, {first, key});
    pass.backend.copy(key.y, value);
  }
  return {first.y, key.y, value};
}

void Attention::rotate(Rows x, const Pass& pass) const {
  if (options_.rotary.frequencies.empty()) return;
  pass.backend.rope(x, options_.shape.head_dim, pass.turns(options_.rotary, x.rows));
}

Rows Attention::finish_queries(const Tensors& tensors, Rows query, const Pass& pass) const {
  pass.add_bias(tensors, query_bias_, query);
  Rows q = query;
  if (options_.output_gate) {
    const int heads = options_.shape.heads;
    q = pass.scratch.wide[1].resize(query.rows, query_width());
    query_norm_.forward(tensors, by_head(query, heads).slice_cols(0, options_.shape.head_dim), by_head(q, heads),
                        pass.backend);
  } else {
    query_norm_.forward(tensors, q, q, pass.backend);
  }
  rotate(q, pass);
  if (options_.query_growth == 0) return q;
  for (int64_t row = 0; const Slice& slice : pass.batch) {
    for (int64_t t = 0; t < slice.length; ++t, ++row) {
      const int64_t periods = (slice.position + t) / options_.growth_period;
      if (periods == 0) continue;
      pass.backend.scale(q.slice_rows(row, 1), 1 + options_.query_growth * std::log1p(static_cast<float>(periods)));
    }
  }
  return q;
}

void Attention::finish_keys(const Tensors& tensors, Rows key, Rows value, const Pass& pass) const {
  pass.add_bias(tensors, key_bias_, key);
  pass.add_bias(tensors, value_bias_, value);
  key_norm_.forward(tensors, key, key, pass.backend);
  value_norm_.forward(tensors, value, value, pass.backend);
  rotate(key, pass);
  if (!options_.shared_column) return;
  BITSMITH_CHECK(pass.carried.rows == key.rows);
  pass.backend.copy(key, pass.carried.slice_cols(*options_.shared_column, key.cols));
  pass.backend.copy(value, pass.carried.slice_cols(*options_.shared_column + key.cols, key.cols));
}

Rows Attention::attend(const Tensors& tensors, const Inputs& inputs, AttentionShape shape, const Pass& pass) const {
  const Timed timed(pass.profile, Operation::kAttention);
  const Rows q = finish_queries(tensors, inputs.query, pass);
  if (!reads_carried()) finish_keys(tensors, inputs.key, inputs.value, pass);
  if (sinks_ != kNoSlot) shape.sinks = tensors.values(sinks_);
  const Rows mixed = pass.scratch.mixed.resize(q.rows, query_width());
  pass.attend(layer_, shape, q, inputs.key, inputs.value, mixed, timed);
  if (options_.output_gate) {
    pass.backend.sigmoid_gate(by_head(mixed, shape.heads),
                              by_head(inputs.query, shape.heads).slice_cols(shape.head_dim, shape.head_dim));
  }
  return mixed;
}

int64_t Attention::state_floats(int64_t positions) const {
  const int64_t held = positions - options_.shape.first_visible(positions);
  return 2 * key_width() * std::min(positions, held + 2 * int64_t{KvCache::kBlockPositions}) +
         (indexer_ ? indexer_->state_floats(positions) : 0);
}

// Keys and values count twice: as outputs, and in the cache of a slice that has no state.
int64_t Attention::scratch_floats() const {
  return (options_.output_gate ? 4 : 2) * query_width() + 4 * key_width() +
         (indexer_ ? 2 * indexer_->scratch_floats() : 0);
}

}  // namespace bitsmith
