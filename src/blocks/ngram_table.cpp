#include "blocks/ngram_table.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

namespace bitsmith {

namespace {

// SplitMix64's values from the seed on, made odd and small enough that a product with an id fits in 63 bits.
std::vector<int64_t> hash_multipliers(const NgramTable::Options& options) {
  constexpr uint64_t kStep = 0x9E3779B97F4A7C15, kSeedStep = 10007;
  const auto bound = static_cast<uint64_t>(std::numeric_limits<int64_t>::max() / options.vocab / 2);
  std::vector<int64_t> multipliers;
  for (int i = 0; i < options.longest; ++i) {
    uint64_t bits = options.seed + kSeedStep * options.number + kStep * (i + 2);
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    multipliers.push_back(static_cast<int64_t>(2 * ((bits ^ (bits >> 31)) % bound) + 1));
  }
  return multipliers;
}

int64_t next_prime(int64_t from) {
  for (int64_t candidate = std::max<int64_t>(from, 2);; ++candidate) {
    int64_t divisor = 2;
    while (divisor * divisor <= candidate && candidate % divisor != 0) ++divisor;
    if (divisor * divisor > candidate) return candidate;
  }
}

}  // namespace

NgramTable::NgramTable(Layer& layer, const std::string& path, const Options& options)
    : options_(options),
      multipliers_(hash_multipliers(options)),
      delays_(options.longest, options.longest),
      history_{options.state, &LayerState::recurrent} {
  for (int i = 0; i < options.longest; ++i) delays_[options.longest - 1 - i][i] = 1;
  const int heads = (options.longest - 1) * options.heads_for_each;
  int64_t rows = 0;
  for (int64_t head = -int64_t{options.number} * heads, prime = options.least_rows - 1; head < heads; ++head) {
    prime = next_prime(prime + 1);
    if (head < 0) continue;
    head_rows_.push_back(prime);
    head_offsets_.push_back(std::exchange(rows, rows + prime));
  }
  for (const auto& [name, values] : {std::pair(".layer_multipliers", multipliers_),
                                     {".ngram_heads_vocab_sizes", head_rows_},
                                     {".ngram_heads_offsets", head_offsets_}}) {
    layer.declare({.role = path + name, .cols = std::ssize(values), .integers = values});
  }
  rows = round_up(rows, options.row_step);
  first_shard_ = static_cast<Slot>(layer.tensors.size());
  for (int shard = 0; shard < options.shards; ++shard) {
    const int64_t own_rows = rows / options.shards + (shard < rows % options.shards ? 1 : 0);
    TensorInfo& tensor = layer.tensors[layer.declare_inner(path + ".ngram_embedding.shards", TensorClass::kEmbeddings,
                                                           own_rows, options.width / heads)];
    tensor.streamed = true;
    tensor.part = shard;
    tensor.same_format_as = shard > 0 ? tensor.slot - 1 : kNoSlot;
    tensor.sources = {{path + ".ngram_embedding.shard_" + std::to_string(shard) + ".weight"}};
    // transformers holds it whole.
    if (rows % options.shards == 0) tensor.sources.push_back({path + ".ngram_embedding.weight", shard, options.shards});
    shard_ends_.push_back((shard > 0 ? shard_ends_.back() : 0) + own_rows);
  }
}

void NgramTable::hash(std::span<const float> history, std::span<int64_t> rows) const {
  int64_t token = static_cast<int64_t>(history[0]) - 1, mixed = token * multipliers_[0];
  for (int back = 1; back < options_.longest; ++back) {
    const bool ended = history[back] == 0 || (back > 1 && token == options_.end_token);
    token = ended ? options_.end_token : static_cast<int64_t>(history[back]) - 1;
    mixed ^= token * multipliers_[back];
    for (int head = (back - 1) * options_.heads_for_each; head < back * options_.heads_for_each; ++head) {
      rows[head] = head_offsets_[head] + mixed % head_rows_[head];
    }
  }
}

void NgramTable::look_up(const Tensors& tensors, ConstRows tokens, Rows out, const Pass& pass) const {
  const int64_t heads = std::ssize(head_rows_);
  const Rows history = pass.scratch.narrow[1].resize(tokens.rows, tokens.cols), entries = by_head(out, heads);
  history_.forward(delays_, tokens, history, pass);
  std::vector<int64_t> rows(entries.rows), order(entries.rows);
  for (int64_t t = 0; t < tokens.rows; ++t) hash(history.row(t), std::span(rows).subspan(t * heads, heads));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t entry) { return rows[entry]; });
  // A shard at a time, so that a sweep has no more than one in memory.
  for (std::span<const int64_t> left = order; !left.empty();) {
    const auto end = std::ranges::upper_bound(shard_ends_, rows[left.front()]);
    const Slot slot = first_shard_ + static_cast<Slot>(end - shard_ends_.begin());
    const MatrixView& shard = tensors.matrix(slot);
    const int64_t count =
        std::ranges::partition_point(left, [&](int64_t entry) { return rows[entry] < *end; }) - left.begin();
    const Rows found = pass.scratch.inner[1].resize(count, entries.cols);
    pass.backend.pool().parallel_for(count, [&](int64_t i, int) {
      pass.backend.decode(shard, rows[left[i]] - (*end - shard.rows), found.slice_rows(i, 1));
    });
    if (const RowRounding& round = tensors.rounding(slot)) round(found);
    for (int64_t i = 0; i < count; ++i) std::ranges::copy(found.row(i), entries[left[i]]);
    if (pass.mode.bulk) release_mapped(shard);
    left = left.subspan(count);
  }
}

void NgramTable::accept(const AcceptedDrafts& drafts, const Pass& pass) const {
  history_.accept(delays_, drafts, 0, pass.scratch.narrow[1].resize(drafts.count, token_columns()), pass);
}

}  // namespace bitsmith
