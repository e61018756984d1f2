#pragma once

#include "blocks/ngram_table.h"

namespace bitsmith {

// Adds what the last tokens look up to every residual stream, as far as that stream agrees with it, and then a dilated
// convolution of the same. It reads and writes all streams, and finds each row's token in Pass::carried.
class NgramEmbedding : public Block {
 public:
  struct Options {
    NgramTable::Options table;
    int streams = 1, taps = 0;
    NormOptions norm = {};
  };

  NgramEmbedding(Layer& layer, const std::string& path, const Options& options);

  void forward(const Tensors& tensors, ConstRows x, Rows y, const Pass& pass) const override;
  void accept(const Tensors& tensors, const AcceptedDrafts& drafts, const Pass& pass) const override;
  bool mixes_tokens() const override { return true; }
  bool reads_carried() const override { return true; }
  int64_t state_floats(int64_t /*positions*/) const override { return reach() * (width_ + table_.token_columns()); }
  int64_t scratch_floats() const override { return 3 * (width_ + options_.table.width); }

 private:
  // The inputs that the convolution spans.
  int64_t reach() const { return int64_t{options_.taps - 1} * options_.table.longest + 1; }
  // With rows of zeros between them, in scratch.
  ConstRows dilated_taps(const Tensors& tensors, const Pass& pass) const;
  // Turns `keys` into each stream's share of `values`.
  void gate(const Tensors& tensors, ConstRows x, Rows keys, ConstRows values, const Pass& pass) const;

  Options options_;
  int64_t width_;  // of all streams
  NgramTable table_;
  Slot key_, value_, conv_;
  Norm key_norm_, query_norm_, conv_norm_;
};

}  // namespace bitsmith
