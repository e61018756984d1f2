#include "checkpoint/model_writer.h"

#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/layouts.h"
#include "checkpoint/output_checks.h"
#include "checkpoint/output_config.h"
#include "checkpoint/vision.h"
#include "quant/error_sums.h"

namespace bitsmith {

ModelWriter::ModelWriter(const ModelFiles& source, const Blueprint& blueprint, StepFolder folder, bool keep_vision)
    : source_(source),
      blueprint_(blueprint),
      folder_(std::move(folder)),
      keep_vision_(keep_vision),
      side_files_(source.folder()),
      config_(mlx_config(source.config_json(), blueprint, side_files_.boundaries(), keep_vision)),
      tower_(keep_vision ? vision_layout(source, blueprint.type) : std::vector<TensorLayout>()),
      state_(folder_.load()),
      resumed_(!state_.is_null()) {
  for (const TensorChoice& choice : blueprint.tensors) tensors_[choice.tensor.name].choice = &choice;
  for (const Json& saved : state_["tensors"])
    tensors_.at(saved[0]).committed = {saved[1].get<double>(), saved[2].get<double>()};
  std::vector<TensorLayout> layout = mlx_layout(blueprint);
  layout.insert(layout.end(), tower_.begin(), tower_.end());
  if (resumed_) {
    note("resuming {} in {}",
         std::ssize(state_["tensors"]) == std::ssize(tensors_) ? "with the finished model" : "the work saved",
         folder_.path().string());
    shards_.emplace(folder_.path(), layout, ShardOptions{.keep_contents = true});
    return;
  }
  shards_.emplace(create_shards(folder_.path(), layout, "mlx"));
  for (const ShardWriter::Place& header : shards_->headers()) add_checksum(header);
}

void ModelWriter::add_part(const TensorInfo& tensor, int64_t expert, int64_t first_row, const Part& part) {
  if (!part.sums.finite()) refuse_non_finite(source_.stored_name(tensor, expert), blueprint_.type);
  const std::scoped_lock lock(mutex_);
  tensors_.at(tensor.name).parts[expert * tensor.rows + first_row] = part;
}

void ModelWriter::write(const TensorInfo& tensor, int64_t expert, int64_t first_row, const Quantized& part) {
  const TensorChoice& choice = *tensors_.at(tensor.name).choice;
  BITSMITH_CHECK(choice.spec == part.matrix.spec && choice.type == part.matrix.scale_type);
  for (const std::string& module : module_names(choice)) {
    write_affine_rows(*shards_, module, expert * tensor.rows + first_row, part.matrix);
  }
  add_part(tensor, expert, first_row, {part.matrix.rows, part.sums});
}

void ModelWriter::write(const TensorInfo& tensor, int64_t expert, int64_t first_row, ConstRows values) {
  const TensorChoice& choice = *tensors_.at(tensor.name).choice;
  BITSMITH_CHECK(!choice.spec && values.cols == tensor.cols);
  if (!write_dense_rows(*shards_, mlx_stored_name(tensor), expert * tensor.rows + first_row, values, choice.type)) {
    refuse_non_finite(source_.stored_name(tensor, expert), blueprint_.type);
  }
  add_part(tensor, expert, first_row, {values.rows, rounding_error(values, choice.type)});
}

void ModelWriter::copy(const TensorInfo& tensor, int64_t expert, int64_t first_row, const MatrixView& stored,
                       ConstRows values) {
  const int64_t row = expert * tensor.rows + first_row;
  if (const auto* dense = std::get_if<Dense>(&stored.data)) {
    shards_->write(mlx_stored_name(tensor), row * tensor.cols * dtype_bytes(dense->type), dense->values);
  } else {
    write_mxfp4_rows(*shards_, tensor, row, stored);
  }
  add_part(tensor, expert, first_row, {stored.rows, compare_rows(values, values)});
}

void ModelWriter::add_checksum(const ShardWriter::Place& place) {
  state_["checksums"].push_back(folder_.checksum_of(shards_->file_name(place.shard), place.offset, place.bytes));
}

void ModelWriter::commit() {
  shards_->sync();
  for (auto& [name, written] : tensors_) {
    Part whole;
    for (const auto& [row, part] : written.parts) {
      whole.rows += part.rows;
      whole.sums += part.sums;
    }
    if (whole.rows != written.choice->tensor.count * written.choice->tensor.rows) continue;
    written.parts.clear();
    if (std::exchange(written.committed, whole.sums)) continue;
    state_["tensors"].push_back({name, whole.sums.error, whole.sums.energy});
    for (const TensorLayout& stored : mlx_layout({blueprint_.type, {*written.choice}})) {
      add_checksum(shards_->place_of(stored.name));
    }
  }
  folder_.save(state_);
}

void ModelWriter::finish() {
  for (const auto& [name, written] : tensors_) BITSMITH_CHECK(written.committed.has_value());
  if (keep_vision_ && !state_.contains("has_tower")) {
    write_vision_tower(source_, blueprint_.type, *shards_);
    for (const TensorLayout& stored : tower_) add_checksum(shards_->place_of(stored.name));
    state_["has_tower"] = true;
    commit();
  }
  int64_t parameters = blueprint_.parameters();
  for (const TensorLayout& tensor : tower_) parameters += tensor.elements();
  shards_->write_index(parameters);
  side_files_.write(folder_.path(), keep_vision_);
  write_json(folder_.path() / kConfigName, config_);
}

}  // namespace bitsmith
