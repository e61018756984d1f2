#pragma once

#include <deque>
#include <set>
#include <string>

#include "base/json.h"
#include "format/gguf_set.h"
#include "model/tensor_source.h"

namespace bitsmith {

// A GGUF file's weights in the model that it was converted from. Opening reads only headers, and checks that the file
// has that model's tensors and no others.
class GgufModel final : public TensorSource {
 public:
  // `teacher` is that model's config.json.
  GgufModel(const fs::path& path, const Json& teacher);

  // The teacher's, but with the file's own rotary scaling and epsilon, and a smaller vocabulary where the converter
  // drops spare rows.
  const ModelConfig& config() const override { return config_; }
  int64_t bytes() const override;
  const std::vector<MatrixView>& matrices(const TensorInfo& tensor) const override;
  std::vector<float> values(const TensorInfo& tensor) const override;
  void release() const override { files_.release(); }

  // By id. Null if the file has no tokenizer.
  const std::vector<std::string_view>* tokens() const;

 private:
  // A declared tensor's share of a stored one, which has `total` outputs.
  struct Share {
    const GgufTensor* stored;
    int64_t first, total;
  };

  [[noreturn]] void refuse(std::string_view difference) const;
  const double* setting(std::string_view key) const;
  void check_metadata() const;
  Json own_rope_scaling() const;
  std::vector<float> rotary_divisors() const;
  void take_own_settings(Json teacher);
  void take_vocabulary();
  Share find_share(const TensorInfo& tensor) const;
  std::span<const int32_t> order(const Transposition& transposition, int64_t first, int64_t count);
  std::vector<MatrixView> locate(const TensorInfo& tensor);
  void check_nothing_is_left() const;

  std::string name_;
  GgufSet files_;
  ModelConfig config_;
  std::vector<std::vector<std::vector<MatrixView>>> located_;  // [layer + 1][slot]
  std::deque<std::vector<int32_t>> orders_;
  std::set<const GgufTensor*> used_;
};

}  // namespace bitsmith
