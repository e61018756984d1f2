#pragma once

#include "blocks/causal_convolution.h"
#include "blocks/layer.h"

namespace bitsmith {

// Embeddings of the runs of tokens that end at each position. Each head hashes the last 2, 3 or more tokens into a
// table of its own. All of those lie end to end in one streamed table, which is stored in shards.
class NgramTable {
 public:
  struct Options {
    int longest = 0, heads_for_each = 0;  // the tokens of the longest run, and the heads for each length
    int64_t width = 0;                    // of all heads together
    int64_t least_rows = 0;               // each head has the next prime from here on
    int64_t row_step = 1;                 // the table is padded to a multiple of this
    int shards = 1;
    int number = 0;  // among the model's tables, which go on through the primes and have other hashes
    int64_t vocab = 0, seed = 0;
    int64_t end_token = 0;  // a run does not reach across it
    int state = 0;          // see SequenceState::layers
  };

  NgramTable(Layer& layer, const std::string& path, const Options& options);

  // Each row of `tokens` has its id plus one in all of token_columns(). A block keeps them first for its drafts.
  void look_up(const Tensors& tensors, ConstRows tokens, Rows out, const Pass& pass) const;
  void accept(const AcceptedDrafts& drafts, const Pass& pass) const;

  int64_t token_columns() const { return options_.longest; }

 private:
  // The table's row for each head, from a token and those before it, each plus one.
  void hash(std::span<const float> history, std::span<int64_t> rows) const;

  Options options_;
  std::vector<int64_t> multipliers_, head_rows_, head_offsets_;
  std::vector<int64_t> shard_ends_;
  Slot first_shard_;
  // With these taps, column i of a convolution gives the token i places back.
  RowBuffer delays_;
  CausalConvolution history_;
};

}  // namespace bitsmith
