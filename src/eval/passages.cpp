#include "eval/passages.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/progress.h"
#include "base/sha256.h"

namespace bitsmith {

void Passages::add(std::span<const Token> tokens, int64_t first_scored) {
  BITSMITH_CHECK(first_scored >= 0 && first_scored < std::ssize(tokens));
  inputs_.emplace_back(tokens.begin(), tokens.end() - 1);
  targets_.insert(targets_.end(), tokens.begin() + first_scored + 1, tokens.end());
  first_targets_.push_back(std::ssize(targets_));
}

std::string Passages::fingerprint() const {
  Sha256 hash;
  for (int64_t p = 0; p < size(); ++p) {
    hash.add(fmt::format("{} {};", inputs_[p].size(), first_targets_[p + 1]));
    hash.add(inputs_[p].data(), inputs_[p].size() * sizeof(Token));
  }
  return hash.add(targets_.data(), targets_.size() * sizeof(Token)).finish();
}

RowStore Passages::scored_rows(LayerSweep sweep, const Weights& outer, const SweepOptions& options) const {
  sweep.run_head_input(outer);
  RowStore scored(std::ssize(targets_), outer.config().hidden, options.max_memory, options.spill_folder);
  RowBuffer buffer;
  for (int64_t p = 0; p < size(); ++p) {
    const int64_t end = first_targets_[p + 1];
    for (int64_t row = first_targets_[p]; row < end; row += options.chunk_rows) {
      const int64_t count = std::min(options.chunk_rows, end - row);
      const ConstRows rows = sweep.hidden().read(sweep.first_row(p + 1) - (end - row), count, buffer);
      scored.write(row, RowBuffer(rows.slice_cols(0, scored.cols())));
    }
  }
  return scored;
}

RowStore Passages::run(Backend& backend, const TensorSource& files, const SweepOptions& options,
                       const std::string& label) const {
  Team& team = backend.team();
  if (team.size() == 1) return run_alone(backend, files, options, label);
  Passages own;
  for (int64_t p = team.rank(); p < size(); p += team.size()) {
    Sequence tokens = inputs_[p];
    tokens.push_back(scored_in(p) > 0 ? targets_[first_targets_[p + 1] - 1] : 0);
    own.add(tokens, std::ssize(inputs_[p]) - scored_in(p));
  }
  std::optional<RowStore> own_rows;
  if (own.size() > 0) team.apart([&] { own_rows = own.run_alone(backend, files, options, label); });
  RowStore all(std::ssize(targets_), files.config().hidden, options.max_memory, options.spill_folder);
  RowBuffer buffer;
  team.exchange(size(), [&](int64_t p, Parcel& parcel) {
    if (team.owns(p))
      all.write(first_targets_[p], own_rows.value().read(own.first_targets_[p / team.size()], scored_in(p), buffer));
    all.carry(first_targets_[p], scored_in(p), parcel);
  });
  return all;
}

RowStore Passages::run_alone(Backend& backend, const TensorSource& files, const SweepOptions& options,
                             const std::string& label) const {
  const Weights outer(files, kOutsideLayers);
  LayerSweep sweep(backend, outer, inputs_, options);
  outer.release();
  Progress progress(label, files.config().layer_count());
  for (int index = 0; index < files.config().layer_count(); ++index) {
    const Weights layer(files, index);
    sweep.run_layer(layer);
    layer.release();
    progress.advance();
  }
  return scored_rows(std::move(sweep), outer, options);
}

}  // namespace bitsmith
