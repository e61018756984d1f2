#pragma once

#include <span>

#include "model/forward.h"

namespace bitsmith {

// Reads the weights in now, so that the first tokens do not wait for the disk. Skipped if they would not fit in memory.
void prefault_weights(const Model& model, ThreadPool& pool);

// A model with the scratch to run it: tokens in, logits out.
class Runner {
 public:
  Runner(const Model& model, Backend& backend, Activations activations, bool byte_cache = false)
      : model_(model), backend_(backend), activations_(activations), byte_cache_(byte_cache) {}

  // Runs the slices' tokens, given end to end, and advances their states.
  void run(std::span<const Token> tokens, std::span<const Slice> batch, Phase phase);
  // Logits for these rows of the last run, valid until the next call. They come from the decode kernels whatever the
  // phase was: a head serves a few rows, and one choice keeps the results the same for all callers.
  Rows logits(std::span<const int64_t> rows);

  void accept(const AcceptedDrafts& drafts);
  // The last run's rows, before the final norm.
  ConstRows hidden() const { return hidden_; }
  // For more work in the same scratch and mode, between two runs.
  Pass pass(std::span<const Slice> batch, Phase phase) {
    return {backend_, scratch_, batch, {activations_, phase, byte_cache_}, nullptr, profile_};
  }

  void free_scratch();
  void record_into(Profile* profile) { profile_ = profile; }

 private:
  const Model& model_;
  Backend& backend_;
  Activations activations_;
  bool byte_cache_;
  Profile* profile_ = nullptr;
  Workspace scratch_;
  RowBuffer hidden_, chosen_, logits_;
};

}  // namespace bitsmith
