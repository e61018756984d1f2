#include "adapter/merged_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "adapter/merge_plan.h"
#include "adapter/merged_files.h"
#include "base/error.h"
#include "checkpoint/layouts.h"
#include "checkpoint/model_names.h"
#include "checkpoint/tiles.h"
#include "format/shard_set.h"
#include "store/model_identity.h"
#include "store/paths.h"

namespace bitsmith {

namespace {

void gather_factor(const Factor& factor, Rows out) {
  const DType type = factor.stored->type;
  for (int64_t r = 0; r < factor.rows; ++r) {
    const uint8_t* row = factor.stored->data.data() + (factor.offset + r * factor.row_stride) * dtype_bytes(type);
    if (factor.col_stride == 1) {
      decode_floats(type, row, out.row(r));
      continue;
    }
    for (int64_t c = 0; c < factor.cols; ++c) {
      decode_floats(type, row + c * factor.col_stride * dtype_bytes(type), out.row(r).subspan(c, 1));
    }
  }
}

void merge_tensor(const MergedTensor& tensor, const ShardWriter& shards, Backend& backend, Progress& progress) {
  struct Buffers {
    RowBuffer values, left, right, change;
  };
  const TensorInfo shape{.count = std::ssize(tensor.base), .rows = tensor.base[0].rows, .cols = tensor.base[0].cols};
  std::vector<Buffers> buffers(backend.pool().size());
  for_each_tile(shape, backend.pool(), &progress, [&](const Tile& tile, int worker) {
    auto& [values, left, right, change] = buffers[worker];
    decode_and_release(tensor.base[tile.expert], tile, values.resize(tile.rows, shape.cols), backend);
    const int64_t start = tile.expert * shape.rows + tile.first_row;
    for (const auto& [first_row, update] : tensor.updates) {
      const int64_t first = std::max(start, first_row);
      const int64_t rows = std::min(start + tile.rows, first_row + update.left.rows) - first;
      if (rows <= 0) continue;
      gather_factor(update.left.slice_rows(first - first_row, rows), left.resize(rows, update.left.cols));
      gather_factor(update.right, right.resize(update.right.rows, shape.cols));
      backend.gemm(left, right, change.resize(rows, shape.cols), {.alpha = update.scale});
      backend.add(change, values.view().slice_rows(first - start, rows));
    }
    if (write_dense_rows(shards, tensor.layout.name, start, values, tensor.layout.type)) return;
    fail(ErrorKind::kInput, "--adapter: merging gives {} a NaN or an infinity; the adapter or the source is damaged",
         tensor.layout.name);
  });
}

// The folder, laid out and still without the merged values.
class MergedFolder {
 public:
  MergedFolder(const fs::path& source, const Lora& lora, const fs::path& folder, bool keep_shards = false)
      : lora_(lora), folder_(folder) {
    link_merged_files(source, lora.folder(), folder);
    // A source is refused, or warned of, for an adapter among its files. The links leave that out.
    source_.emplace(lies_in(lora.folder(), source) ? folder : source);

    plan_ = plan_merge(*source_, lora);
    std::vector<TensorLayout> layout;
    for (const auto& [name, tensor] : plan_.tensors) {
      layout.push_back(tensor.layout);
      outline_.bytes += tensor.layout.bytes();
      outline_.parameters += tensor.layout.elements();
      for (const auto& [row, update] : tensor.updates) {
        outline_.multiply_adds += static_cast<double>(update.left.rows * update.left.cols * update.right.cols);
      }
    }
    outline_.stray_tensor = source_->stray_tensor();
    fs::create_directories(folder / kOverlayFolder);
    shards_.emplace(folder / kOverlayFolder, layout,
                    ShardOptions{.format = source_->is_mlx() ? "mlx" : "pt", .keep_contents = keep_shards});
  }

  const MergeOutline& outline() const { return outline_; }
  bool is_quantized() const { return source_->is_affine(); }

  void merge(const StepFolder& folder, Backend& backend) const {
    Progress progress("Merging the adapter", outline_.parameters);
    for (const auto& [name, tensor] : plan_.tensors) {
      merge_tensor(tensor, *shards_, backend, progress);
      source_->release();
      lora_.release();
    }
    shards_->sync();
    Json state;
    for (const ShardWriter::Place& header : shards_->headers()) {
      state["checksums"].push_back(
          folder.checksum_of(fmt::format("{}/{}", kOverlayFolder, shards_->file_name(header.shard))));
    }
    folder.save(state);
  }

  void write_descriptions() const {
    Json config = source_->config_json();
    if (plan_.vocabulary != source_->config().vocab) text_fields(config)["vocab_size"] = plan_.vocabulary;
    if (plan_.per_layer_vocabulary) text_fields(config)["vocab_size_per_layer_input"] = *plan_.per_layer_vocabulary;
    if (plan_.tied != source_->config().tied_embeddings) {
      config["tie_word_embeddings"] = false;
      text_fields(config)["tie_word_embeddings"] = false;
    }
    shards_->write_index(outline_.parameters);
    SortedJson index = read_sorted_json(folder_ / kOverlayFolder / kShardIndexName);
    SortedJson& files = index["weight_map"];
    for (SortedJson& file : files) file = fmt::format("{}/{}", kOverlayFolder, file.get<std::string>());
    // A shard has to be named even if all of its tensors were replaced, and one name is enough.
    for (const Shard& shard : source_->shards().shards()) {
      const std::string name = shard.path.lexically_relative(source_->folder()).generic_string();
      files[name] = name;
    }

    for (const std::string_view name : {std::string_view(kConfigName), kShardIndexName}) fs::remove(folder_ / name);
    write_json(folder_ / kConfigName, config);
    write_file(folder_ / kShardIndexName, index.dump());
  }

 private:
  const Lora& lora_;
  fs::path folder_;
  std::optional<ModelFiles> source_;
  MergePlan plan_;
  MergeOutline outline_;
  std::optional<ShardWriter> shards_;
};

}  // namespace

MergeOutline outline_merged_model(const fs::path& source, const Lora& lora, const fs::path& folder) {
  const MergedFolder merged(source, lora, folder);
  if (merged.is_quantized()) {
    fail(ErrorKind::kInput, "--adapter: {} is quantized already; give the model that it was made from as the source",
         source.string());
  }
  merged.write_descriptions();
  return merged.outline();
}

void write_merged_model(const fs::path& source, const Lora& lora, const StepFolder& folder, Backend& backend) {
  const bool is_saved = !folder.load().is_null();
  const MergedFolder merged(source, lora, folder.path(), is_saved);
  if (!is_saved) merged.merge(folder, backend);
  merged.write_descriptions();
}

}  // namespace bitsmith
