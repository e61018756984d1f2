#pragma once

#include <optional>
#include <vector>

#include "model/model_files.h"
#include "recipe/recipe.h"

namespace bitsmith {

// How one tensor is stored.
struct TensorChoice {
  TensorInfo tensor;
  std::optional<AffineSpec> spec;  // none: unquantized, or copied
  Method method = Method::kSearch;
  DType type = DType::kBf16;  // of the values, or of the scales and biases

  std::string repeated_as = {};  // the head's name, if the embedding is stored as that too; see ModelConfig

  int copies() const { return repeated_as.empty() ? 1 : 2; }
  // Exactly as stored, with any copy.
  int64_t bytes() const;
};

// A recipe applied to one model: a choice for every entry of the tensor table, in its order.
struct Blueprint {
  DType type = DType::kBf16;
  std::vector<TensorChoice> tensors;
  std::vector<std::string> fallbacks;  // a line for each shape that could not take the recipe's group size

  int64_t bytes() const;
  int64_t parameters() const;
  bool uses(Method method) const;
  // The tensor must exist.
  const TensorChoice& choice(const TensorInfo& tensor) const;
};

// The largest group no larger than spec.group that divides `cols`; none if even 32 does not.
std::optional<AffineSpec> fit_group(AffineSpec spec, int64_t cols);

// `type` is for scales and unquantized tensors. It defaults to the source's, and to BF16 for an F32 source.
Blueprint make_blueprint(const Recipe& recipe, const ModelFiles& source, std::optional<DType> type = {});
Blueprint make_blueprint(const Recipe& recipe, const std::vector<TensorInfo>& tensors, DType type);

}  // namespace bitsmith
