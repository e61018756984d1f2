#include "blocks/mixture.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace bitsmith {

MixtureOfExperts::MixtureOfExperts(Layer& layer, const std::string& path, const Options& options)
    : options_(options), layer_(layer.index) {
  const std::string prefix = path.empty() ? "" : path + ".";
  const auto declare_router = [&](const std::string& name, int64_t outputs) {
    TensorInfo& tensor = layer.tensors[layer.declare_input(prefix + name, TensorClass::kUnquantized, outputs)];
    tensor.routes = tensor.mlx_lm_protects = true;
    return (options.router_norm ? inner_ : input_projections_).emplace_back(tensor.slot);
  };
  const auto make_stack = [&](Slot slot, const std::vector<SourceName>& sources) {
    TensorInfo& tensor = layer.tensors[slot];
    tensor.kind = TensorKind::kStack;
    tensor.count = options.experts;
    tensor.active = options.top_k;
    tensor.sources = sources;
    for (SourceName& source : tensor.sources) source.name = prefix + source.name;
  };
  router_ = declare_router(options.router, options.experts);
  router_bias_ = layer.declare_bias(router_, options.bias);
  if (options.sigmoid && options.sigmoid->choice_bias == "") {
    no_choice_bias_.resize(options.experts);
  } else if (options.sigmoid) {
    const std::string name = options.sigmoid->choice_bias.value_or(options.router + ".e_score_correction_bias");
    // Rounding it would swap experts.
    choice_bias_ = layer.declare({.role = prefix + name, .cols = options.experts, .keeps_float32 = true});
  }
  if (options.router_norm) {
    const std::string beside = prefix + options.router.substr(0, options.router.rfind('.') + 1);
    const float root = std::sqrt(static_cast<float>(layer.hidden));
    router_norm_ = {layer.declare({.role = beside + "scale", .cols = layer.hidden, .mean = root, .spread = root / 10}),
                    *options.router_norm};
    expert_scales_ = layer.declare({.role = beside + "per_expert_scale", .cols = options.experts, .mean = 1});
  }
  const auto add_mlp = [&](const std::string& name, const Mlp::Options& names, int64_t width,
                           TensorClass tensor_class) {
    const bool routed = tensor_class == TensorClass::kRoutedExperts;
    return layer.block<Mlp>(prefix + name, {width, options.nonlinearity, routed && options.bias, tensor_class,
                                            names.gate, names.up, names.down, routed ? options.latent : 0});
  };
  if (has_latent()) {
    into_latent_ = input_projections_.emplace_back(
        layer.declare_input(prefix + "fc1_latent_proj", TensorClass::kSharedExpert, options.latent));
    from_latent_ = inner_.emplace_back(
        layer.declare_output(prefix + "fc2_latent_proj", TensorClass::kSharedExpert, options.latent));
  }
  routed_ = add_mlp(options.stack, options.stack_names, options.width, TensorClass::kRoutedExperts);
  if (routed_->input_projections().size() > 1) make_stack(routed_->input_projections().front(), options.gate_sources);
  make_stack(routed_->input_projections().back(), options.up_sources);
  make_stack(routed_->output_projection(), options.down_sources);
  for (const Slot slot : routed_->biases()) {
    if (slot == kNoSlot) continue;
    layer.tensors[slot].kind = TensorKind::kVectors;
    layer.tensors[slot].rows = options.experts;
  }
  if (options.shared_width == 0) return;
  shared_ = add_mlp(options.shared, options.shared_names, options.shared_width, TensorClass::kSharedExpert);
  if (options.shared_gate) shared_gate_ = declare_router("shared_expert_gate", 1);
}

void MixtureOfExperts::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  // The router goes first, since y may be the residual that it reads.
  if (pass.forced_routing != nullptr) {
    pass.scratch.routing = *pass.forced_routing;
  } else {
    if (!route(tensors, x, options_.top_k, options_.renormalize, pass)) return;
    adjust_weights(tensors, options_.renormalize && options_.sigmoid, pass.scratch.routing);
  }
  if (shared_gate_ != kNoSlot) {
    const Rows shared = pass.scratch.mixed.resize(y.rows, y.cols);
    pass.backend.fill(shared, 0);
    shared_->forward(tensors, x, shared, pass);
    apply_shared_gate(tensors, x, shared, pass);
    pass.backend.add(shared, y);
  } else if (shared_) {
    shared_->forward(tensors, x, y, pass);
  }
  if (!has_latent()) return add_routed(tensors, x, y, pass);
  const Rows sum = pass.scratch.inner[1].resize(x.rows, options_.latent);
  pass.backend.fill(sum, 0);
  add_routed(tensors, expert_input(tensors, x, pass), sum, pass);
  if (!pass.shows(from_latent_, sum)) return;
  const Product out = product_into(pass.scratch.projected, tensors.matrix(from_latent_), sum);
  pass.project(Operation::kMlp, sum, {out});
  pass.backend.add(out.y, y);
}

