#include "model/model_files.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "format/shard_set.h"
#include "model/tensor_locator.h"

namespace bitsmith {

namespace {

Json read_folder_config(const fs::path& folder) {
  if (!fs::is_directory(folder)) {
    fail(ErrorKind::kInput, "{} is not a folder; give the folder that holds config.json and the weights",
         folder.string());
  }
  if (!fs::exists(folder / "config.json")) {
    fail(ErrorKind::kInput, "{} has no config.json; give the folder of a finished model", folder.string());
  }
  return read_json(folder / "config.json");
}

}  // namespace

struct ModelFiles::Contents {
  explicit Contents(const fs::path& path)
      : folder(path),
        json(read_folder_config(path)),
        config(parse_model_config(json, (path / "config.json").string())),
        tensors(tensor_table(config)),
        shards(path),
        locator(path, shards, json) {
    // Loaders go by the convolution's shape, which MLX transposes. Without one, only the names can tell.
    shifted = config.shifted_norms && locator.prefixes().body != mlx_prefixes(config).body;
    for (const TensorInfo& tensor : tensors) {
      index_of[{tensor.role, tensor.layer}] = views.size();
      views.push_back(locator.locate(tensor));
      affine = affine || std::holds_alternative<Affine>(views.back().front().data);
      if (tensor.role == Role::kDeltaConv) {
        shifted = shards.find(prefixed_name(tensor, locator.prefixes()))->shape.back() != 1;
      }
    }
  }

  const std::vector<MatrixView>& views_of(const TensorInfo& tensor) const {
    const auto found = index_of.find({tensor.role, tensor.layer});
    BITSMITH_CHECK(found != index_of.end());
    return views[found->second];
  }

  fs::path folder;
  Json json;
  ModelConfig config;
  std::vector<TensorInfo> tensors;
  ShardSet shards;
  TensorLocator locator;
  std::vector<std::vector<MatrixView>> views;
  std::map<std::pair<Role, int>, size_t> index_of;
  bool shifted = false, affine = false;
};

ModelFiles::ModelFiles(const fs::path& folder) : contents_(std::make_unique<Contents>(folder)) {}
ModelFiles::~ModelFiles() = default;

const fs::path& ModelFiles::folder() const { return contents_->folder; }
const ModelConfig& ModelFiles::config() const { return contents_->config; }
const Json& ModelFiles::config_json() const { return contents_->json; }
const std::vector<TensorInfo>& ModelFiles::tensors() const { return contents_->tensors; }
bool ModelFiles::is_affine() const { return contents_->affine; }
bool ModelFiles::stores_shifted_norms() const { return contents_->shifted; }
const NamePrefixes& ModelFiles::prefixes() const { return contents_->locator.prefixes(); }
const ShardSet& ModelFiles::shards() const { return contents_->shards; }
bool ModelFiles::uses(std::string_view stored_name) const { return contents_->locator.has_located(stored_name); }

int64_t ModelFiles::bytes() const {
  int64_t total = 0;
  for (const Shard& shard : shards().shards()) {
    for (const StoredTensor& tensor : shard.tensors) total += uses(tensor.name) ? std::ssize(tensor.data) : 0;
  }
  return total;
}

void ModelFiles::release() const { shards().release(); }

std::vector<MatrixView> ModelFiles::matrices(const TensorInfo& tensor) const { return contents_->views_of(tensor); }

std::vector<float> ModelFiles::values(const TensorInfo& tensor) const {
  std::vector<float> result(tensor.rows * tensor.cols);
  decode_rows(contents_->views_of(tensor).front(), 0, {result.data(), tensor.rows, tensor.cols});
  if (contents_->shifted && is_shifted_norm(tensor.role)) {
    for (float& value : result) value += 1;
  }
  return result;
}

DType ModelFiles::stored_type(const TensorInfo& tensor) const {
  const MatrixView& view = contents_->views_of(tensor).front();
  if (const auto* dense = std::get_if<Dense>(&view.data)) return dense->type;
  if (const auto* affine = std::get_if<Affine>(&view.data)) return affine->scales.type;
  return DType::kFp8;
}

const TensorInfo* ModelFiles::find(Role role, int layer) const {
  const auto found = contents_->index_of.find({role, layer});
  return found == contents_->index_of.end() ? nullptr : &contents_->tensors[found->second];
}

}  // namespace bitsmith
