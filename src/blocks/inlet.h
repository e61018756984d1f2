#pragma once

#include <utility>

#include "blocks/norm.h"

namespace bitsmith {

// How a branch or the head reads the residual. Usually that is one norm. Where the residual is several streams side by
// side, it is their mean under learned gates, and the branch's output joins each with a weight of its own.
class Inlet {
 public:
  struct Streams {
    int count = 1;
    int64_t rank = 0;  // of the gates
    NormOptions norm = {};
  };

  Inlet(Norm norm = {}) : norm_(std::move(norm)) {}  // NOLINT(google-explicit-constructor)
  // `norm` is the streams', from stream_norm. Only the head's has no weights to join with.
  Inlet(Layer& layer, const std::string& path, Norm norm, const Streams& streams, bool joins = true);
  static Norm stream_norm(Layer& layer, const std::string& path, Streams streams);

  // The block's input, in scratch.normed.
  Rows read(const Tensors& tensors, ConstRows residual, const Pass& pass) const;
  // residual += y, for the rows of the last `read`.
  void join(ConstRows y, Rows residual, const Pass& pass) const;

  int streams() const { return streams_; }
  // As Block::inner, though an observer cannot end `read`.
  std::vector<Slot> inner() const { return streams_ > 1 ? std::vector{down_, up_} : std::vector<Slot>(); }
  Slot gain() const { return norm_.gain(); }

 private:
  Norm norm_;
  int streams_ = 1;
  Slot down_ = kNoSlot, up_ = kNoSlot, injection_ = kNoSlot;
};

}  // namespace bitsmith
