#include "model/layer_sweep.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/interrupt.h"
#include "model/memory_model.h"

namespace bitsmith {

namespace {

std::vector<int64_t> sequence_starts(std::span<const Sequence> sequences) {
  std::vector<int64_t> starts{0};
  for (const Sequence& sequence : sequences) starts.push_back(starts.back() + std::ssize(sequence));
  return starts;
}

// Both parts of the rows stay in memory, or neither does.
RowStore share_of_rows(int64_t rows, int64_t cols, const ModelConfig& config, const SweepOptions& options) {
  const bool fits = rows * config.row_floats() * int64_t{sizeof(float)} <= options.max_memory;
  return {rows, cols, fits ? options.max_memory : 0, options.spill_folder};
}

}  // namespace

LayerSweep::LayerSweep(Backend& backend, const Weights& outer, std::span<const Sequence> sequences,
                       SweepOptions options)
    : backend_(&backend),
      options_(std::move(options)),
      starts_(sequence_starts(sequences)),
      hidden_(share_of_rows(starts_.back(), outer.config().residual_width(), outer.config(), options_)),
      carried_(share_of_rows(starts_.back(), outer.config().carried, outer.config(), options_)),
      scratch_(std::make_shared<Scratch>()) {
  cut_into_chunks();
  Sequence tokens;
  for (const Sequence& sequence : sequences) tokens.insert(tokens.end(), sequence.begin(), sequence.end());
  backend.team().apart([&] {
    update([&](const Chunk& chunk, Rows hidden, const Pass& pass) {
      embed(outer, std::span(tokens).subspan(chunk.first_row, chunk.rows), hidden, pass);
    });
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
      if (chunks_.empty() || chunks_.back().partial || chunks_.back().rows + length > limit ||
          std::ssize(chunks_.back().slices) == sequences_in_chunk(limit)) {
        chunks_.push_back({first});
      }
      chunks_.back().rows += length;
      chunks_.back().slices.push_back({nullptr, 0, length});
    }
  }
}

void LayerSweep::for_each_pass(std::span<const Chunk> chunks, FunctionRef<void(const Chunk&, Pass)> step) const {
  SequenceState state;
  for (const Chunk& chunk : chunks) {
    check_interrupt();
    Slice part = chunk.slices.front();
    if (part.position == 0) state = {};
    part.state = &state;
    const std::span<const Slice> batch = chunk.partial ? std::span<const Slice>(&part, 1) : chunk.slices;
    step(chunk, Pass{*backend_, scratch_->workspace, batch, Mode{.activations = options_.activations, .bulk = true}});
  }
}

void LayerSweep::carry_rows(int64_t first, int64_t count, Parcel& parcel) {
  hidden_.carry(first, count, parcel);
  carried_.carry(first, count, parcel);
}

void LayerSweep::update(FunctionRef<void(const Chunk&, Rows, const Pass&)> step) {
  // The parts of a long sequence go to one rank.
  std::vector<std::span<const Chunk>> runs;
  for (const Chunk& chunk : chunks_) {
    if (chunk.slices.front().position == 0) runs.emplace_back(&chunk, 0);
    runs.back() = {runs.back().data(), runs.back().size() + 1};
  }
  const auto pass_run = [&](int64_t run) {
    for_each_pass(runs[run], [&](const Chunk& chunk, Pass pass) {
      const Rows hidden = hidden_.open(chunk.first_row, chunk.rows, scratch_->spilled);
      pass.carried = carried_.open(chunk.first_row, chunk.rows, scratch_->carried);
      step(chunk, hidden, pass);
      carried_.write(chunk.first_row, pass.carried);
      hidden_.write(chunk.first_row, hidden);
    });
  };
  backend_->team().share(std::ssize(runs), pass_run, [&](int64_t run, Parcel& parcel) {
    for (const Chunk& chunk : runs[run]) carry_rows(chunk.first_row, chunk.rows, parcel);
  });
}

std::span<const LayerSweep::Chunk> LayerSweep::chunks_before(int64_t end_row) const {
  return {chunks_.begin(), std::ranges::lower_bound(chunks_, end_row, {}, &Chunk::first_row)};
}

void LayerSweep::try_each(std::span<const Chunk> chunks, FunctionRef<void(int64_t, Rows, const Pass&)> visit) const {
  RowBuffer copy;
  for_each_pass(chunks, [&](const Chunk& chunk, Pass pass) {
    backend_->copy(hidden_.read(chunk.first_row, chunk.rows, scratch_->spilled),
                   copy.resize(chunk.rows, hidden_.cols()));
    RowBuffer carried(carried_.read(chunk.first_row, chunk.rows, scratch_->carried));
    pass.carried = carried;
    visit(chunk.first_row, copy, pass);
  });
}

void LayerSweep::relay_chunks(int64_t end_row, FunctionRef<void(int64_t, Rows, const Pass&)> visit,
                              FunctionRef<void(Parcel&)> carry, FunctionRef<void(int64_t)> take) const {
  const std::span<const Chunk> chunks = chunks_before(end_row);
  // A part of a long sequence needs the state that the one before it left.
  if (backend_->team().size() == 1 || std::ranges::any_of(chunks, &Chunk::partial)) {
    return try_each(chunks, [&](int64_t first, Rows rows, const Pass& pass) {
      visit(first, rows, pass);
      take(first);
    });
  }
  backend_->team().relay(
      std::ssize(chunks), [&](int64_t i) { try_each(chunks.subspan(i, 1), visit); }, carry,
      [&](int64_t i) { take(chunks[i].first_row); });
}

void LayerSweep::run_branch(const Branch& branch, const Tensors& tensors, const Routes& forced) {
  const auto held = tensors.hold(*backend_);
  update([&](const Chunk& chunk, Rows hidden, Pass pass) {
    if (!forced.empty()) pass.forced_routing = &forced[&chunk - chunks_.data()];
    branch.forward(tensors, hidden, pass);
  });
}

Routes LayerSweep::run_branch_and_record(const Branch& branch, const Tensors& tensors) {
  const auto held = tensors.hold(*backend_);
  Routes routes;
  backend_->team().apart([&] {
    update([&](const Chunk&, Rows hidden, const Pass& pass) {
      branch.forward(tensors, hidden, pass);
      if (branch.block->as_mixture() != nullptr) routes.push_back(pass.scratch.routing);
    });
  });
  return routes;
}

void LayerSweep::finish_branch(const Branch& branch, const Tensors& tensors,
                               FunctionRef<ConstRows(int64_t, int64_t)> known) {
  const auto held = tensors.hold(*backend_);
  update([&](const Chunk& chunk, Rows hidden, Pass pass) {
    pass.output_input = known(chunk.first_row, chunk.rows);
    branch.forward(tensors, hidden, pass);
  });
}

void LayerSweep::run_layer(const Weights& layer) {
  const auto held = layer.hold(*backend_);
  update([&](const Chunk&, Rows hidden, const Pass& pass) { bitsmith::run_layer(layer, hidden, pass); });
}

void LayerSweep::run_head_input(const Weights& outer) {
  backend_->team().apart([&] {
    update([&](const Chunk&, Rows hidden, const Pass& pass) {
      backend_->copy(head_input(outer, hidden, pass), hidden.slice_cols(0, outer.config().hidden));
    });
  });
}

void LayerSweep::for_each_chunk(FunctionRef<void(int64_t, ConstRows)> visit) const {
  RowBuffer buffer;
  for (const Chunk& chunk : chunks_) visit(chunk.first_row, hidden_.read(chunk.first_row, chunk.rows, buffer));
}

}  // namespace bitsmith
