#pragma once

#include <optional>

#include "engine/context_lookup.h"
#include "engine/engine.h"
#include "engine/logit_kernels.h"
#include "engine/mtp_runner.h"

namespace bitsmith {

// How often an MTP head's draft is right on ordinary text, if those before it were.
inline constexpr double kUsualMtpChance = 0.8;

// What one request has shown about drafts.
struct DraftHistory {
  ContextLookup lookup;
  double mtp_chance = kUsualMtpChance;
  int64_t drafted = 0, accepted = 0;
};

struct DraftRequest {
  std::span<const Token> tokens;  // the state holds all but the last
  int64_t prompt_length = 0, most_drafts = 0;
  SequenceState& state;
  DraftHistory& history;
};

// Makes drafts for as long as one is likely to bring more than its row costs. The fuller the batch, the fewer that is.
class Drafter {
 public:
  Drafter(const Model& model, const Drafting& drafting, Runner& runner);

  // For a step in which this many requests decode.
  void begin_step(int64_t rows);
  // Appends the request's drafts.
  void propose(const DraftRequest& request, std::vector<Token>& out);
  static void record(DraftHistory& history, int64_t drafted, int64_t accepted);
  // For every row that has joined a state.
  void follow(SequenceState& state, int64_t position, std::span<const Token> tokens, ConstRows hidden, Phase phase) {
    if (mtp_) mtp_->follow(state, position, tokens, hidden, phase);
  }

 private:
  Drafting drafting_;
  std::optional<MtpRunner> mtp_;
  const LogitKernels& kernels_;
  // In steps of one token: a further row in the batch, and that with the making of its draft.
  double row_cost_, draft_cost_;
  double step_cost_ = 0, expected_tokens_ = 0;
  int64_t drafts_left_ = 0;
};

}  // namespace bitsmith
