#include "blocks/delta_net.h"

#include <numeric>

namespace bitsmith {

GatedDeltaNet::GatedDeltaNet(Layer& layer, const std::string& path, const Options& options)
    : sizes_(options.sizes), layer_(layer.index) {
  const int64_t heads = sizes_.value_heads;
  const auto read = [&](const char* name, TensorClass tensor_class, int64_t outputs) {
    input_projections_.push_back(layer.declare_input(path + name, tensor_class, outputs));
  };
  if (options.fused) {
    read(".in_proj_qkvz", TensorClass::kDeltaNet, sizes_.channels() + value_width());
    read(".in_proj_ba", TensorClass::kUnquantized, 2 * heads);
    order_fused_outputs();
  } else {
    read(".in_proj_qkv", TensorClass::kDeltaNet, sizes_.channels());
    read(".in_proj_z", TensorClass::kDeltaNet, value_width());
    read(".in_proj_a", TensorClass::kUnquantized, heads);
    read(".in_proj_b", TensorClass::kUnquantized, heads);
  }
  output_projection_ = layer.declare_output(path + ".out_proj", TensorClass::kDeltaNet, value_width());
  conv_ = layer.declare_convolution(path + ".conv1d", sizes_.channels(), sizes_.conv_width);
  // The decay is exp(−exp(A_log) · step), so rounding A_log to 16 bits would show. MLX does not round it either.
  a_log_ = layer.declare({.role = path + ".A_log", .cols = heads, .keeps_float32 = true, .spread = 0.5F});
  dt_bias_ = layer.declare({.role = path + ".dt_bias", .cols = heads, .mean = -2, .spread = 0.5F});
  norm_ = Norm(layer, path + ".norm", sizes_.value_dim, {sizes_.norm_epsilon}).gain();
}

void GatedDeltaNet::order_fused_outputs() {
  const auto gather = [&](std::initializer_list<int> widths, std::vector<int32_t>& order) {
    const int each_head = std::accumulate(widths.begin(), widths.end(), 0);
    for (int first = 0; const int width : widths) {
      for (int i = 0; i < sizes_.key_heads * width; ++i) order.push_back(i / width * each_head + first + i % width);
      first += width;
    }
  };
  const int sharing = sizes_.value_heads / sizes_.key_heads, values = sharing * sizes_.value_dim;
  gather({sizes_.key_dim, sizes_.key_dim, values, values}, order_[0]);
  gather({sharing, sharing}, order_[1]);
}

void GatedDeltaNet::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  const Rows mixed = recur(tensors, project(tensors, x, pass), pass);
  finish(Operation::kDeltaProjections, tensors, mixed, y, pass);
}

DeltaInputs GatedDeltaNet::project(const Tensors& tensors, ConstRows x, const Pass& pass) const {
  Workspace& scratch = pass.scratch;
  const auto read = [&](RowBuffer& into, int input) {
    return product_into(into, tensors.matrix(input_projections_[input]), x);
  };
  if (order_[0].empty()) {
    const Product qkv = read(scratch.wide[0], 0), z = read(scratch.wide[1], 1);
    const Product a = read(scratch.narrow[0], 2), b = read(scratch.narrow[1], 3);
    pass.project(Operation::kDeltaProjections, x, {qkv, z, a, b});
    return {qkv.y, z.y, a.y, b.y};
  }
  const Product wide = read(scratch.wide[1], 0), narrow = read(scratch.narrow[1], 1);
  pass.project(Operation::kDeltaProjections, x, {wide, narrow});
  const Timed timed(pass.profile, Operation::kDeltaRule);
  const Rows qkvz = scratch.wide[0].resize(x.rows, wide.y.cols), ba = scratch.narrow[0].resize(x.rows, narrow.y.cols);
  pass.backend.gather_columns(wide.y, order_[0], qkvz);
  pass.backend.gather_columns(narrow.y, order_[1], ba);
  const int64_t channels = sizes_.channels(), heads = sizes_.value_heads;
  return {qkvz.slice_cols(0, channels), qkvz.slice_cols(channels, value_width()), ba.slice_cols(heads, heads),
          ba.slice_cols(0, heads)};
}

DeltaNet GatedDeltaNet::with_weights(const Tensors& tensors) const {
  DeltaNet net = sizes_;
  net.conv = tensors.values(conv_);
  net.a_log = tensors.values(a_log_);
  net.dt_bias = tensors.values(dt_bias_);
  net.norm_gain = tensors.values(norm_);
  return net;
}

void GatedDeltaNet::accept(const Tensors& tensors, const AcceptedDrafts& drafts, const Pass& pass) const {
  const Timed timed(pass.profile, Operation::kDeltaRule);
  const Rows kept = pass.drafted(layer_, drafts);
  const int64_t channels = sizes_.channels(), heads = sizes_.value_heads;
  LayerState& state = drafts.state.layers[layer_];
  const DeltaSlice slice{state.conv_tail.data(), state.recurrent.data(), drafts.count};
  // The output is not used, so anything serves as its gate.
  pass.backend.delta_net(with_weights(tensors), {&slice, 1},
                         {kept.slice_cols(0, channels), kept.slice_cols(0, value_width()),
                          kept.slice_cols(channels, heads), kept.slice_cols(channels + heads, heads)},
                         pass.scratch.mixed.resize(drafts.count, value_width()));
}

Rows GatedDeltaNet::recur(const Tensors& tensors, const DeltaInputs& inputs, const Pass& pass) const {
  const Timed timed(pass.profile, Operation::kDeltaRule);
  pass.keep_drafted(layer_, {inputs.qkv, inputs.a, inputs.b});
  std::vector<DeltaSlice>& slices = pass.scratch.delta_slices;
  slices.clear();
  for (const Slice& slice : pass.batch) {
    LayerState& state = pass.state_of(layer_, slices.size());
    state.conv_tail.resize(tail_floats());
    state.recurrent.resize(recurrent_floats());
    slices.push_back({state.conv_tail.data(), state.recurrent.data(), slice.length, slice.drafts});
    timed.count(recurrent_floats() * int64_t{sizeof(float)}, 3 * recurrent_floats() * slice.length);
  }
  const Rows mixed = pass.scratch.mixed.resize(inputs.z.rows, value_width());
  pass.backend.delta_net(with_weights(tensors), slices, inputs, mixed);
  return mixed;
}

}  // namespace bitsmith
