#include "blocks/block.h"

namespace bitsmith {

void Block::finish(Operation operation, const Tensors& tensors, ConstRows input, Rows y, const Pass& pass) const {
  if (pass.observer != nullptr && !pass.observer->on_output_projection(input)) return;
  const Product out = product_into(pass.scratch.projected, tensors.matrix(output_projection_), input);
  pass.project(operation, input, {out});
  const Timed timed(pass.profile, Operation::kOther);
  pass.add_bias(tensors, output_bias_, out.y);
  pass.backend.add(out.y, y);
}

}  // namespace bitsmith
