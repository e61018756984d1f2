#include "model/mtp_weights.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "families/family.h"
#include "format/shard_set.h"
#include "model/tensor_locator.h"
#include "store/paths.h"

namespace bitsmith {

namespace {

std::optional<std::string> mtp_prefix(const ShardSet& shards) {
  constexpr std::string_view kMark = "pre_fc_norm_hidden.weight";
  for (const StoredTensor* tensor : shards.tensors()) {
    if (tensor->name.ends_with(kMark)) return tensor->name.substr(0, tensor->name.size() - kMark.size());
  }
  return std::nullopt;
}

const MtpHead& mtp_head_of(const ModelFiles& model) {
  const std::optional<MtpHead>& head = model.config().mtp;
  if (!head) {
    fail(ErrorKind::kUsage,
         "{} is a {} model, and only Qwen3.5 and 3.6 have an MTP head here; --draft lookup needs none",
         model.folder().string(), model.config().model_type);
  }
  return *head;
}

}  // namespace

fs::path mtp_folder_of(const fs::path& model) { return resolve_path(model).concat("-mtp"); }

bool holds_mtp_head(const ModelFiles& model) { return mtp_prefix(model.shards()).has_value(); }

MtpWeights::MtpWeights(const ModelFiles& model, const fs::path& folder)
    : head_(mtp_head_of(model)), outer_(head_.outer.tensors.size()), layer_(head_.layer.tensors.size()) {
  if (!folder.empty() && !fs::exists(folder / "config.json")) {
    fail(ErrorKind::kInput, "{} holds no MTP head; make the model with --keep-mtp, or use --draft lookup",
         folder.string());
  }
  if (!folder.empty()) own_shards_ = std::make_unique<ShardSet>(folder);
  const ShardSet& shards = own_shards_ ? *own_shards_ : model.shards();
  const fs::path& place = own_shards_ ? folder : model.folder();
  const std::string prefix = mtp_prefix(shards).value_or("?");
  if (prefix == "?")
    fail(ErrorKind::kInput, "{} has no tensors of an MTP head; use a release that has them", place.string());
  if (shards.find(prefix + "layers.1.input_layernorm.weight") || shards.find(prefix + "embed_tokens.weight")) {
    fail(ErrorKind::kInput, "{}: an MTP head with several layers or its own embedding is not implemented",
         place.string());
  }
  // Pruning a model's experts often leaves the head with all of its own.
  const StoredTensor* router = shards.find(prefix + "layers.0.mlp.gate.weight");
  if (router != nullptr && router->shape.size() == 2 && model.config().experts > 0 &&
      router->shape[0] != model.config().experts) {
    Json own = model.config_json();
    text_fields(own).erase("num_local_experts");
    text_fields(own)["num_experts"] = router->shape[0];
    head_ = parse_model_config(own, fmt::format("the MTP head in {}", place.string())).mtp.value();
  }
  const Json config = own_shards_ ? read_json(folder / "config.json") : model.config_json();
  const bool source_gains = own_shards_ ? !prefix.empty() : model.has_source_gains();
  TensorLocator locator(place, shards, config, {prefix, prefix});
  for (const TensorInfo& tensor : head_.tensors()) {
    std::vector<MatrixView> matrices = locator.locate(tensor).matrices;
    Tensors& holder = tensor.layer == kOutsideLayers ? outer_ : layer_;
    bytes_ += tensor.count * matrices.front().bytes();
    decode_bytes_ += tensor.active * matrices.front().bytes();
    if (tensor.is_matrix()) {
      holder.replace(tensor.slot, std::move(matrices));
      continue;
    }
    std::vector<float> values(tensor.cols);
    decode_rows(matrices.front(), 0, {values.data(), 1, tensor.cols});
    for (float& value : values) value += source_gains ? tensor.offset_in_source() : 0;
    holder.replace_values(tensor.slot, std::move(values));
  }
}

MtpWeights::~MtpWeights() = default;

void MtpWeights::check_unchanged() const {
  if (own_shards_) own_shards_->check_unchanged();
}

}  // namespace bitsmith
