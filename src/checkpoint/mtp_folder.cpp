#include "checkpoint/mtp_folder.h"

#include <nlohmann/json.hpp>

#include "base/safe_write.h"
#include "checkpoint/layouts.h"
#include "checkpoint/output_config.h"
#include "checkpoint/tiles.h"
#include "format/shard_set.h"
#include "model/mtp_weights.h"
#include "store/model_identity.h"

namespace bitsmith {

namespace {

void write_head_tensor(const TensorChoice& choice, const MtpWeights& weights, const ShardWriter& shards,
                       Backend& backend) {
  const TensorInfo& tensor = choice.tensor;
  const Tensors& holder = weights.holder_of(tensor);
  const auto write_dense = [&](int64_t row, ConstRows values) {
    if (!write_dense_rows(shards, mlx_stored_name(tensor), row, values, choice.type))
      refuse_non_finite("mtp." + tensor.name, choice.type);
  };
  if (!tensor.is_matrix()) return write_dense(0, {holder.values(tensor.slot).data(), 1, tensor.cols});
  for_each_tile(tensor, backend.pool(), nullptr, [&](const Tile& tile, int) {
    RowBuffer values;
    decode_and_release(holder.stack(tensor.slot)[tile.expert], tile, values.resize(tile.rows, tensor.cols), backend);
    const int64_t row = tile.expert * tensor.rows + tile.first_row;
    if (!choice.spec) return write_dense(row, values);
    const Quantized quantized = quantize_matrix(values, *choice.spec, choice.type, choice.method);
    if (!quantized.sums.finite()) refuse_non_finite("mtp." + tensor.name, choice.type);
    write_affine_rows(shards, tensor.name, row, quantized.matrix);
  });
}

}  // namespace

// Its errors cost only speed, and all but the MLP or the experts is small.
Blueprint mtp_blueprint(const ModelFiles& source, DType type) {
  Blueprint blueprint{type};
  for (const TensorInfo& tensor : MtpWeights(source).head().tensors()) {
    const bool bulk = tensor.tensor_class == TensorClass::kRoutedExperts || tensor.tensor_class == TensorClass::kMlp;
    const bool kept = tensor.tensor_class == TensorClass::kUnquantized;
    blueprint.tensors.push_back(
        {tensor, kept ? std::nullopt : fit_group({bulk ? 4 : 8, 64}, tensor.cols), Method::kSearch, type});
  }
  return blueprint;
}

void write_mtp_head(const ModelFiles& source, DType type, const StepFolder& folder, Backend& backend) {
  if (!folder.load().is_null()) return;
  const MtpWeights weights(source);
  const Blueprint blueprint = mtp_blueprint(source, type);
  const ShardWriter shards = create_shards(folder.path(), mlx_layout(blueprint), "mlx");
  for (const TensorChoice& choice : blueprint.tensors) write_head_tensor(choice, weights, shards, backend);
  source.release();
  shards.sync();
  shards.write_index(blueprint.parameters());
  write_json(folder.path() / kConfigName, mtp_config(source.config_json(), blueprint));
  folder.save_whole();
}

}  // namespace bitsmith
