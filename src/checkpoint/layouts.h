#pragma once

#include <string>
#include <vector>

#include "format/shard_writer.h"
#include "recipe/blueprint.h"

// Where each entry of the tensor table goes in a checkpoint that is being written.
namespace bitsmith {

// The name of a tensor's values or codes in an MLX checkpoint.
std::string mlx_stored_name(const TensorInfo& tensor);
// The modules that a quantized tensor is stored as: its own, and that of any copy.
std::vector<std::string> module_names(const TensorChoice& choice);
std::vector<TensorLayout> mlx_layout(const Blueprint& blueprint);
// New shards, if the disk has room for them. `format` is as in ShardOptions.
ShardWriter create_shards(const fs::path& folder, const std::vector<TensorLayout>& layout, const std::string& format);

// `row` counts through the whole stack.
void write_affine_rows(const ShardWriter& shards, const std::string& module, int64_t row, const AffineMatrix& rows);
void write_mxfp4_rows(const ShardWriter& shards, const TensorInfo& tensor, int64_t row, const MatrixView& rows);
// Rounds to `type`. Writes nothing and returns false if a result is not finite.
[[nodiscard]] bool write_dense_rows(const ShardWriter& shards, const std::string& name, int64_t row, ConstRows rows,
                                    DType type);
// For values that come from a source: those that are not finite are an error that names the tensor.
[[noreturn]] void refuse_non_finite(std::string_view tensor, DType type);

// The names and shapes of a Hugging Face checkpoint.
struct HuggingFaceLayout {
  struct Place {
    std::string name;
    int64_t first_row = 0;
  };

  NamePrefixes prefixes;
  bool by_expert = false;  // prefer a tensor for each expert, where the family has such names

  // The stored tensors that this entry adds; none for the second half of a fused pair.
  std::vector<TensorLayout> stored(const TensorInfo& tensor, DType type) const;
  SourceName source_of(const TensorInfo& tensor) const;
  Place place(const TensorInfo& tensor, int64_t expert) const;

  // Whether its rows do not lie one after another where `place` says. Such a tensor goes through write_rearranged.
  bool is_rearranged(const TensorInfo& tensor) const { return source_of(tensor).packing != Packing::kRows; }
  // Writes, as BF16, the stored tensor that this entry adds. fill(member, expert, values) gives one whole matrix of
  // each tensor of the layer that lies in it.
  void write_rearranged(const ShardWriter& shards, const Layer& layer, const TensorInfo& tensor, ThreadPool& pool,
                        FunctionRef<void(const TensorInfo&, int64_t, Rows)> fill) const;
};

}  // namespace bitsmith
