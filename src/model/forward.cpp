#include "model/forward.h"

#include "base/error.h"

namespace bitsmith {

void embed(const Weights& outer, std::span<const Token> tokens, Rows hidden, const Pass& pass) {
  {
    const Timed timed(pass.profile, Operation::kOther);
    const MatrixView& table = outer.matrix(kEmbeddingSlot);
    pass.backend.pool().for_each_row(std::ssize(tokens), hidden.cols, [&](int64_t row) {
      BITSMITH_CHECK(tokens[row] >= 0 && tokens[row] < table.rows);
      pass.backend.decode(table, tokens[row], hidden.slice_rows(row, 1));
    });
    if (const float scale = outer.config().embedding_scale; scale != 1) pass.backend.scale(hidden, scale);
  }
  if (const auto& per_layer = outer.config().layer_embeddings) per_layer->forward(outer, tokens, hidden, pass);
}

void run_layer(const Weights& layer, Rows hidden, const Pass& pass) {
  for (const Branch& branch : layer.layer().branches) branch.forward(layer, hidden, pass);
}

void head_input(const Weights& outer, ConstRows hidden, Rows normed, const Pass& pass) {
  const Timed timed(pass.profile, Operation::kOther);
  outer.config().final_norm->forward(outer, hidden, normed, pass.backend);
  if (const float scale = outer.config().logit_scale; scale != 1) pass.backend.scale(normed, scale);
}

void head(const Weights& outer, ConstRows hidden, Rows logits, const Pass& pass) {
  const Rows x = pass.scratch.normed.resize(hidden.rows, hidden.cols);
  head_input(outer, hidden, x, pass);
  pass.project(Operation::kHead, x, {{&outer.matrix(kHeadSlot), logits}});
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
