#include "blocks/mlp.h"

namespace bitsmith {

Mlp::Mlp(Layer& layer, const std::string& path, const Options& options) : options_(options) {
  gate_ = layer.declare_reader(path + ".gate_proj", options.tensor_class, options.width);
  up_ = layer.declare_reader(path + ".up_proj", options.tensor_class, options.width);
  layer.tensors[up_].same_format_as = gate_;
  readers_ = {gate_, up_};
  writer_ = layer.declare_writer(path + ".down_proj", options.tensor_class, options.width);
  gate_bias_ = layer.declare_bias(gate_, options.bias);
  up_bias_ = layer.declare_bias(up_, options.bias);
  down_bias_ = layer.declare_bias(writer_, options.bias);
}

void Mlp::forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const {
  const Product gate = product_into(pass.scratch.wide[0], tensors.matrix(gate_), x);
  const Product up = product_into(pass.scratch.wide[1], tensors.matrix(up_), x);
  pass.project(Operation::kMlp, x, {gate, up});
  {
    const Timed timed(pass.profile, Operation::kMlp);
    pass.add_bias(tensors, gate_bias_, gate.y);
    pass.add_bias(tensors, up_bias_, up.y);
    pass.backend.glu(options_.nonlinearity, gate.y, up.y);
  }
  pass.write(Operation::kMlp, tensors, writer_, down_bias_, gate.y, y);
}

}  // namespace bitsmith
