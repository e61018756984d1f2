#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "blocks/block.h"
#include "blocks/inlet.h"

namespace bitsmith {

// Two branches that read the same residual. The first keeps its output in Pass::carried, from `column` on. The second
// adds its own, and the sum joins the residual through `norm`.
struct Pairing {
  int64_t column = 0;
  std::optional<Norm> norm = {};  // the second has it
};

// residual += scale · post_norm(block(inlet(residual)))
struct Branch {
  Inlet inlet;
  std::shared_ptr<const Block> block;
  std::optional<Norm> post_norm = {};
  float scale = 1;
  std::optional<Pairing> pairing = {};  // it needs a post_norm
  Slot residual_gain = kNoSlot;         // one number that multiplies the residual afterwards; it needs a post_norm too

  void forward(const Tensors& tensors, Rows residual, const Pass& pass) const;
  // Whether the block's output joins the residual linearly, so that its output projection can make up for an error
  // there.
  bool joins_linearly() const { return !post_norm && inlet.streams() == 1; }
};

// A layer's tensors and the branches that use them, in the order in which they run.
struct Layer {
  int index = kOutsideLayers;
  int64_t hidden = 0;
  std::vector<TensorInfo> tensors;  // by slot
  std::vector<Branch> branches;

  // The tensor belongs to the branch that is added next.
  Slot declare(TensorInfo tensor);
  // An input projection: a matrix from the hidden size to `outputs`.
  Slot declare_input(const std::string& path, TensorClass tensor_class, int64_t outputs);
  // A matrix between a block's input and output projections.
  Slot declare_inner(const std::string& path, TensorClass tensor_class, int64_t outputs, int64_t inputs);
  // An output projection: a matrix from `inputs` to the hidden size.
  Slot declare_output(const std::string& path, TensorClass tensor_class, int64_t inputs);
  // A matrix that is none of these; see TensorInfo::uncalibrated.
  Slot declare_uncalibrated(const std::string& path, TensorClass tensor_class, int64_t outputs, int64_t inputs);
  // The taps of a causal convolution of each channel by itself.
  Slot declare_convolution(const std::string& path, int64_t channels, int64_t taps);
  // The bias of a matrix, or kNoSlot if it has none.
  Slot declare_bias(Slot matrix, bool present);

  // For a family's file: `layer.add({layer.norm(...), layer.block<Attention>(...)})`.
  Norm norm(const std::string& path, NormOptions options) { return {*this, path, hidden, options}; }
  template <class Kind>
  std::shared_ptr<const Kind> block(const std::string& path, const typename Kind::Options& options) {
    return std::make_shared<const Kind>(*this, path, options);
  }
  void add(Branch branch) { branches.push_back(std::move(branch)); }
  // It must have been declared.
  TensorInfo& tensor(std::string_view role);
};

}  // namespace bitsmith
