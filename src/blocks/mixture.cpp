#include "blocks/mixture.h"

#include <algorithm>
#include <numeric>

namespace bitsmith {

MixtureOfExperts::MixtureOfExperts(Layer& layer, const std::string& path, const Options& options)
    : options_(options), layer_(layer.index) {
  const auto declare_router = [&](const std::string& name, int64_t outputs) {
    TensorInfo& tensor = layer.tensors[layer.declare_reader(path + "." + name, TensorClass::kUnquantized, outputs)];
    tensor.routes = tensor.mlx_lm_protects = true;
    return readers_.emplace_back(tensor.slot);
  };
  const auto make_stack = [&](Slot slot, const std::vector<SourceName>& sources) {
    TensorInfo& tensor = layer.tensors[slot];
    tensor.kind = TensorKind::kStack;
    tensor.count = options.experts;
    tensor.active = options.top_k;
    tensor.sources = sources;
    for (SourceName& source : tensor.sources) source.name = path + "." + source.name;
  };
  router_ = declare_router(options.router, options.experts);
  routed_ =
      layer.block<Mlp>(path + ".switch_mlp", {.width = options.width, .tensor_class = TensorClass::kRoutedExperts});
  make_stack(routed_->readers()[0], options.gate_sources);
  make_stack(routed_->readers()[1], options.up_sources);
  make_stack(routed_->writer(), options.down_sources);
  if (options.shared_width == 0) return;
  shared_ = layer.block<Mlp>(path + ".shared_expert",
                             {.width = options.shared_width, .tensor_class = TensorClass::kSharedExpert});
  shared_gate_ = declare_router("shared_expert_gate", 1);
}

void MixtureOfExperts::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  if (shared_) {
    const Rows shared = pass.scratch.mixed.resize(y.rows, y.cols);
    pass.backend.fill(shared, 0);
    shared_->forward(tensors, x, shared, pass);
    apply_shared_gate(tensors, x, shared, pass);
    pass.backend.add(shared, y);
  }
  if (pass.forced_routing != nullptr) {
    pass.scratch.routing = *pass.forced_routing;
  } else {
    route(tensors, x, options_.top_k, options_.renormalize, pass);
  }
  const Timed timed(pass.profile, Operation::kRoutedExperts);
  const Experts experts = routed_->experts(tensors);
  pass.backend.add_experts(experts, pass.scratch.routing, x, y, pass.mode);
  if (pass.profile != nullptr) count_experts(experts, timed, pass);
}

void MixtureOfExperts::route(const Tensors& tensors, ConstRows x, int ranks, bool renormalize, const Pass& pass) const {
  const Product logits = product_into(pass.scratch.narrow[0], tensors.matrix(router_), x);
  pass.project(Operation::kRouter, x, {logits});
  const Timed timed(pass.profile, Operation::kRouter);
  pass.backend.route(logits.y, ranks, renormalize, pass.scratch.routing);
}

const Routing& MixtureOfExperts::rank(const Tensors& tensors, ConstRows x, int ranks, const Pass& pass) const {
  route(tensors, x, ranks, false, pass);
  Routing& routing = pass.scratch.routing;
  for (auto row = routing.weights.begin(); options_.renormalize && row != routing.weights.end(); row += ranks) {
    const float chosen = std::accumulate(row, row + options_.top_k, 0.F);
    std::for_each(row, row + ranks, [&](float& weight) { weight /= chosen; });
  }
  return routing;
}

void MixtureOfExperts::apply_shared_gate(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  const Product gate = product_into(pass.scratch.narrow[1], tensors.matrix(shared_gate_), x);
  pass.project(Operation::kRouter, x, {gate});
  pass.backend.sigmoid_gate(y, gate.y);
}

int64_t MixtureOfExperts::scratch_floats() const {
  return options_.experts + 2 * (options_.top_k * options_.width + options_.shared_width);
}

void MixtureOfExperts::count_experts(const Experts& experts, const Timed& timed, const Pass& pass) const {
  auto& layers = pass.profile->experts_reached;
  if (std::ssize(layers) <= layer_) layers.resize(layer_ + 1);
  std::vector<bool> used(options_.experts);
  layers[layer_].resize(used.size());
  const std::vector<int32_t>& picks = pass.scratch.routing.experts;
  for (const int32_t expert : picks) used[expert] = layers[layer_][expert] = true;
  const MatrixView& gate = experts.gate[0];
  timed.count(
      std::count(used.begin(), used.end(), true) * (gate.bytes() + experts.up[0].bytes() + experts.down[0].bytes()),
      3 * gate.rows * gate.cols * std::ssize(picks));
}

}  // namespace bitsmith
