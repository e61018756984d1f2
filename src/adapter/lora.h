#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json.h"
#include "format/safetensors.h"

namespace bitsmith {

// A matrix that lies in a stored tensor at any strides, which count values.
struct Factor {
  const StoredTensor* stored = nullptr;
  int64_t rows = 0, cols = 0;
  int64_t offset = 0, row_stride = 0, col_stride = 1;

  Factor transposed() const { return {stored, cols, rows, offset, col_stride, row_stride}; }
  Factor slice_rows(int64_t first, int64_t count, int64_t step = 1) const {
    return {stored, count, cols, offset + first * row_stride, row_stride * step, col_stride};
  }
};

// weight += scale · left · right
struct LowRank {
  Factor left, right;
  float scale = 1;
};

inline LowRank transposed(const LowRank& update) {
  return {update.right.transposed(), update.left.transposed(), update.scale};
}

// A LoRA adapter as PEFT or mlx-lm saves it. Opening refuses, by name, every kind whose merge is anything else than
// low-rank updates and whole saved tensors.
class Lora {
 public:
  struct Pair {
    std::string module;  // its path in the model that was trained
    const StoredTensor *a = nullptr, *b = nullptr;
    bool embedding = false;  // PEFT stores an embedding's factors transposed
    bool inner = false;      // PEFT wraps a module's second parameter around its first, which is this
  };
  struct Saved {
    std::string name;
    const StoredTensor* tensor = nullptr;
    bool under_pair = false;  // a copy of the weight that a pair wraps, as opposed to a module trained by itself
  };

  explicit Lora(const fs::path& folder);

  const fs::path& folder() const { return folder_; }
  const fs::path& weights_path() const { return weights_path_; }
  const std::vector<Pair>& pairs() const { return pairs_; }
  const std::vector<Saved>& saved() const { return saved_; }
  bool is_peft() const { return is_peft_; }
  // Whether a tied embedding and head were trained as one matrix. PEFT's layers wrap each by itself, unless told.
  bool keeps_tie() const { return keeps_tie_; }
  // PEFT before 0.19 takes a fused parameter for [experts, inputs, outputs], whatever it is.
  bool predates_expert_swap() const { return predates_expert_swap_; }

  // Whether target_parameters names this parameter of the pair's module.
  bool targets(const Pair& pair, std::string_view parameter) const;
  // The pair's update of a single matrix.
  LowRank update(const Pair& pair) const;
  // That of one of `count` experts. PEFT keeps them in a fused `parameter` of the module, such as "down_proj", and the
  // result is then B · A, which may be the transpose of the update.
  LowRank expert_update(const Pair& pair, int64_t expert, int64_t count, std::string_view parameter) const;
  void release() const;

 private:
  void read_peft_config(const Json& config);
  void read_expert_layouts(const Json& config);
  void read_mlx_config(const Json& config);
  void sort_tensors();
  float scale_of(const std::string& key, int64_t rank) const;
  [[noreturn]] void refuse_shapes(const Pair& pair) const;

  fs::path folder_, weights_path_;
  bool is_peft_;
  std::vector<MappedFile> mappings_;  // the first is the whole file
  Safetensors stored_;
  std::vector<Pair> pairs_;
  std::vector<Saved> saved_;
  double alpha_ = 0;  // mlx-lm's is the scale itself
  bool rank_stabilized_ = false, predates_expert_swap_ = false, keeps_tie_ = true;
  // Whether the columns of a fused B go expert by expert, for each parameter. The empty name stands for all others.
  std::map<std::string, bool, std::less<>> grouped_by_expert_;
  std::vector<std::pair<std::string, double>> alpha_patterns_;
  std::vector<std::string> target_parameters_;
};

}  // namespace bitsmith
