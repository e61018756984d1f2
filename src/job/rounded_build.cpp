#include "job/rounded_build.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "base/system.h"
#include "calibrate/rounded_branch.h"
#include "checkpoint/tiles.h"
#include "quant/error_sums.h"

namespace bitsmith {

Blueprint Rounding::blueprint(const ModelFiles& source) const {
  Recipe recipe = uniform_recipe(bits, 64, as_mlx_lm);
  recipe.force_method(Method::kRtn);
  return make_blueprint(recipe, source);
}

std::string Rounding::name() const { return fmt::format("{} {}-bit", as_mlx_lm ? "mlx-lm" : "uniform", bits); }

Rounding nearest_rounding(const ModelFiles& source, int64_t bytes) {
  const bool as_mlx_lm = !source.config().only_in_mlx_vlm;
  const auto distance = [&](int bits) { return std::abs(Rounding{bits, as_mlx_lm}.blueprint(source).bytes() - bytes); };
  return {std::ranges::min(kAffineBits, {}, distance), as_mlx_lm};
}

std::optional<Rounding> rounding_of_at_least(const ModelFiles& source, int64_t bytes) {
  for (const int bits : kAffineBits) {
    const Blueprint uniform = Rounding{bits, false}.blueprint(source);
    if (uniform.bytes() < bytes) continue;
    const auto specs = [](const TensorChoice& choice) { return std::pair(choice.spec, choice.copies()); };
    return Rounding{
        bits, !source.config().only_in_mlx_vlm &&
                  std::ranges::equal(uniform.tensors, Rounding{bits}.blueprint(source).tensors, {}, specs, specs)};
  }
  return {};
}

RoundedBuild::RoundedBuild(const ModelFiles& source, Rounding rounding, Backend& backend)
    : source_(source),
      backend_(backend),
      config_(parse_model_config(source.config_json(), (source.folder() / "config.json").string(), true)),
      blueprint_(rounding.blueprint(source)) {}

void RoundedBuild::convert(const TensorChoice& choice, Held& held) const {
  const TensorInfo& tensor = choice.tensor;
  const int64_t row_bytes = tensor.cols * dtype_bytes(choice.type), matrix_bytes = tensor.rows * row_bytes;
  if (!choice.spec) held.dense.resize(tensor.count * matrix_bytes);
  held.quantized.reserve(tensor.count);
  for (int64_t expert = 0; expert < tensor.count; ++expert) {
    held.views.push_back(
        choice.spec ? held.quantized.emplace_back(tensor.rows, tensor.cols, *choice.spec, choice.type).view()
                    : MatrixView{tensor.rows, tensor.cols,
                                 Dense{choice.type, Bytes(held.dense).subspan(expert * matrix_bytes, matrix_bytes)}});
  }
  const std::vector<MatrixView>& originals = source_.matrices(tensor);
  const bool is_cast = source_.stored_type(tensor) != choice.type;
  std::vector<RowBuffer> buffers(backend_.pool().size());
  for_each_tile(tensor, backend_.pool(), nullptr, [&](const Tile& tile, int worker) {
    const Rows values = buffers[worker].resize(tile.rows, tensor.cols);
    decode_and_release(originals[tile.expert], tile, values, backend_);
    if (!choice.spec) {
      encode_floats(choice.type, {values.data, static_cast<size_t>(tile.rows * tensor.cols)},
                    &held.dense[tile.expert * matrix_bytes + tile.first_row * row_bytes]);
      return;
    }
    if (is_cast) round_rows(values, choice.type, values);
    held.quantized[tile.expert].set_rows(tile.first_row,
                                         quantize_matrix(values, *choice.spec, choice.type, Method::kRtn).matrix);
  });
  source_.release();
}

const std::vector<MatrixView>& RoundedBuild::matrices(const TensorInfo& tensor) const {
  const bool tied = tensor.layer == kOutsideLayers && tensor.slot == kHeadSlot && config_.tied_embeddings;
  const TensorChoice& choice = blueprint_.choice(tied ? config_.outer.tensors[kEmbeddingSlot] : tensor);
  const TensorInfo& stored = choice.tensor;
  if (stored.copied || stored.streamed) return source_.matrices(stored);
  const std::scoped_lock lock(mutex_);
  const auto [entry, added] = held_.try_emplace({stored.layer, stored.slot});
  if (added) convert(choice, entry->second);
  return entry->second.views;
}

std::vector<float> RoundedBuild::values(const TensorInfo& tensor) const {
  std::vector<float> values = source_.values(blueprint_.choice(tensor).tensor);
  if (!tensor.integers.empty()) return values;
  const Rows row(values.data(), 1, std::ssize(values));
  for (float& value : values) value -= tensor.offset_in_mlx();
  round_rows(row, blueprint_.choice(tensor).type, row);
  for (float& value : values) value += tensor.offset_in_mlx();
  return values;
}

RowRounding RoundedBuild::rounding(const TensorInfo& tensor) const {
  const TensorChoice& choice = blueprint_.choice(tensor);
  return choice.spec ? row_rounding(*choice.spec, choice.type, Method::kRtn) : RowRounding();
}

void RoundedBuild::release() const {
  const std::scoped_lock lock(mutex_);
  std::erase_if(held_, [](const auto& entry) { return entry.first.first != kOutsideLayers; });
  source_.release();
  return_freed_memory();
}

}  // namespace bitsmith
