#include "model/forward.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "base/error.h"
#include "base/system.h"

namespace bitsmith {

namespace {

// Charges its lifetime to one operation of the pass's profile, if there is one.
class Timed {
 public:
  Timed(const Pass& pass, Operation operation)
      : entry_(pass.profile == nullptr ? nullptr : &pass.profile->entries[static_cast<int>(operation)]),
        start_(entry_ == nullptr ? 0 : monotonic_seconds()) {}
  ~Timed() {
    if (entry_ != nullptr) entry_->seconds += monotonic_seconds() - start_;
  }
  Timed(const Timed&) = delete;
  Timed& operator=(const Timed&) = delete;

  void count(int64_t bytes, int64_t multiply_adds) const {
    if (entry_ == nullptr) return;
    entry_->bytes += bytes;
    entry_->multiply_adds += multiply_adds;
  }

 private:
  Profile::Entry* entry_;
  double start_;
};

bool observe(const Pass& pass, Site site, ConstRows x, const Routing* routing = nullptr) {
  return pass.observer == nullptr || pass.observer->on_input(site, x, routing);
}

Product product_into(RowBuffer& output, const MatrixView& weight, ConstRows x) {
  return {&weight, output.resize(x.rows, weight.rows)};
}

void project(const Pass& pass, Operation operation, ConstRows x, std::initializer_list<Product> products) {
  const Timed timed(pass, operation);
  // Rounding a router's input would swap experts, for next to no gain in speed.
  const Mode mode = operation == Operation::kRouter ? Mode{Activations::kFloat, pass.mode.phase} : pass.mode;
  pass.backend.matmul(x, {products.begin(), products.size()}, mode);
  for (const Product& product : products) timed.count(product.weight->bytes(), x.rows * x.cols * product.y.cols);
}

void add_bias(const Weights& layer, Role role, Rows y, const Pass& pass) {
  if (layer.has(role)) pass.backend.add({layer.values(role).data(), y.rows, y.cols, 0}, y);
}

void normalize(const Weights& weights, Role gain, ConstRows x, Rows y, const Pass& pass) {
  const Timed timed(pass, Operation::kOther);
  pass.backend.rms_norm(x, weights.values(gain), weights.config().norm_epsilon, y);
}

void add_update(Rows hidden, const Pass& pass) {
  const Timed timed(pass, Operation::kOther);
  pass.backend.add(pass.scratch.update, hidden);
}

// Contiguous rows seen as one row for each head.
Rows by_head(Rows rows, int heads) { return {rows.data, rows.rows * heads, rows.cols / heads}; }

LayerState& state_of(const Weights& layer, size_t slice_index, const Pass& pass) {
  SequenceState* sequence = pass.batch[slice_index].state;
  if (sequence != nullptr) {
    sequence->layers.resize(layer.config().layers.size());
    return sequence->layers[layer.layer()];
  }
  // Old keys and values are harmless, but their layout may be another mode's.
  LayerState& state = pass.scratch.transient[slice_index];
  state.cache = {};
  state.conv_tail.clear();
  state.recurrent.clear();
  return state;
}

// Returns the rows for the output projection.
Rows mix_by_attention(const Weights& layer, ConstRows x, const Pass& pass) {
  const ModelConfig& config = layer.config();
  Workspace& scratch = pass.scratch;
  const Product query = product_into(scratch.projected[0], layer.matrix(Role::kQuery), x);
  const Product key = product_into(scratch.projected[1], layer.matrix(Role::kKey), x);
  const Product value = product_into(scratch.projected[2], layer.matrix(Role::kValue), x);
  project(pass, Operation::kAttentionProjections, x, {query, key, value});

  const Timed timed(pass, Operation::kAttention);
  add_bias(layer, Role::kQueryBias, query.y, pass);
  add_bias(layer, Role::kKeyBias, key.y, pass);
  add_bias(layer, Role::kValueBias, value.y, pass);
  const int64_t width = int64_t{config.heads} * config.head_dim;
  const Rows q = config.attention_gate ? scratch.projected[3].resize(x.rows, width) : query.y;
  const Rows query_heads = by_head(query.y, config.heads).slice_cols(0, config.head_dim);
  if (config.qk_norm) {
    pass.backend.rms_norm(query_heads, layer.values(Role::kQueryNorm), config.norm_epsilon, by_head(q, config.heads));
    pass.backend.rms_norm(key.y, layer.values(Role::kKeyNorm), config.norm_epsilon, key.y);
  } else if (config.attention_gate) {
    copy_rows(query_heads, by_head(q, config.heads));
  }

  scratch.rotary.begin(config, x.rows);
  scratch.attention_slices.clear();
  for (int64_t row = 0; const Slice& slice : pass.batch) {
    KvCache& cache = state_of(layer, scratch.attention_slices.size(), pass).cache;
    scratch.attention_slices.push_back({&cache, slice.position, slice.length});
    for (int64_t t = 0; t < slice.length; ++t) scratch.rotary.set_position(row++, slice.position + t);
    timed.count(cache.bytes(), width * slice.length * (2 * slice.position + slice.length + 1));
  }
  pass.backend.rope(q, config.head_dim, scratch.rotary.turns());
  pass.backend.rope(key.y, config.head_dim, scratch.rotary.turns());

  const Rows mixed = scratch.mixed.resize(x.rows, width);
  pass.backend.attention(
      {config.heads, config.kv_heads, config.head_dim, 1 / std::sqrt(static_cast<float>(config.head_dim))},
      scratch.attention_slices, q, key.y, value.y, mixed, pass.mode);
  if (config.attention_gate) {
    pass.backend.sigmoid_gate(by_head(mixed, config.heads),
                              by_head(query.y, config.heads).slice_cols(config.head_dim, config.head_dim));
  }
  return mixed;
}

Rows mix_by_delta_net(const Weights& layer, ConstRows x, const Pass& pass) {
  const ModelConfig& config = layer.config();
  Workspace& scratch = pass.scratch;
  const Product qkv = product_into(scratch.projected[0], layer.matrix(Role::kDeltaQkv), x);
  const Product z = product_into(scratch.projected[3], layer.matrix(Role::kDeltaZ), x);
  const Product a = product_into(scratch.projected[1], layer.matrix(Role::kDeltaA), x);
  const Product b = product_into(scratch.projected[2], layer.matrix(Role::kDeltaB), x);
  project(pass, Operation::kDeltaProjections, x, {qkv, z, a, b});

  const Timed timed(pass, Operation::kDeltaRule);
  const DeltaNet net{.key_heads = config.delta_key_heads,
                     .value_heads = config.delta_value_heads,
                     .key_dim = config.delta_key_dim,
                     .value_dim = config.delta_value_dim,
                     .conv_width = config.conv_width,
                     .norm_epsilon = config.norm_epsilon,
                     .conv = layer.conv_taps(),
                     .a_log = layer.values(Role::kDeltaALog),
                     .dt_bias = layer.values(Role::kDeltaDtBias),
                     .norm_gain = layer.values(Role::kDeltaNorm)};
  const int64_t state_size = z.y.cols * net.key_dim;
  scratch.delta_slices.clear();
  for (const Slice& slice : pass.batch) {
    LayerState& state = state_of(layer, scratch.delta_slices.size(), pass);
    state.conv_tail.resize((net.conv_width - 1) * net.channels());
    state.recurrent.resize(state_size);
    scratch.delta_slices.push_back({state.conv_tail.data(), state.recurrent.data(), slice.length});
    timed.count(state_size * int64_t{sizeof(float)}, 3 * state_size * slice.length);
  }
  const Rows mixed = scratch.mixed.resize(x.rows, z.y.cols);
  pass.backend.delta_net(net, scratch.delta_slices, {qkv.y, z.y, a.y, b.y}, mixed);
  return mixed;
}

// The dense MLP or the shared expert, into scratch.update. False if the observer ended it.
bool run_mlp(const Weights& layer, ConstRows x, const Pass& pass) {
  const bool shared = layer.kind().experts;
  Workspace& scratch = pass.scratch;
  const Product gate = product_into(scratch.projected[0], layer.matrix(shared ? Role::kSharedGate : Role::kMlpGate), x);
  const Product up = product_into(scratch.projected[3], layer.matrix(shared ? Role::kSharedUp : Role::kMlpUp), x);
  project(pass, Operation::kMlp, x, {gate, up});
  {
    const Timed timed(pass, Operation::kMlp);
    add_bias(layer, Role::kMlpGateBias, gate.y, pass);
    add_bias(layer, Role::kMlpUpBias, up.y, pass);
    pass.backend.glu(Nonlinearity::kSilu, gate.y, up.y);
  }
  if (!observe(pass, Site::kMlpHidden, gate.y)) return false;
  const Product down = product_into(scratch.update, layer.matrix(shared ? Role::kSharedDown : Role::kMlpDown), gate.y);
  project(pass, Operation::kMlp, gate.y, {down});
  add_bias(layer, Role::kMlpDownBias, down.y, pass);
  return true;
}

void count_experts(const Weights& layer, const Experts& experts, const Timed& timed, const Pass& pass) {
  std::vector<bool> used(layer.config().experts);
  pass.profile->experts_reached.resize(layer.config().layers.size());
  std::vector<bool>& reached = pass.profile->experts_reached[layer.layer()];
  reached.resize(used.size());
  for (const int32_t expert : pass.scratch.routing.experts) used[expert] = reached[expert] = true;
  const MatrixView& gate = experts.gate[0];
  timed.count(
      std::count(used.begin(), used.end(), true) * (gate.bytes() + experts.up[0].bytes() + experts.down[0].bytes()),
      3 * gate.rows * gate.cols * std::ssize(pass.scratch.routing.experts));
}

void run_experts(const Weights& layer, ConstRows x, Rows hidden, const Pass& pass) {
  const ModelConfig& config = layer.config();
  Workspace& scratch = pass.scratch;
  const bool has_shared = layer.has(Role::kSharedGate);
  const Product router = product_into(scratch.projected[1], layer.matrix(Role::kRouter), x);
  if (has_shared) {
    project(pass, Operation::kRouter, x,
            {router, product_into(scratch.projected[2], layer.matrix(Role::kSharedSwitch), x)});
  } else {
    project(pass, Operation::kRouter, x, {router});
  }
  {
    const Timed timed(pass, Operation::kRouter);
    pass.backend.route(router.y, config.top_k, config.renormalize_routes, scratch.routing);
  }
  if (!observe(pass, Site::kFeedForwardInput, x, &scratch.routing)) return;
  if (has_shared) {
    if (!run_mlp(layer, x, pass)) return;
    pass.backend.sigmoid_gate(scratch.update, scratch.projected[2]);
    add_update(hidden, pass);
  }
  const Timed timed(pass, Operation::kRoutedExperts);
  const Experts experts{layer.stack(Role::kExpertGate), layer.stack(Role::kExpertUp), layer.stack(Role::kExpertDown)};
  pass.backend.add_experts(experts, scratch.routing, x, hidden, pass.mode);
  if (pass.profile != nullptr) count_experts(layer, experts, timed, pass);
}

}  // namespace

int64_t SequenceState::bytes() const {
  int64_t total = 0;
  for (const LayerState& layer : layers) {
    total += layer.cache.bytes() + (std::ssize(layer.conv_tail) + std::ssize(layer.recurrent)) * int64_t{sizeof(float)};
  }
  return total;
}

void embed(const Weights& ends, std::span<const Token> tokens, Rows hidden, const Pass& pass) {
  const Timed timed(pass, Operation::kOther);
  const MatrixView& table = ends.matrix(Role::kEmbedding);
  for (int64_t row = 0; const Token token : tokens) {
    BITSMITH_CHECK(token >= 0 && token < table.rows);
    pass.backend.decode(table, token, hidden.slice_rows(row++, 1));
  }
}

void run_mixer(const Weights& layer, Rows hidden, const Pass& pass) {
  int64_t batch_rows = 0;
  for (const Slice& slice : pass.batch) batch_rows += slice.length;
  BITSMITH_CHECK(batch_rows == hidden.rows);
  Workspace& scratch = pass.scratch;
  scratch.transient.resize(std::max(scratch.transient.size(), pass.batch.size()));

  const Rows x = scratch.normed.resize(hidden.rows, hidden.cols);
  normalize(layer, Role::kMixerNorm, hidden, x, pass);
  if (!observe(pass, Site::kMixerInput, x)) return;
  const bool delta_net = layer.kind().delta_net;
  const Rows mixed = delta_net ? mix_by_delta_net(layer, x, pass) : mix_by_attention(layer, x, pass);
  if (!observe(pass, Site::kMixerOutput, mixed)) return;
  const Product out =
      product_into(scratch.update, layer.matrix(delta_net ? Role::kDeltaOut : Role::kAttentionOut), mixed);
  project(pass, delta_net ? Operation::kDeltaProjections : Operation::kAttentionProjections, mixed, {out});
  add_bias(layer, Role::kAttentionOutBias, out.y, pass);
  add_update(hidden, pass);
}

void run_feed_forward(const Weights& layer, Rows hidden, const Pass& pass) {
  const Rows x = pass.scratch.normed.resize(hidden.rows, hidden.cols);
  normalize(layer, Role::kFeedForwardNorm, hidden, x, pass);
  if (layer.kind().experts) {
    run_experts(layer, x, hidden, pass);
  } else if (observe(pass, Site::kFeedForwardInput, x) && run_mlp(layer, x, pass)) {
    add_update(hidden, pass);
  }
}

void run_layer(const Weights& layer, Rows hidden, const Pass& pass) {
  run_mixer(layer, hidden, pass);
  run_feed_forward(layer, hidden, pass);
}

void final_norm(const Weights& ends, ConstRows hidden, Rows normed, const Pass& pass) {
  normalize(ends, Role::kFinalNorm, hidden, normed, pass);
}

void head(const Weights& ends, ConstRows hidden, Rows logits, const Pass& pass) {
  const Rows x = pass.scratch.normed.resize(hidden.rows, hidden.cols);
  final_norm(ends, hidden, x, pass);
  project(pass, Operation::kHead, x, {{&ends.matrix(Role::kHead), logits}});
}

void forward(const Model& model, std::span<const Token> tokens, Rows hidden, const Pass& pass) {
  embed(model.ends, tokens, hidden, pass);
  for (const Weights& layer : model.layers) {
    run_layer(layer, hidden, pass);
    if (model.streamed) layer.release();
  }
}

}  // namespace bitsmith
