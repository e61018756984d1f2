#pragma once

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "calibrate/calibrate.h"

namespace bitsmith::testing {

// Keeps a calibrated model in memory, and can stop a run as a kill would.
struct MemorySink : CalibrationSink {
  using Key = std::pair<int, std::string>;  // layer and role

  void write_quantized(const TensorInfo& tensor, std::span<const Quantized> matrices) override {
    quantized[take(tensor)].assign(matrices.begin(), matrices.end());
  }
  void write_unchanged(const TensorInfo& tensor) override { take(tensor); }
  void commit() override {
    if (++commits == stop_at_commit) fail(ErrorKind::kInterrupted, "stopped");
  }

  Weights weights(const ModelFiles& source, int layer) const {
    Weights result(source, layer);
    const auto slot_of = [&](const Key& key) {
      return std::ranges::find(result.layer().tensors, key.second, &TensorInfo::role)->slot;
    };
    for (const auto& [key, matrices] : quantized) {
      if (key.first != layer) continue;
      std::vector<MatrixView> views;
      for (const Quantized& matrix : matrices) views.push_back(matrix.matrix.view());
      result.replace(slot_of(key), views);
      if (key.second == source.config().embedding_name && source.config().tied_embeddings)
        result.replace(kHeadSlot, views);
    }
    return result;
  }

  bool same_as(const MemorySink& other) const {
    if (quantized.size() != other.quantized.size()) return false;
    for (const auto& [key, matrices] : quantized) {
      for (size_t i = 0; i < matrices.size(); ++i) {
        const AffineMatrix &a = matrices[i].matrix, &b = other.quantized.at(key)[i].matrix;
        if (a.codes != b.codes || a.scales != b.scales || a.biases != b.biases) return false;
      }
    }
    return true;
  }

  Key take(const TensorInfo& tensor) {
    ++writes[{tensor.layer, tensor.path()}];
    return {tensor.layer, tensor.path()};
  }

  std::map<Key, std::vector<Quantized>> quantized;
  std::map<Key, int> writes;
  int commits = 0, stop_at_commit = 0;
};

}  // namespace bitsmith::testing
