#include "blocks/mlp.h"

#include "base/error.h"

namespace bitsmith {

Mlp::Mlp(Layer& layer, const std::string& path, const Options& options) : options_(options) {
  const bool fused = options.up.empty();
  BITSMITH_CHECK(!fused || !options.bias);
  gate_ = layer.declare_input(path + "." + (options.gated() ? options.gate : options.up), options.tensor_class,
                              (fused ? 2 : 1) * options.width);
  input_projections_ = {gate_};
  if (!fused && options.gated()) {
    up_ = input_projections_.emplace_back(
        layer.declare_input(path + "." + options.up, options.tensor_class, options.width));
    layer.tensors[up_].same_format_as = gate_;
  }
  output_projection_ = layer.declare_output(path + "." + options.down, options.tensor_class, options.width);
  if (options.hidden > 0) {
    for (const Slot slot : input_projections_) layer.tensors[slot].cols = options.hidden;
    layer.tensors[output_projection_].rows = options.hidden;
  }
  gate_bias_ = layer.declare_bias(gate_, options.bias);
  up_bias_ = layer.declare_bias(input_projections_.back(), options.bias && options.gated());
  output_bias_ = layer.declare_bias(output_projection_, options.bias);
}

void Mlp::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  const int64_t width = options_.width;
  const Product first = product_into(pass.scratch.wide[0], tensors.matrix(gate_), x);
  const Rows gate = first.y.slice_cols(0, width);
  Rows up = {};
  if (up_ == kNoSlot) {
    if (options_.gated()) up = first.y.slice_cols(width, width);
    pass.project(Operation::kMlp, x, {first});
  } else {
    up = pass.scratch.wide[1].resize(x.rows, width);
    pass.project(Operation::kMlp, x, {first, {&tensors.matrix(up_), up}});
  }
  {
    const Timed timed(pass.profile, Operation::kMlp);
    pass.add_bias(tensors, gate_bias_, gate);
    pass.add_bias(tensors, up_bias_, up);
    pass.backend.glu(options_.nonlinearity, gate, up);
  }
  finish(Operation::kMlp, tensors, gate, y, pass);
}

Experts Mlp::experts(const Tensors& tensors) const {
  const auto bias = [&](Slot slot) { return slot == kNoSlot ? std::span<const float>() : tensors.values(slot); };
  return {tensors.stack(gate_),
          up_ == kNoSlot ? std::span<const MatrixView>() : tensors.stack(up_),
          tensors.stack(output_projection_),
          options_.nonlinearity,
          bias(gate_bias_),
          bias(up_bias_),
          bias(output_bias_)};
}

}  // namespace bitsmith
