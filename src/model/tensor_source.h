#pragma once

#include <vector>

#include "families/model_config.h"
#include "format/matrix.h"

namespace bitsmith {

// A stored model, seen through its family's declarations: all that running it needs. Safe from any thread.
class TensorSource {
 public:
  TensorSource() = default;
  virtual ~TensorSource() = default;
  TensorSource(const TensorSource&) = delete;
  TensorSource& operator=(const TensorSource&) = delete;

  virtual const ModelConfig& config() const = 0;
  // The text model's tensor data as stored.
  virtual int64_t bytes() const = 0;
  // tensor.count views into the mapped files, valid while this object lives. A tied head is the embedding.
  virtual const std::vector<MatrixView>& matrices(const TensorInfo& tensor) const = 0;
  // For what is not a matrix. Norms come as gains, with any 1 added in float32.
  virtual std::vector<float> values(const TensorInfo& tensor) const = 0;
  // For a streamed table whose matrices are not yet as this model has them.
  virtual RowRounding rounding(const TensorInfo& /*tensor*/) const { return {}; }
  // Takes the files out of the resident set, with the pages that the system mapped around those that were read.
  virtual void release() const = 0;
};

}  // namespace bitsmith
