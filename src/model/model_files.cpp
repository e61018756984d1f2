#include "model/model_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "format/shard_set.h"
#include "model/adapters.h"
#include "model/tensor_locator.h"

namespace bitsmith {

namespace {

Json read_folder_config(const fs::path& folder) {
  if (!fs::is_directory(folder)) {
    fail(ErrorKind::kInput, "{} is not a folder; give the folder that holds config.json and the weights",
         folder.string());
  }
  check_for_adapter_files(folder);
  if (!fs::exists(folder / "config.json")) {
    fail(ErrorKind::kInput, "{} has no config.json; give the folder of a finished model", folder.string());
  }
  return read_json(folder / "config.json");
}

// For affine matrices, which would be slow to decode.
bool same_codes(const MatrixView& a, const MatrixView& b) {
  const auto *ours = std::get_if<Affine>(&a.data), *theirs = std::get_if<Affine>(&b.data);
  return ours != nullptr && theirs != nullptr && ours->scales.type == theirs->scales.type &&
         std::ranges::equal(ours->codes, theirs->codes) &&
         std::ranges::equal(ours->scales.values, theirs->scales.values) &&
         std::ranges::equal(ours->biases.values, theirs->biases.values);
}

bool same_values(const MatrixView& a, const MatrixView& b) {
  constexpr int64_t kBand = 256;

  RowBuffer ours, theirs;
  for (int64_t first = 0; first < a.rows; first += kBand) {
    const int64_t count = std::min(kBand, a.rows - first);
    const MatrixView bands[] = {a.slice_rows(first, count), b.slice_rows(first, count)};
    bool same = same_codes(bands[0], bands[1]);
    if (!same) {
      decode_rows(bands[0], 0, ours.resize(count, a.cols));
      decode_rows(bands[1], 0, theirs.resize(count, a.cols));
      same = std::equal(ours[0], ours[0] + count * a.cols, theirs[0]);
    }
    for (const MatrixView& band : bands) release_mapped(band);
    if (!same) return false;
  }
  return true;
}

}  // namespace

struct ModelFiles::Contents {
  Contents(const fs::path& path, FloatModes float_modes)
      : folder(path),
        json(read_folder_config(path)),
        config(parse_model_config(json, (path / "config.json").string())),
        shards(path),
        locator(path, shards, json),
        located(config.layer_count() + 1) {
    locate_outer();
    // Loaders go by the convolution's shape, which MLX transposes. Without one, only the names or the mark can tell.
    source_gains = config.source_prefixes.body == config.mlx_prefixes.body
                       ? !shards.shards().front().is_marked_mlx()
                       : locator.prefixes().body != config.mlx_prefixes.body;
    for (const Layer& layer : config.layers) {
      for (const TensorInfo& tensor : layer.tensors) {
        const Located& found = located[layer.index + 1].emplace_back(locator.locate(tensor));
        if (tensor.kind == TensorKind::kConvolution) source_gains = found.stored.front()->shape.back() != 1;
      }
    }
    inspect_forms(float_modes);
    if (mlx) config = parse_model_config(json, (path / "config.json").string(), true);
    for (Layer& layer : config.layers) {
      for (TensorInfo& tensor : layer.tensors) tensor.copied = is_published_form(tensor);
    }
    tensors = config.tensors();
  }

  bool is_published_form(const TensorInfo& tensor) const {
    return tensor.published_as_mxfp4 && find(tensor).matrices.front().is_mxfp4();
  }

  void inspect_forms(FloatModes float_modes) {
    mlx = shards.shards().front().is_marked_mlx();
    for (const TensorInfo& tensor : config.tensors()) {
      const auto& data = find(tensor).matrices.front().data;
      if (std::holds_alternative<Affine>(data)) affine = mlx = true;
      const auto* floats = std::get_if<SmallFloats>(&data);
      if (floats == nullptr || is_published_form(tensor)) continue;
      mlx = true;
      if (float_modes == FloatModes::kRead) continue;
      fail(ErrorKind::kInput,
           "{} is quantized in MLX's {} mode, which is read only as a MODEL of `bitsmith eval`; use the model's source",
           folder.string(), floats->mode->name);
    }
  }

  // Of a tied pair, either name may be stored, or both.
  void locate_outer() {
    const TensorInfo &embedding = config.outer.tensors[kEmbeddingSlot], &head = config.outer.tensors[kHeadSlot];
    const bool tied = config.tied_embeddings, has_head = locator.has(head);
    const Located first = locator.locate(tied && has_head && !locator.has(embedding) ? head : embedding);
    const Located norm = locator.locate(config.outer.tensors[kFinalNormSlot]);
    const bool both_stored = has_head && locator.has(embedding);
    false_tie = tied && both_stored &&
                !same_values(first.matrices.front(), TensorLocator(locator).locate(head).matrices.front());
    located[0] = {first, norm, tied && !false_tie ? first : locator.locate(head)};
    repeated = tied && both_stored && !false_tie && config.repeats_embedding &&
               std::holds_alternative<Affine>(first.matrices.front().data);
    if (repeated) locator.locate(head);
    for (const TensorInfo& tensor : std::span(config.outer.tensors).subspan(kHeadSlot + 1)) {
      located[0].push_back(locator.locate(tensor));
    }
    if (!false_tie) return;
    warn("{}: config.json says tie_word_embeddings, but lm_head differs from the embedding; the stored head is used",
         folder.string());
    config.tied_embeddings = false;
    json["tie_word_embeddings"] = false;
    text_fields(json)["tie_word_embeddings"] = false;
  }

