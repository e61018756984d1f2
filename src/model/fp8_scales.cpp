#include "model/fp8_scales.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "families/config_fields.h"

namespace bitsmith {

namespace {

bool is_block_side(const Json& side) { return side.is_number_integer() && side >= 1 && side <= 1 << 20; }

void collect_block_sizes(const Json& settings, std::vector<BlockSize>& sizes) {
  if (!settings.is_object()) return;
  for (const auto& [key, value] : settings.items()) {
    const bool is_pair = value.is_array() && value.size() == 2 && is_block_side(value[0]) && is_block_side(value[1]);
    if (is_pair && (key == "weight_block_size" || key == "block_structure")) {
      sizes.emplace_back(value[0].get<int64_t>(), value[1].get<int64_t>());
    }
    collect_block_sizes(value, sizes);
  }
}

// The scales of one matrix as [rows, columns] of blocks.
std::optional<BlockSize> scale_grid(Shape shape) {
  // ModelOpt keeps an axis of 1 for each side of a block.
  if (shape.size() == 4 && shape[1] == 1 && shape[3] == 1) shape = {shape[0], shape[2]};
  if (shape.size() > 2) return {};
  shape.resize(2, 1);
  return BlockSize{shape[0], shape[1]};
}

std::optional<BlockSize> block_for(BlockSize grid, int64_t rows, int64_t cols, std::span<const BlockSize> named) {
  for (const BlockSize& size : named) {
    if (grid == BlockSize{ceil_div(rows, size.first), ceil_div(cols, size.second)}) return size;
  }
  // Without a size that fits, only whole blocks are unambiguous. That covers a scale for each row or matrix.
  if (grid.first < 1 || grid.second < 1 || rows % grid.first != 0 || cols % grid.second != 0) return {};
  if (grid.first != 1 && grid.first != rows && rows / grid.first != cols / grid.second) return {};
  return BlockSize{rows / grid.first, cols / grid.second};
}

}  // namespace

std::vector<BlockSize> fp8_block_sizes(const Json& config) {
  std::vector<BlockSize> sizes;
  for (const Json* holder : {&config, &text_fields(config)}) {
    if (holder->contains("quantization_config")) collect_block_sizes((*holder)["quantization_config"], sizes);
  }
  sizes.emplace_back(128, 128);
  return sizes;
}

const StoredTensor* find_fp8_scales(const ShardSet& shards, const std::string& codes_name) {
  // Both multiply the codes.
  const StoredTensor* scales = shards.find(codes_name + "_scale_inv");
  if (!scales) scales = shards.find(codes_name + "_scale");
  // The shards of a table share one.
  const size_t shard = codes_name.rfind(".shard_");
  return scales || shard == std::string::npos ? scales : shards.find(codes_name.substr(0, shard) + ".weight_scale");
}

bool is_fp8_companion(std::string_view stored_name) {
  constexpr std::string_view kEndings[] = {"_scale_inv",   "weight_scale",     "proj_scale", "input_scale",
                                           "_zero_point",  "input_scale_ub",   ".k_scale",   ".v_scale",
                                           "output_scale", "activation_scale", ".kv_scale",  ".q_scale"};
  return std::ranges::any_of(kEndings, [&](std::string_view ending) { return stored_name.ends_with(ending); });
}

std::vector<MatrixView> fp8_matrices(const StoredTensor& codes, const StoredTensor& scales,
                                     std::span<const BlockSize> block_sizes) {
  const bool stacked = codes.shape.size() == 3, one_scale = scales.elements() == 1;
  const int64_t count = stacked ? codes.shape[0] : 1, rows = codes.shape[stacked ? 1 : 0], cols = codes.shape.back();
  Shape each = one_scale ? Shape() : scales.shape;
  if (stacked && !one_scale) {
    if (each[0] != count) return {};
    each.erase(each.begin());
  }
  const std::optional<BlockSize> grid = scale_grid(each);
  const std::optional<BlockSize> block = grid ? block_for(*grid, rows, cols, block_sizes) : std::nullopt;
  if (!block) return {};
  const int64_t scale_bytes = std::ssize(scales.data) / (one_scale ? 1 : count);
  std::vector<MatrixView> views;
  for (int64_t i = 0; i < count; ++i) {
    views.push_back({rows, cols,
                     Fp8Block{static_cast<int>(block->first), static_cast<int>(block->second), 0,
                              codes.data.subspan(i * rows * cols, rows * cols),
                              Dense{scales.type, scales.data.subspan(one_scale ? 0 : i * scale_bytes, scale_bytes)}}});
  }
  return views;
}

}  // namespace bitsmith
