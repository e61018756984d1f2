#pragma once

#include <span>

#include "model/weights.h"

// The one forward pass. Generation, evaluation and calibration differ only in the loops around it.
namespace bitsmith {

// `hidden` is the residual stream, [rows, config.residual_width()]. Tokens must be below config.vocab. These two need
// pass.carried, [rows, config.carried].
void embed(const Weights& outer, std::span<const Token> tokens, Rows hidden, const Pass& pass);
void run_layer(const Weights& layer, Rows hidden, const Pass& pass);
// The head's input: the final norm, times any scale on the logits. It lies in scratch.
Rows head_input(const Weights& outer, ConstRows hidden, const Pass& pass);
// [rows, config.vocab] logits.
void head(const Weights& outer, ConstRows hidden, Rows logits, const Pass& pass);

// After a pass whose slices had drafts, and before the next with the same scratch.
void accept_drafts(const Model& model, const AcceptedDrafts& drafts, const Pass& pass);

// The embedding and every layer. It finds room for pass.carried itself.
void forward(const Model& model, std::span<const Token> tokens, Rows hidden, const Pass& pass);

}  // namespace bitsmith