  const Located& find(const TensorInfo& tensor) const { return located[tensor.layer + 1][tensor.slot]; }

  fs::path folder;
  Json json;
  ModelConfig config;
  ShardSet shards;
  TensorLocator locator;
  std::vector<std::vector<Located>> located;  // [layer + 1][slot]
  std::vector<TensorInfo> tensors;
  bool source_gains = false, affine = false, mlx = false, false_tie = false, repeated = false;
};

ModelFiles::ModelFiles(const fs::path& folder, FloatModes float_modes)
    : contents_(std::make_unique<Contents>(folder, float_modes)) {}
ModelFiles::~ModelFiles() = default;

const fs::path& ModelFiles::folder() const { return contents_->folder; }
const ModelConfig& ModelFiles::config() const { return contents_->config; }
const Json& ModelFiles::config_json() const { return contents_->json; }
bool ModelFiles::has_false_tie() const { return contents_->false_tie; }
bool ModelFiles::repeats_embedding() const { return contents_->repeated; }
const std::vector<TensorInfo>& ModelFiles::tensors() const { return contents_->tensors; }
bool ModelFiles::is_affine() const { return contents_->affine; }
bool ModelFiles::is_mlx() const { return contents_->mlx; }
bool ModelFiles::has_source_gains() const { return contents_->source_gains; }
const NamePrefixes& ModelFiles::prefixes() const { return contents_->locator.prefixes(); }
const ShardSet& ModelFiles::shards() const { return contents_->shards; }
bool ModelFiles::uses(std::string_view stored_name) const { return contents_->locator.has_located(stored_name); }
void ModelFiles::release() const { shards().release(); }

bool ModelFiles::expects(std::string_view stored_name) const {
  const auto is_part = [&](const SpareTensors& spare) {
    return stored_name.find(spare.name_part) != std::string::npos;
  };
  return std::ranges::any_of(config().spare_tensors, is_part) || config().vision_name(stored_name) ||
         is_mtp_tensor(stored_name) || stored_name.ends_with("inv_freq") ||
         (stored_name.find("lm_head.") != std::string::npos && !stored_name.ends_with(".bias")) ||
         (!is_mlx() && is_fp8_companion(stored_name));
}

std::optional<std::string> ModelFiles::stray_tensor() const {
  for (const StoredTensor* tensor : shards().tensors()) {
    if (!uses(tensor->name) && !expects(tensor->name)) return tensor->name;
  }
  return {};
}

int64_t ModelFiles::bytes() const {
  int64_t total = 0;
  for (const StoredTensor* tensor : shards().tensors()) total += uses(tensor->name) ? std::ssize(tensor->data) : 0;
  return total;
}

int64_t ModelFiles::resident_bytes() const {
  int64_t total = bytes();
  for (const TensorInfo& tensor : tensors()) total -= tensor.streamed ? bytes(tensor) : 0;
  return total;
}

int64_t ModelFiles::bytes(const TensorInfo& tensor) const { return tensor.count * matrices(tensor).front().bytes(); }

const std::vector<MatrixView>& ModelFiles::matrices(const TensorInfo& tensor) const {
  return contents_->find(tensor).matrices;
}

std::vector<float> ModelFiles::values(const TensorInfo& tensor) const {
  if (!tensor.integers.empty()) return {tensor.integers.begin(), tensor.integers.end()};
  std::vector<float> result(tensor.rows * tensor.cols);
  const MatrixView& view = matrices(tensor).front();
  decode_rows(view, 0, {result.data(), view.rows, view.cols});
  if (const float offset = has_source_gains() ? tensor.offset_in_source() : tensor.offset_in_mlx(); offset != 0) {
    for (float& value : result) value += offset;
  }
  return result;
}

DType ModelFiles::stored_type(const TensorInfo& tensor) const {
  const auto type_of = [](const auto& data) {
    if (const auto* dense = std::get_if<Dense>(&data)) return dense->type;
    if (const auto* affine = std::get_if<Affine>(&data)) return affine->scales.type;
    if (std::holds_alternative<PackedInts>(data)) return DType::kI32;
    return std::holds_alternative<Fp8Block>(data) ? DType::kFp8 : DType::kU8;
  };
  const MatrixView& view = matrices(tensor).front();
  const auto* transposed = std::get_if<Transposed>(&view.data);
  return transposed != nullptr ? type_of(transposed->stored) : type_of(view.data);
}

std::string ModelFiles::stored_name(const TensorInfo& tensor, int64_t expert) const {
  const std::vector<const StoredTensor*>& stored = contents_->find(tensor).stored;
  const StoredTensor& holder = *stored[stored.size() == 1 ? 0 : expert];
  const StoredTensor* scales = holder.type == DType::kFp8 ? find_fp8_scales(shards(), holder.name) : nullptr;
  return scales ? holder.name + " or " + scales->name : holder.name;
}

bool is_mtp_tensor(std::string_view stored_name) { return stored_name.find("mtp.") != std::string::npos; }

}  // namespace bitsmith
