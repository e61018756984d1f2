#include "model/forward.h"

#include "base/error.h"

namespace bitsmith {

void embed(const Weights& outer, std::span<const Token> tokens, Rows hidden, const Pass& pass) {
  {
    const Timed timed(pass.profile, Operation::kOther);
    const ModelConfig& config = outer.config();
    const MatrixView& table = outer.matrix(kEmbeddingSlot);
    const Rows first = hidden.slice_cols(0, config.hidden);
    pass.backend.pool().for_each_row(std::ssize(tokens), hidden.cols, [&](int64_t row) {
      BITSMITH_CHECK(tokens[row] >= 0 && tokens[row] < table.rows);
      pass.backend.decode(table, tokens[row], first.slice_rows(row, 1));
      if (config.carries_tokens) pass.carried[row][0] = static_cast<float>(tokens[row]);
    });
    if (config.embedding_scale != 1) pass.backend.scale(first, config.embedding_scale);
    config.embedding_norm.forward(outer, first, first, pass.backend);
    for (int64_t col = first.cols; col < hidden.cols; col += first.cols)
      pass.backend.copy(first, hidden.slice_cols(col, first.cols));
  }
  if (const auto& per_layer = outer.config().layer_embeddings) per_layer->forward(outer, tokens, hidden, pass);
}

void run_layer(const Weights& layer, Rows hidden, const Pass& pass) {
  for (const Branch& branch : layer.layer().branches) branch.forward(layer, hidden, pass);
}

Rows head_input(const Weights& outer, ConstRows hidden, const Pass& pass) {
  const Rows x = outer.config().final_norm.read(outer, hidden, pass);
  if (const float scale = outer.config().logit_scale; scale != 1) pass.backend.scale(x, scale);
  return x;
}

void head(const Weights& outer, ConstRows hidden, Rows logits, const Pass& pass) {
  pass.project(Operation::kHead, head_input(outer, hidden, pass), {{&outer.matrix(kHeadSlot), logits}});
  const Timed timed(pass.profile, Operation::kHead);
  if (const float cap = outer.config().logit_cap; cap != 0) pass.backend.soft_cap(logits, cap);
}

void accept_drafts(const Model& model, const AcceptedDrafts& drafts, const Pass& pass) {
  if (drafts.count == 0) return;
  for (const Weights& layer : model.layers) {
    for (const Branch& branch : layer.layer().branches) branch.block->accept(layer, drafts, pass);
  }
}

void forward(const Model& model, std::span<const Token> tokens, Rows hidden, const Pass& pass) {
  Pass whole = pass;
  whole.carried = pass.scratch.carried.resize(hidden.rows, model.config().carried);
  embed(model.outer, tokens, hidden, whole);
  for (const Weights& layer : model.layers) {
    run_layer(layer, hidden, whole);
  }
}

}  // namespace bitsmith
