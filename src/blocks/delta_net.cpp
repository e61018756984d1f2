#include "blocks/delta_net.h"

#include <cmath>

namespace bitsmith {

GatedDeltaNet::GatedDeltaNet(Layer& layer, const std::string& path, const Options& options)
    : sizes_(options), layer_(layer.index) {
  const int64_t heads = sizes_.value_heads;
  qkv_ = layer.declare_reader(path + ".in_proj_qkv", TensorClass::kDeltaNet, sizes_.channels());
  z_ = layer.declare_reader(path + ".in_proj_z", TensorClass::kDeltaNet, value_width());
  a_ = layer.declare_reader(path + ".in_proj_a", TensorClass::kUnquantized, heads);
  b_ = layer.declare_reader(path + ".in_proj_b", TensorClass::kUnquantized, heads);
  readers_ = {qkv_, z_, a_, b_};
  writer_ = layer.declare_writer(path + ".out_proj", TensorClass::kDeltaNet, value_width());
  conv_ = layer.declare({.role = path + ".conv1d.weight",
                         .kind = TensorKind::kConvolution,
                         .rows = sizes_.channels(),
                         .cols = sizes_.conv_width,
                         .spread = 1 / std::sqrt(static_cast<float>(sizes_.conv_width))});
  // The decay is exp(−exp(A_log) · step), so rounding A_log to 16 bits would show. MLX does not round it either.
  a_log_ = layer.declare({.role = path + ".A_log", .cols = heads, .keeps_float32 = true, .spread = 0.5F});
  dt_bias_ = layer.declare({.role = path + ".dt_bias", .cols = heads, .mean = -2, .spread = 0.5F});
  norm_ = Norm(layer, path + ".norm", sizes_.value_dim, {sizes_.norm_epsilon}).gain();
}

void GatedDeltaNet::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  const Product qkv = product_into(pass.scratch.wide[0], tensors.matrix(qkv_), x);
  const Product z = product_into(pass.scratch.wide[1], tensors.matrix(z_), x);
  const Product a = product_into(pass.scratch.narrow[0], tensors.matrix(a_), x);
  const Product b = product_into(pass.scratch.narrow[1], tensors.matrix(b_), x);
  pass.project(Operation::kDeltaProjections, x, {qkv, z, a, b});
  const Rows mixed = recur(tensors, {qkv.y, z.y, a.y, b.y}, pass);
  pass.write(Operation::kDeltaProjections, tensors, writer_, kNoSlot, mixed, y);
}

Rows GatedDeltaNet::recur(const Tensors& tensors, const DeltaInputs& inputs, const Pass& pass) const {
  const Timed timed(pass.profile, Operation::kDeltaRule);
  DeltaNet net = sizes_;
  net.conv = tensors.values(conv_);
  net.a_log = tensors.values(a_log_);
  net.dt_bias = tensors.values(dt_bias_);
  net.norm_gain = tensors.values(norm_);
  std::vector<DeltaSlice>& slices = pass.scratch.delta_slices;
  slices.clear();
  for (const Slice& slice : pass.batch) {
    LayerState& state = pass.state_of(layer_, slices.size());
    state.conv_tail.resize(tail_floats());
    state.recurrent.resize(recurrent_floats());
    slices.push_back({state.conv_tail.data(), state.recurrent.data(), slice.length});
    timed.count(recurrent_floats() * int64_t{sizeof(float)}, 3 * recurrent_floats() * slice.length);
  }
  const Rows mixed = pass.scratch.mixed.resize(inputs.z.rows, value_width());
  pass.backend.delta_net(net, slices, inputs, mixed);
  return mixed;
}

}  // namespace bitsmith
