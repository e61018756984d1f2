#pragma once

#include <vector>

#include "base/function_ref.h"
#include "blocks/pass.h"

namespace bitsmith {

class MixtureOfExperts;

// What stands between a norm and the residual stream: attention, an MLP, a mixture of experts and so on.
// Its constructor declares its tensors in a Layer. It holds no values, so one block serves teacher and student.
class Block {
 public:
  virtual ~Block() = default;

  // y += block(x)
  virtual void forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const = 0;

  // The end of `forward`: y += the output projection of `input`, unless the observer ends the block.
  void finish(Operation operation, const Tensors& tensors, ConstRows input, Rows y, const Pass& pass) const;

  // Advances recurrent state over drafts of the last pass. Keys and values need nothing: they lie ready.
  virtual void accept(const Tensors& /*tensors*/, const AcceptedDrafts& /*drafts*/, const Pass& /*pass*/) const {}

  // The matrices whose input is x.
  const std::vector<Slot>& input_projections() const { return input_projections_; }
  // The matrices that have some other input, in the order in which they run; an Observer sees it.
  const std::vector<Slot>& inner() const { return inner_; }
  // The matrix whose output is the block's; an Observer sees its input. A mixture has none, but its parts do.
  Slot output_projection() const { return output_projection_; }
  virtual const MixtureOfExperts* as_mixture() const { return nullptr; }

  // Calls visit(projection, first row, G) for each head of queries and of keys, in order: an error e in the outputs of
  // those rows moves attention's scores by e G eᵀ, squared. Each row of x meets the others at its distance.
  using HeadVisitor = FunctionRef<void(Slot, int64_t, ConstRows)>;
  virtual void visit_head_metrics(const Tensors& /*tensors*/, ConstRows /*x*/, std::span<const int64_t> /*distances*/,
                                  const Pass& /*pass*/, HeadVisitor /*visit*/) const {}

  // Whether a row's output depends on the earlier rows of its sequence.
  virtual bool mixes_tokens() const { return false; }
  // Whether it reads Pass::carried.
  virtual bool reads_carried() const { return false; }
  virtual bool writes_carried() const { return false; }
  // The floats that a sequence of this length carries.
  virtual int64_t state_floats(int64_t /*positions*/) const { return 0; }
  // How many positions its keys and values are kept for; 0 for all.
  virtual int window() const { return 0; }
  // The floats of scratch for each row of a batch, beside those as wide as the residual.
  virtual int64_t scratch_floats() const = 0;

 protected:
  std::vector<Slot> input_projections_, inner_;
  Slot output_projection_ = kNoSlot, output_bias_ = kNoSlot;
};

}  // namespace bitsmith
