#include "blocks/latent_attention.h"

#include "base/types.h"

namespace bitsmith {

LatentAttention::LatentAttention(Layer& layer, const std::string& path, const Options& options)
    : options_(options), layer_(layer.index) {
  constexpr TensorClass kClass = TensorClass::kAttention;
  const int64_t heads = options.heads, queries = heads * (options.plain_dim + options.rotary_dim);
  const bool low_rank = options.query_rank > 0;
  input_projections_ = {
      layer.declare_input(path + (low_rank ? ".q_a_proj" : ".q_proj"), kClass, low_rank ? options.query_rank : queries),
      layer.declare_input(path + ".kv_a_proj_with_mqa", kClass, key_width())};
  if (low_rank) {
    query_norm_ = Norm(layer, path + ".q_a_layernorm", options.query_rank, options.norm);
    query_up_ = inner_.emplace_back(layer.declare_inner(path + ".q_b_proj", kClass, queries, options.query_rank));
  }
  latent_norm_ = Norm(layer, path + ".kv_a_layernorm", options.latent, options.norm);
  // A source has one matrix from the latent to each head's key and value.
  const auto declare_by_head = [&](const char* name, int64_t rows, int64_t cols, Packing packing, int64_t first) {
    const SourceName source{path + ".kv_b_proj.weight", 0, 1, packing, first, options.plain_dim + options.value_dim};
    return inner_.emplace_back(
        layer.declare({path + name, TensorKind::kStack, kClass, heads, rows, cols, heads, {source}}));
  };
  into_latent_ = declare_by_head(".embed_q", options.latent, options.plain_dim, Packing::kHeadColumns, 0);
  out_of_latent_ =
      declare_by_head(".unembed_out", options.value_dim, options.latent, Packing::kHeadRows, options.plain_dim);
  output_projection_ = layer.declare_output(path + ".o_proj", kClass, heads * options.value_dim);
  query_bias_ = layer.declare_bias(input_projections_[0], options.bias && low_rank);
  key_bias_ = layer.declare_bias(input_projections_[1], options.bias);
  output_bias_ = layer.declare_bias(output_projection_, options.bias);
  for (const int32_t first : {0, 1}) {
    for (int32_t i = first; i < options.rotary_dim; i += 2) pairs_apart_.push_back(i);
  }
}

void LatentAttention::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  constexpr Operation kOperation = Operation::kAttentionProjections;
  Workspace& scratch = pass.scratch;
  const int64_t heads = options_.heads;
  Product query = product_into(scratch.wide[0], tensors.matrix(input_projections_[0]), x);
  const Product compressed = product_into(scratch.narrow[0], tensors.matrix(input_projections_[1]), x);
  pass.project(kOperation, x, {query, compressed});
  if (query_up_ != kNoSlot) {
    const Rows low = query.y;
    pass.add_bias(tensors, query_bias_, low);
    query_norm_.forward(tensors, low, low, pass.backend);
    if (!pass.shows(query_up_, low)) return;
    query = product_into(scratch.wide[1], tensors.matrix(query_up_), low);
    pass.project(kOperation, low, {query});
  }
  const Rows query_heads = by_head(query.y, heads), plain = query_heads.slice_cols(0, options_.plain_dim);
  if (!pass.shows(into_latent_, plain)) return;
  const Rows queries = scratch.inner[0].resize(x.rows, heads * key_width());
  project_heads(tensors, into_latent_, plain, by_head(queries, heads).slice_cols(0, options_.latent), pass);

  const Rows latents = by_head(attend(tensors, query_heads, queries, compressed.y, pass), heads);
  if (!pass.shows(out_of_latent_, latents)) return;
  const Rows mixed = scratch.mixed.resize(x.rows, heads * options_.value_dim);
  project_heads(tensors, out_of_latent_, latents, by_head(mixed, heads), pass);
  finish(kOperation, tensors, mixed, y, pass);
}

Rows LatentAttention::attend(const Tensors& tensors, ConstRows query_heads, Rows queries, Rows compressed,
                             const Pass& pass) const {
  const Timed timed(pass.profile, Operation::kAttention);
  Backend& backend = pass.backend;
  const int latent = options_.latent, rotary = options_.rotary_dim, width = latent + rotary;
  pass.add_bias(tensors, key_bias_, compressed);
  const Rows key = pass.scratch.narrow[1].resize(compressed.rows, width), value = key.slice_cols(0, latent);
  latent_norm_.forward(tensors, compressed.slice_cols(0, latent), value, backend);
  backend.gather_columns(compressed.slice_cols(latent, rotary), pairs_apart_, key.slice_cols(latent, rotary));
  backend.gather_columns(query_heads.slice_cols(options_.plain_dim, rotary), pairs_apart_,
                         by_head(queries, options_.heads).slice_cols(latent, rotary));
  const ConstRows turns = pass.turns(options_.rotary, key.rows);
  for (const Rows each : {queries, key}) backend.rope(each.slice_cols(latent, each.cols - latent), width, turns);

  const Rows mixed = pass.scratch.inner[1].resize(key.rows, int64_t{options_.heads} * latent);
  pass.attend(layer_, {options_.heads, 1, width, options_.scale, 0, latent}, queries, key, value, mixed, timed);
  return mixed;
}

void LatentAttention::project_heads(const Tensors& tensors, Slot stack, ConstRows x, Rows y, const Pass& pass) const {
  const Timed timed(pass.profile, Operation::kAttentionProjections);
  pass.backend.matmul_by_head(tensors.stack(stack), x, y, pass.mode);
  timed.count(options_.heads * tensors.matrix(stack).bytes(), x.rows * x.cols * y.cols);
}

// The cache holds the latent twice, as a key and as a value.
int64_t LatentAttention::state_floats(int64_t positions) const {
  return (key_width() + options_.latent) * round_up(positions, KvCache::kBlockPositions);
}

int64_t LatentAttention::scratch_floats() const {
  const int64_t each_head = options_.plain_dim + options_.rotary_dim + options_.value_dim + 2 * key_width();
  return options_.query_rank + options_.heads * each_head + 4 * key_width();
}

}  // namespace bitsmith
