#pragma once

#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "store/row_store.h"

namespace bitsmith {

// One model's side of a comparison.
struct HeadInput {
  std::string name;  // for errors
  MatrixView head;
  const RowStore* rows = nullptr;  // after the final norm
  bool mapped = true;              // the head lies in a mapped file, and leaves the resident set as it is used
  Activations activations = Activations::kFloat;
  float cap = 0;  // ModelConfig::logit_cap
};

struct TokenScore {
  double kl = 0;               // KL(teacher ‖ this model) in nats, over the whole vocabulary
  double log_probability = 0;  // of the target
  Token likeliest = 0;         // the lowest id, if several tie
};

// [model][row]. The first model is the teacher. All have one row for each target, and heads with as many rows.
// Logits are made a tile at a time and reduced at once, so memory depends on neither the vocabulary nor the rows.
// Logits that are not finite are an error.
std::vector<std::vector<TokenScore>> score_heads(Backend& backend, std::span<const HeadInput> models,
                                                 std::span<const Token> targets);

// What score_heads holds for models whose rows are on disk.
int64_t head_scoring_bytes(int64_t models, int64_t rows, int64_t hidden);

}  // namespace bitsmith
