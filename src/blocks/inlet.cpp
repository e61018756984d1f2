#include "blocks/inlet.h"

#include "blocks/layer.h"

namespace bitsmith {

Norm Inlet::stream_norm(Layer& layer, const std::string& path, Streams streams) {
  streams.norm.groups = streams.count;
  return {layer, path + ".hc_norm", streams.count * layer.hidden, streams.norm};
}

// A probe cannot reach the head's gates, so recipes leave those alone.
Inlet::Inlet(Layer& layer, const std::string& path, Norm norm, const Streams& streams, bool joins)
    : norm_(std::move(norm)), streams_(streams.count) {
  const int64_t width = streams.count * layer.hidden;
  const TensorClass gates = joins ? TensorClass::kAttention : TensorClass::kUnquantized;
  down_ = layer.declare_inner(path + ".input_mix_weight_down", gates, streams.rank, width);
  up_ = layer.declare_inner(path + ".input_mix_weight_up", gates, width, streams.rank);
  if (joins)
    injection_ =
        layer.declare_uncalibrated(path + ".block_inject_weight", TensorClass::kUnquantized, streams.count, width);
}

Rows Inlet::read(const Tensors& tensors, ConstRows residual, const Pass& pass) const {
  Backend& backend = pass.backend;
  const Rows x = pass.scratch.normed.resize(residual.rows, residual.cols / streams_);
  const Rows normed = streams_ == 1 ? x : pass.scratch.streams[0].resize(residual.rows, residual.cols);
  {
    const Timed timed(pass.profile, Operation::kOther);
    norm_.forward(tensors, residual, normed, backend);
  }
  if (streams_ == 1) return x;

  const float share = 1 / static_cast<float>(streams_);
  const Product low = product_into(pass.scratch.streams[1], tensors.matrix(down_), normed);
  const Product gates = product_into(pass.scratch.streams[2], tensors.matrix(up_), normed);
  pass.shows(down_, normed);
  pass.project(Operation::kOther, normed, {low});
  backend.scale(low.y, share);
  backend.glu(Nonlinearity::kSilu, low.y, {});
  pass.shows(up_, low.y);
  pass.project(Operation::kOther, low.y, {gates});
  if (injection_ != kNoSlot) {
    pass.project(Operation::kOther, normed, {product_into(pass.scratch.injection, tensors.matrix(injection_), normed)});
    backend.scale(pass.scratch.injection, share);
  }
  const Timed timed(pass.profile, Operation::kOther);
  backend.sigmoid_gate(normed, gates.y);
  backend.copy(normed.slice_cols(0, x.cols), x);
  for (int stream = 1; stream < streams_; ++stream) backend.add(normed.slice_cols(stream * x.cols, x.cols), x);
  backend.scale(x, share);
  return x;
}

void Inlet::join(ConstRows y, Rows residual, const Pass& pass) const {
  if (streams_ == 1) return pass.backend.add(y, residual);
  const Rows weighed = pass.scratch.streams[0].resize(y.rows, y.cols);
  for (int stream = 0; stream < streams_; ++stream) {
    pass.backend.copy(y, weighed);
    pass.backend.scale(weighed, 2);
    pass.backend.sigmoid_gate(weighed, pass.scratch.injection.view().slice_cols(stream, 1));
    pass.backend.add(weighed, residual.slice_cols(stream * y.cols, y.cols));
  }
}

}  // namespace bitsmith
