#include "blocks/mamba.h"

#include "blocks/causal_convolution.h"

namespace bitsmith {

// Its matrices count as a DeltaNet's, the other kind of layer with a state of fixed size.
Mamba::Mamba(Layer& layer, const std::string& path, const Options& options)
    : sizes_(options.sizes), layer_(layer.index), taps_(options.taps) {
  const int64_t heads = sizes_.heads;
  input_projections_ = {
      layer.declare_input(path + ".in_proj", TensorClass::kDeltaNet, sizes_.width() + sizes_.channels() + heads)};
  output_projection_ = layer.declare_output(path + ".out_proj", TensorClass::kDeltaNet, sizes_.width());
  input_bias_ = layer.declare_bias(input_projections_[0], options.bias);
  output_bias_ = layer.declare_bias(output_projection_, options.bias);
  conv_ = layer.declare_convolution(path + ".conv1d", sizes_.channels(), taps_);
  if (options.conv_bias) conv_bias_ = layer.declare({.role = path + ".conv1d.bias", .cols = sizes_.channels()});
  a_log_ = layer.declare({.role = path + ".A_log", .cols = heads, .keeps_float32 = true, .spread = 0.5F});
  dt_bias_ = layer.declare({.role = path + ".dt_bias", .cols = heads, .mean = -2, .spread = 0.5F});
  skip_ = layer.declare({.role = path + ".D", .cols = heads, .mean = 1});
  norm_ = Norm(layer, path + ".norm", sizes_.width(), options.norm);
}

void Mamba::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  const Product all = product_into(pass.scratch.wide[0], tensors.matrix(input_projections_[0]), x);
  pass.project(Operation::kDeltaProjections, x, {all});
  const Rows gate = all.y.slice_cols(0, sizes_.width()), xbc = all.y.slice_cols(gate.cols, sizes_.channels());
  const Rows dt = all.y.slice_cols(gate.cols + xbc.cols, sizes_.heads);
  {
    const Timed timed(pass.profile, Operation::kDeltaRule);
    pass.add_bias(tensors, input_bias_, all.y);
    pass.keep_drafted(layer_, {xbc, dt});
    const Rows convolved = pass.scratch.wide[1].resize(x.rows, xbc.cols);
    CausalConvolution{layer_}.forward(taps(tensors), xbc, convolved, pass);
    std::vector<ScanSlice>& slices = pass.scratch.scan_slices;
    slices.clear();
    for (const Slice& slice : pass.batch) {
      std::vector<float>& state = pass.state_of(layer_, slices.size()).recurrent;
      state.resize(recurrent_floats());
      slices.push_back({state.data(), slice.length, slice.drafts});
      timed.count(recurrent_floats() * int64_t{sizeof(float)}, 2 * recurrent_floats() * slice.length);
    }
    pass.backend.glu(Nonlinearity::kSilu, gate, scan(tensors, slices, convolved, dt, pass));
    norm_.forward(tensors, gate, gate, pass.backend);
  }
  finish(Operation::kDeltaProjections, tensors, gate, y, pass);
}

Rows Mamba::scan(const Tensors& tensors, std::span<const ScanSlice> slices, Rows convolved, ConstRows dt,
                 const Pass& pass) const {
  pass.add_bias(tensors, conv_bias_, convolved);
  pass.backend.glu(Nonlinearity::kSilu, convolved, {});
  StateSpace space = sizes_;
  space.a_log = tensors.values(a_log_);
  space.dt_bias = tensors.values(dt_bias_);
  space.skip = tensors.values(skip_);
  const Rows out = pass.scratch.mixed.resize(dt.rows, sizes_.width());
  pass.backend.scan(space, slices, convolved, dt, out);
  return out;
}

void Mamba::accept(const Tensors& tensors, const AcceptedDrafts& drafts, const Pass& pass) const {
  const Timed timed(pass.profile, Operation::kDeltaRule);
  const Rows convolved = pass.scratch.wide[1].resize(drafts.count, sizes_.channels());
  CausalConvolution{layer_}.accept(taps(tensors), drafts, 0, convolved, pass);
  const ScanSlice slice{drafts.state.layers[layer_].recurrent.data(), drafts.count};
  scan(tensors, {&slice, 1}, convolved, pass.drafted(layer_, drafts).slice_cols(convolved.cols, sizes_.heads), pass);
}

}  // namespace bitsmith
