#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "model/mtp_weights.h"
#include "model/weights.h"
#include "store/model_identity.h"

namespace bitsmith {

// A JSON array of ids that the model can run.
std::vector<Token> read_token_ids(const fs::path& path, const ModelConfig& config);

// True of a file from write_logits and of an empty one, which a new run may replace unasked.
bool holds_only_logits(const fs::path& path);

// Writes the float32 tensor "logits", [tokens, vocabulary], a few rows at a time. The file appears only when whole.
// Tokens before `decode_from` run as a prompt, and the rest one by one through the decode kernels.
void write_logits(const Model& model, Backend& backend, Activations activations, std::span<const Token> tokens,
                  int64_t decode_from, const ModelWatch& source, const fs::path& path);

// The same for the model's MTP head, [tokens − 1, vocabulary]: row i guesses token i + 2 from those up to i + 1.
void write_mtp_logits(const Model& model, const MtpWeights& head, Backend& backend, Activations activations,
                      std::span<const Token> tokens, const ModelWatch& source, const fs::path& path);

}  // namespace bitsmith
