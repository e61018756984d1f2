#include "checkpoint/dequantize.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/layouts.h"
#include "checkpoint/output_config.h"
#include "checkpoint/side_files.h"
#include "checkpoint/tiles.h"
#include "checkpoint/vision.h"
#include "checkpoint/work_folder.h"
#include "format/shard_set.h"
#include "model/tensor_locator.h"

namespace bitsmith {

namespace {

int64_t element_count(const std::vector<TensorLayout>& layout) {
  int64_t count = 0;
  for (const TensorLayout& tensor : layout) count += tensor.elements();
  return count;
}

// `place_of` gives where each matrix of the stack goes.
void write_decoded(const std::vector<MatrixView>& matrices, FunctionRef<HuggingFaceLayout::Place(int64_t)> place_of,
                   const ShardWriter& shards, Backend& backend, Progress& progress) {
  const TensorInfo shape{.count = std::ssize(matrices), .rows = matrices[0].rows, .cols = matrices[0].cols};
  std::vector<RowBuffer> buffers(backend.pool().size());
  for_each_tile(shape, backend.pool(), &progress, [&](const Tile& tile, int worker) {
    const Rows values = buffers[worker].resize(tile.rows, shape.cols);
    decode_and_release(matrices[tile.expert], tile, values, backend);
    const HuggingFaceLayout::Place place = place_of(tile.expert);
    if (!write_dense_rows(shards, place.name, place.first_row + tile.first_row, values, DType::kBf16)) {
      refuse_non_finite(place.name, DType::kBf16);
    }
  });
}

void copy_stored_tensor(const StoredTensor& tensor, const ShardWriter& shards) {
  constexpr size_t kPiece = 16 << 20;
  for (size_t at = 0; at < tensor.data.size(); at += kPiece) {
    const Bytes piece = tensor.data.subspan(at, std::min(kPiece, tensor.data.size() - at));
    shards.write(tensor.name, static_cast<int64_t>(at), piece);
    release_mapped(piece);
  }
}

// Tensors that keep their stored names, with FP8 and packed ones decoded.
class CarriedTensors {
 public:
  CarriedTensors(const ModelFiles& model, FunctionRef<bool(const std::string&)> is_carried)
      : model_(model), locator_(model.folder(), model.shards(), model.config_json()) {
    for (const Shard& shard : model.shards().shards()) {
      for (const StoredTensor& tensor : shard.tensors) {
        if (!is_carried(tensor.name) || is_companion(model.shards(), tensor.name)) continue;
        const bool fp8 = tensor.type == DType::kFp8, matrix = tensor.shape.size() == 2 || tensor.shape.size() == 3;
        if (tensor.type == DType::kOther || tensor.type == DType::kU8 || (fp8 && (!matrix || tensor.elements() == 0))) {
          fail(ErrorKind::kInput, "{}: tensor {} has type {} and shape {}, which cannot be converted; remove it",
               shard.path.string(), tensor.name, tensor.type_name, format_shape(tensor.shape));
        }
        layout_.push_back(locator_.unpacked(tensor));
        if (fp8 || holds_packed_codes(tensor)) layout_.back().type = DType::kBf16;
      }
    }
  }

  const std::vector<TensorLayout>& layout() const { return layout_; }

  void write(const ShardWriter& shards, Backend& backend, Progress& progress) {
    for (const TensorLayout& entry : layout_) {
      if (const StoredTensor& stored = *find_weight(model_.shards(), entry.name); stored.type == entry.type) {
        copy_stored_tensor(stored, shards);
        progress.advance(stored.elements());
      } else {
        const int64_t rows = entry.shape[entry.shape.size() - 2];
        write_decoded(
            locator_.take_matrices(entry.name, entry.shape),
            [&](int64_t expert) { return HuggingFaceLayout::Place{entry.name, expert * rows}; }, shards, backend,
            progress);
      }
      model_.release();
    }
  }

