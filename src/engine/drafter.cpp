#include "engine/drafter.h"

#include <algorithm>

#include "base/error.h"

namespace bitsmith {

namespace {

constexpr int kUsualLookupDrafts = 11, kUsualMtpDrafts = 3;

double share_of_step(const Model& model, int64_t bytes) {
  return static_cast<double>(bytes) / static_cast<double>(model.decode_bytes());
}

// A further row shares the reading of most weights, but has experts of its own.
double cost_of_row(const Model& model) {
  constexpr double kArithmetic = 0.25;
  int64_t routed = 0;
  for (const TensorInfo& tensor : model.files.tensors()) {
    if (tensor.tensor_class == TensorClass::kRoutedExperts)
      routed += model.config().decode_bytes(tensor, model.files.bytes(tensor));
  }
  return kArithmetic + share_of_step(model, routed) / 2;
}

}  // namespace

Drafter::Drafter(const Model& model, const Drafting& drafting, Runner& runner)
    : drafting_(drafting),
      kernels_(logit_kernels(active_isa())),
      row_cost_(cost_of_row(model)),
      draft_cost_(row_cost_) {
  BITSMITH_CHECK((drafting.kind == Draft::kMtp) == (drafting.head != nullptr));
  if (!drafting.head) return;
  mtp_.emplace(model, *drafting.head, runner);
  // Capped, so that the head of a shallow model is still tried.
  constexpr double kDearestDraft = 0.7;
  const int64_t bytes = drafting.head->decode_bytes() + model.outer.matrix(kHeadSlot).bytes();
  draft_cost_ = std::min(kDearestDraft, row_cost_ + share_of_step(model, bytes));
}

void Drafter::begin_step(int64_t rows) {
  expected_tokens_ = static_cast<double>(rows);
  step_cost_ = 1 + row_cost_ * (expected_tokens_ - 1);
  drafts_left_ = drafting_.kind == Draft::kNone ? 0 : kMaxDraftTokens;
}

void Drafter::propose(const DraftRequest& request, std::vector<Token>& out) {
  const int64_t most = std::min<int64_t>(
      {drafting_.most_tokens.value_or(mtp_ ? kUsualMtpDrafts : kUsualLookupDrafts), request.most_drafts, drafts_left_});
  if (most <= 0 || (mtp_ && !mtp_->has_followed(request.state))) return;
  ContextLookup& lookup = request.history.lookup;
  if (!mtp_) lookup.read(request.tokens, request.prompt_length);
  const int64_t length = std::ssize(request.tokens), first = std::ssize(out);
  double chance = 1;
  for (int64_t depth = 0; depth < most; ++depth) {
    chance *= mtp_ ? request.history.mtp_chance : lookup.chance(depth);
    if (chance / draft_cost_ <= expected_tokens_ / step_cost_) return;
    if (mtp_) {
      const std::span<const float> logits =
          mtp_->predict(request.state, length - 1, depth, depth == 0 ? request.tokens.back() : out.back());
      out.push_back(static_cast<Token>(std::max<int64_t>(kernels_.argmax(logits.data(), std::ssize(logits)), 0)));
    } else {
      // A text that repeats itself runs on into its own drafts.
      const int64_t place = lookup.source() + depth;
      out.push_back(place < length ? request.tokens[place] : Token{out[first + place - length]});
    }
    expected_tokens_ += chance;
    step_cost_ += draft_cost_;
    --drafts_left_;
  }
}

void Drafter::record(DraftHistory& history, int64_t drafted, int64_t accepted) {
  history.drafted += drafted;
  history.accepted += accepted;
  constexpr double kLearning = 0.08, kRecovery = 0.005;
  double& chance = history.mtp_chance;
  for (int64_t i = 0; i < std::min(drafted, accepted + 1); ++i) chance += kLearning * ((i < accepted ? 1 : 0) - chance);
  // Only drafting shows whether it pays again, so it is tried now and then.
  if (drafted == 0) chance += kRecovery * (1 - chance);
}

}  // namespace bitsmith
