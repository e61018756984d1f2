#include "model/layer_sweep.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/interrupt.h"

namespace bitsmith {

namespace {

std::vector<int64_t> sequence_starts(std::span<const Sequence> sequences) {
  std::vector<int64_t> starts{0};
  for (const Sequence& sequence : sequences) starts.push_back(starts.back() + std::ssize(sequence));
  return starts;
}

}  // namespace

LayerSweep::LayerSweep(Backend& backend, const Weights& ends, std::span<const Sequence> sequences, SweepOptions options)
    : backend_(&backend),
      options_(std::move(options)),
      starts_(sequence_starts(sequences)),
      hidden_(starts_.back(), ends.config().hidden, options_.max_memory, options_.spill_folder),
      scratch_(std::make_shared<Scratch>()) {
  cut_into_chunks();
  Sequence tokens;
  for (const Sequence& sequence : sequences) tokens.insert(tokens.end(), sequence.begin(), sequence.end());
  std::span<const Token> left = tokens;
  update(nullptr, [&](Rows hidden, const Pass& pass) {
    embed(ends, left.first(hidden.rows), hidden, pass);
    left = left.subspan(hidden.rows);
  });
}

void LayerSweep::cut_into_chunks() {
  const int64_t limit = options_.chunk_rows;
  BITSMITH_CHECK(limit > 0);
  for (int64_t sequence = 0; sequence < sequence_count(); ++sequence) {
    const int64_t first = starts_[sequence];
    const int64_t length = starts_[sequence + 1] - first;
    if (length > limit) {
      for (int64_t position = 0; position < length; position += limit) {
        const int64_t count = std::min(limit, length - position);
        chunks_.push_back({first + position, count, true, {{nullptr, position, count}}});
      }
    } else if (length > 0) {
      if (chunks_.empty() || chunks_.back().partial || chunks_.back().rows + length > limit) chunks_.push_back({first});
      chunks_.back().rows += length;
      chunks_.back().slices.push_back({nullptr, 0, length});
    }
  }
}

void LayerSweep::update(Observer* observer, FunctionRef<void(Rows, const Pass&)> step) {
  SequenceState carried;
  for (const Chunk& chunk : chunks_) {
    check_interrupt();
    Slice part = chunk.slices.front();
    if (part.position == 0) carried = {};
    part.state = &carried;
    const std::span<const Slice> batch = chunk.partial ? std::span<const Slice>(&part, 1) : chunk.slices;
    const Rows hidden = hidden_.open(chunk.first_row, chunk.rows, scratch_->spilled);
    step(hidden, Pass{*backend_, scratch_->workspace, batch, Mode{options_.activations}, observer});
    hidden_.write(chunk.first_row, hidden);
  }
}

void LayerSweep::run_mixer(const Weights& layer, Observer* observer) {
  update(observer, [&](Rows hidden, const Pass& pass) { bitsmith::run_mixer(layer, hidden, pass); });
}

void LayerSweep::run_feed_forward(const Weights& layer, Observer* observer) {
  update(observer, [&](Rows hidden, const Pass& pass) { bitsmith::run_feed_forward(layer, hidden, pass); });
}

void LayerSweep::run_layer(const Weights& layer, Observer* observer) {
  update(observer, [&](Rows hidden, const Pass& pass) { bitsmith::run_layer(layer, hidden, pass); });
}

void LayerSweep::run_final_norm(const Weights& ends) {
  update(nullptr, [&](Rows hidden, const Pass& pass) { final_norm(ends, hidden, hidden, pass); });
}

void LayerSweep::for_each_chunk(FunctionRef<void(int64_t, ConstRows)> visit) const {
  RowBuffer buffer;
  for (const Chunk& chunk : chunks_) visit(chunk.first_row, hidden_.read(chunk.first_row, chunk.rows, buffer));
}

}  // namespace bitsmith