ConstRows MixtureOfExperts::expert_input(const Tensors& tensors, ConstRows x, const Pass& pass) const {
  if (!has_latent()) return x;
  const Product latent = product_into(pass.scratch.inner[0], tensors.matrix(into_latent_), x);
  pass.project(Operation::kMlp, x, {latent});
  return latent.y;
}

void MixtureOfExperts::add_routed(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  const Timed timed(pass.profile, Operation::kRoutedExperts);
  const Experts experts = routed_->experts(tensors);
  pass.backend.add_experts(experts, pass.scratch.routing, x, y, pass.mode);
  if (pass.profile != nullptr) count_experts(experts, timed, pass);
}

bool MixtureOfExperts::route(const Tensors& tensors, ConstRows x, int ranks, bool renormalize, const Pass& pass) const {
  if (options_.router_norm) {
    BITSMITH_CHECK(pass.residual.rows == x.rows);
    const Rows own = pass.scratch.inner[0].resize(x.rows, x.cols);
    router_norm_.forward(tensors, pass.residual, own, pass.backend);
    pass.backend.scale(own, 1 / std::sqrt(static_cast<float>(x.cols)));
    if (!pass.shows(router_, own)) return false;
    x = own;
  }
  const Product logits = product_into(pass.scratch.narrow[0], tensors.matrix(router_), x);
  pass.project(Operation::kRouter, x, {logits});
  const Timed timed(pass.profile, Operation::kRouter);
  pass.add_bias(tensors, router_bias_, logits.y);
  if (const auto& sigmoid = options_.sigmoid) {
    const std::span<const float> bias = choice_bias_ != kNoSlot ? tensors.values(choice_bias_) : no_choice_bias_;
    pass.backend.route_by_sigmoid(logits.y, ranks, {bias, sigmoid->groups, sigmoid->top_groups}, pass.scratch.routing);
  } else {
    pass.backend.route(logits.y, ranks, renormalize, pass.scratch.routing);
  }
  return true;
}

void MixtureOfExperts::adjust_weights(const Tensors& tensors, bool renormalize, Routing& routing) const {
  const float least_sum = options_.sigmoid.value_or(SigmoidRouter{}).least_sum;
  const int ranks = routing.top_k;
  for (auto row = routing.weights.begin(); renormalize && row != routing.weights.end(); row += ranks) {
    const float chosen = std::accumulate(row, row + options_.top_k, 0.F) + least_sum;
    std::for_each(row, row + ranks, [&](float& weight) { weight /= chosen; });
  }
  if (options_.sigmoid) {
    for (float& weight : routing.weights) weight *= options_.sigmoid->scale;
  }
  for (size_t pick = 0; expert_scales_ != kNoSlot && pick < routing.weights.size(); ++pick) {
    routing.weights[pick] *= tensors.values(expert_scales_)[routing.experts[pick]];
  }
}

const Routing& MixtureOfExperts::rank(const Tensors& tensors, ConstRows x, int ranks, const Pass& pass) const {
  route(tensors, x, ranks, false, pass);
  adjust_weights(tensors, options_.renormalize, pass.scratch.routing);
  return pass.scratch.routing;
}

void MixtureOfExperts::apply_shared_gate(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  if (shared_gate_ == kNoSlot) return;
  const Product gate = product_into(pass.scratch.narrow[1], tensors.matrix(shared_gate_), x);
  pass.project(Operation::kRouter, x, {gate});
  pass.backend.sigmoid_gate(y, gate.y);
}

int64_t MixtureOfExperts::scratch_floats() const {
  return options_.experts + 2 * (options_.top_k * options_.width + options_.shared_width + options_.latent);
}

void MixtureOfExperts::count_experts(const Experts& experts, const Timed& timed, const Pass& pass) const {
  auto& layers = pass.profile->experts_reached;
  if (std::ssize(layers) <= layer_) layers.resize(layer_ + 1);
  std::vector<bool> used(options_.experts);
  layers[layer_].resize(used.size());
  const std::vector<int32_t>& picks = pass.scratch.routing.experts;
  for (const int32_t expert : picks) used[expert] = layers[layer_][expert] = true;
  const MatrixView& gate = experts.gate[0];
  const int64_t bytes = gate.bytes() + (experts.up.empty() ? 0 : experts.up[0].bytes()) + experts.down[0].bytes();
  timed.count(std::count(used.begin(), used.end(), true) * bytes,
              (experts.up.empty() ? 2 : 3) * gate.rows * gate.cols * std::ssize(picks));
}

}  // namespace bitsmith
