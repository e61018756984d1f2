#include "engine/runner.h"

#include <algorithm>

#include "base/system.h"

namespace bitsmith {

void prefault_weights(const Model& model, ThreadPool& pool) {
  if (model.files.resident_bytes() > total_memory_bytes()) return;
  const std::vector<TensorInfo>& tensors = model.files.tensors();
  pool.parallel_for(std::ssize(tensors), [&](int64_t index, int) {
    if (!tensors[index].is_matrix() || tensors[index].streamed) return;
    for (const MatrixView& matrix : model.files.matrices(tensors[index])) prefault_mapped(matrix);
  });
}

void Runner::run(std::span<const Token> tokens, std::span<const Slice> batch, Phase phase) {
  const Rows hidden = hidden_.resize(std::ssize(tokens), model_.config().residual_width());
  forward(model_, tokens, hidden, pass(batch, phase));
}

void Runner::accept(const AcceptedDrafts& drafts) { accept_drafts(model_, drafts, pass({}, Phase::kDecode)); }

void Runner::free_scratch() {
  scratch_ = {};
  for (RowBuffer* buffer : {&hidden_, &chosen_, &logits_}) *buffer = {};
}

Rows Runner::logits(std::span<const int64_t> rows) {
  const Rows logits = logits_.resize(std::ssize(rows), model_.config().vocab);
  if (rows.empty()) return logits;
  const Rows chosen = chosen_.resize(std::ssize(rows), hidden_.cols());
  for (int64_t i = 0; i < chosen.rows; ++i) std::copy_n(hidden_[rows[i]], chosen.cols, chosen[i]);
  head(model_.outer, chosen, logits, pass({}, Phase::kDecode));
  return logits;
}

}  // namespace bitsmith