 private:
  const ModelFiles& model_;
  TensorLocator locator_;
  std::vector<TensorLayout> layout_;
};

void write_dequantized(const ModelFiles& model, std::span<const TensorInfo> declared, CarriedTensors& carried,
                       const fs::path& folder, Backend& backend) {
  const HuggingFaceLayout names{model.config().source_prefixes};
  const auto type_of = [&](const TensorInfo& tensor) {
    return tensor.keeps_float32 && model.stored_type(tensor) == DType::kF32 ? DType::kF32 : DType::kBf16;
  };
  std::vector<TensorLayout> layout = carried.layout();
  for (const TensorInfo& tensor : declared) {
    std::ranges::move(names.stored(tensor, type_of(tensor)), std::back_inserter(layout));
  }
  const ShardWriter shards = create_shards(folder, layout, "pt");
  Progress progress("dequantizing", element_count(layout));
  for (const TensorInfo& tensor : declared) {
    if (names.is_rearranged(tensor)) {
      const auto fill = [&](const TensorInfo& member, int64_t expert, Rows values) {
        if (member.is_matrix()) return backend.decode(model.matrices(member)[expert], 0, values);
        std::ranges::copy(model.values(member), values.data);
      };
      names.write_rearranged(shards, model.config().layer(tensor.layer), tensor, backend.pool(), fill);
      progress.advance(tensor.parameters());
      model.release();
      continue;
    }
    if (tensor.is_matrix()) {
      write_decoded(
          model.matrices(tensor), [&](int64_t expert) { return names.place(tensor, expert); }, shards, backend,
          progress);
      model.release();
      continue;
    }
    if (!tensor.integers.empty()) {
      shards.write(names.place(tensor, 0).name, 0, integer_bytes(tensor));
      continue;
    }
    std::vector<float> values = model.values(tensor);
    for (float& value : values) value -= tensor.offset_in_source();
    if (!write_dense_rows(shards, names.place(tensor, 0).name, 0, {values.data(), 1, std::ssize(values)},
                          type_of(tensor))) {
      refuse_non_finite(tensor.name, DType::kBf16);
    }
    progress.advance(tensor.parameters());
  }
  carried.write(shards, backend, progress);
  shards.sync();
  shards.write_index(element_count(layout));
}

}  // namespace

void dequantize_model(const ModelFiles& model, const fs::path& output, bool overwrite, Backend& backend) {
  const auto stores = [&](DType type) {
    return std::ranges::any_of(model.tensors(), [&](const auto& tensor) { return model.stored_type(tensor) == type; });
  };
  // An FP8 source keeps all its names. MLX stores a tower otherwise than transformers reads it.
  const bool fp8 = stores(DType::kFp8) && !stores(DType::kI32);
  const bool keeps_tower = fp8 || (!model.is_mlx() && has_vision_tower(model));
  const Inputs inputs = Inputs().add_model(model.folder());
  const std::string job = "dequantize " + model_identity(model.folder());
  WorkFolder work(output, {{output}, overwrite, job}, inputs, backend.pool());
  check_output_names(output, inputs, names_made_from(model.folder(), keeps_tower));
  const StepFolder folder = work.step("weights", job);
  if (!folder.load().is_null()) return work.publish({&folder, 1});
  if (!keeps_tower && has_vision_tower(model)) warn("an MLX model's vision tower is left out");
  const SideFiles side_files(model.folder());
  CarriedTensors carried(model, [&](const std::string& name) {
    return fp8 || (!model.is_mlx() && (model.config().vision_name(name) || is_mtp_tensor(name)));
  });
  write_dequantized(model, fp8 ? std::span<const TensorInfo>() : model.tensors(), carried, folder.path(), backend);
  side_files.write(folder.path(), keeps_tower);
  Json config = dense_config(model.config_json(), DType::kBf16, keeps_tower);
  write_boundary_tokens(side_files.boundaries(), config);
  write_json(folder.path() / "config.json", config);
  folder.save_whole();
  work.publish({&folder, 1});
}

}  // namespace bitsmith
