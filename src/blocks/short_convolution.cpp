#include "blocks/short_convolution.h"

#include "blocks/causal_convolution.h"

namespace bitsmith {

// Its matrices count as attention's, whose place it takes.
ShortConvolution::ShortConvolution(Layer& layer, const std::string& path, const Options& options)
    : layer_(layer.index), taps_(options.taps), channels_(layer.hidden) {
  input_projections_ = {layer.declare_input(path + ".in_proj", TensorClass::kAttention, 3 * channels_)};
  output_projection_ = layer.declare_output(path + ".out_proj", TensorClass::kAttention, channels_);
  conv_ = layer.declare_convolution(path + ".conv", channels_, taps_);
  input_bias_ = layer.declare_bias(input_projections_[0], options.bias);
  if (options.bias) conv_bias_ = layer.declare({.role = path + ".conv.bias", .cols = channels_});
  output_bias_ = layer.declare_bias(output_projection_, options.bias);
}

void ShortConvolution::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  const Product all = product_into(pass.scratch.wide[0], tensors.matrix(input_projections_[0]), x);
  pass.project(Operation::kAttentionProjections, x, {all});
  const Rows mixed = pass.scratch.mixed.resize(x.rows, channels_);
  {
    const Timed timed(pass.profile, Operation::kAttention);
    pass.add_bias(tensors, input_bias_, all.y);
    const Rows gated = all.y.slice_cols(0, channels_);
    pass.backend.multiply(all.y.slice_cols(2 * channels_, channels_), gated);
    pass.keep_drafted(layer_, {gated});
    CausalConvolution{layer_}.forward({tensors.values(conv_).data(), taps_, channels_}, gated, mixed, pass);
    pass.add_bias(tensors, conv_bias_, mixed);
    pass.backend.multiply(all.y.slice_cols(channels_, channels_), mixed);
  }
  finish(Operation::kAttentionProjections, tensors, mixed, y, pass);
}

void ShortConvolution::accept(const Tensors& tensors, const AcceptedDrafts& drafts, const Pass& pass) const {
  CausalConvolution{layer_}.accept({tensors.values(conv_).data(), taps_, channels_}, drafts, 0,
                                   pass.scratch.mixed.resize(drafts.count, channels_), pass);
}

}  // namespace bitsmith
