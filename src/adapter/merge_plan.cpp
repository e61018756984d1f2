#include "adapter/merge_plan.h"

#include <algorithm>
#include <charconv>
#include <unordered_map>

#include "base/error.h"
#include "format/shard_set.h"
#include "model/tensor_locator.h"

namespace bitsmith {

namespace {

std::string bare_name(std::string_view name) { return std::string(without_wrappers(name)); }

MatrixView view_of_saved(const StoredTensor& tensor, int64_t rows) {
  return {rows, tensor.elements() / rows, Dense{tensor.type, tensor.data}};
}

// A declared tensor's part of a matrix as the trained model holds it.
struct Share {
  const TensorInfo* tensor;
  SourceName source;
  int64_t expert = 0;  // if each has its own name

  bool by_head() const { return source.packing == Packing::kHeadRows || source.packing == Packing::kHeadColumns; }
  // Whether the name covers all experts.
  bool is_fused() const { return tensor->kind == TensorKind::kStack && !source.by_expert() && !by_head(); }

  // [outputs, inputs] of the whole, or of one expert's.
  Shape shape() const {
    return by_head() ? rearranged_shape(*tensor, source) : Shape{source.parts * tensor->rows, tensor->cols};
  }

  LowRank part_of(LowRank whole, int64_t head) const {
    if (by_head()) {
      const bool turned = source.packing == Packing::kHeadColumns;
      whole.left = whole.left.slice_rows(head * source.period + source.first, turned ? tensor->cols : tensor->rows);
      return turned ? transposed(whole) : whole;
    }
    const bool in_runs = source.packing == Packing::kRows || source.packing == Packing::kColumns;
    whole.left = in_runs ? whole.left.slice_rows(source.part * tensor->rows, tensor->rows)
                         : whole.left.slice_rows(source.part, tensor->rows, source.parts);
    return whole;
  }
};

using Shares = std::vector<Share>;

// The embedding or the head.
struct TokenMatrix {
  const StoredTensor* saved = nullptr;  // in the place of the source's
  bool trained_apart = false;
  const Lora::Pair* pair = nullptr;
};

class MergePlanner {
 public:
  MergePlanner(const ModelFiles& source, const Lora& lora)
      : source_(source), lora_(lora), locator_(source.folder(), source.shards(), source.config_json()) {
    for (const Shard& shard : source.shards().shards()) {
      for (const StoredTensor& tensor : shard.tensors) {
        const bool is_packed_tower = holds_packed_codes(tensor) && source.config().vision_name(tensor.name);
        stored_[common_name(is_packed_tower ? locator_.unpacked(tensor).name : tensor.name)] = &tensor;
      }
    }
    for (const TensorInfo& tensor : source.tensors()) {
      if (!tensor.is_matrix()) continue;
      const std::string own = bare_name(tensor.name) + ".weight";
      shares_[own] = {{&tensor, {}}};
      for (const SourceName& name : tensor.sources) {
        for (int64_t expert = 0; expert < (name.by_expert() ? tensor.count : 1); ++expert) {
          const std::string other = bare_name(source_name(tensor, name, source.prefixes(), expert));
          // Of two layouts under one name, the first stands for both.
          const bool listed = shares_.contains(other) && shares_[other].back().tensor == &tensor;
          if (other != own && !listed) shares_[other].push_back({&tensor, name, expert});
        }
      }
    }
  }

  MergePlan run() {
    TokenMatrix embedding, head;
    const auto token_matrix = [&](const std::string& name) {
      return name == source_.config().embedding_name + ".weight" ? &embedding
             : name == "lm_head.weight"                          ? &head
                                                                 : nullptr;
    };
    for (const Lora::Saved& saved : lora_.saved()) {
      if (TokenMatrix* matrix = token_matrix(bare_name(saved.name))) {
        take_token_matrix(saved, *matrix, matrix == &head ? embedding : head);
      } else {
        replace(saved);
      }
    }
    for (const Lora::Pair& pair : lora_.pairs()) {
      if (TokenMatrix* matrix = token_matrix(bare_name(pair.module) + ".weight")) {
        matrix->pair = &pair;
      } else {
        add_pair(pair);
      }
    }
    add_token_matrices(embedding, head);
    return std::move(plan_);
  }

 private:
  [[noreturn]] void refuse_unknown(const std::string& name) const {
    fail(ErrorKind::kInput, "--adapter {}: the source has no {} to merge into; give the adapter's own base model",
         lora_.folder().string(), name);
  }

  void check_shape(const std::string& name, const Shape& found, const Shape& expected) const {
    if (found == expected) return;
    fail(ErrorKind::kInput,
         "--adapter {}: {} has shape {} in it and {} in the source; give the adapter's own base model",
         lora_.folder().string(), name, format_shape(found), format_shape(expected));
  }

  static Shape shape_of(const LowRank& update) { return {update.left.rows, update.right.cols}; }

  // Libraries disagree on what comes before "layers.0", and on the names inside a vision tower.
  std::string common_name(std::string_view name) const {
    return source_.config().vision_name(name).value_or(bare_name(name));
  }

  const Shares* find_shares(const std::string& name) const {
    const auto found = shares_.find(name);
    return found == shares_.end() ? nullptr : &found->second;
  }

  // What is stored in fewer bits takes the type of the rest of the model.
  DType merged_type(DType stored) const {
    const DType usual = source_.stored_type(source_.tensors().front());
    return is_float(stored) ? stored : is_float(usual) ? usual : DType::kBf16;
  }

  MergedTensor& merged(const TensorInfo& tensor) {
    const std::string name = source_.prefixes().name_of(tensor) + ".weight";
    Shape shape = {tensor.rows, tensor.cols};
    if (tensor.kind == TensorKind::kStack) shape.insert(shape.begin(), tensor.count);
    const auto [entry, added] = plan_.tensors.try_emplace(name);
    if (added) entry->second = {{name, merged_type(source_.stored_type(tensor)), shape}, source_.matrices(tensor)};
    return entry->second;
  }

  // For what the family does not declare as a matrix: vectors, a vision tower, an MTP head. Null if no build has it.
  MergedTensor* merged_as_stored(const std::string& name) {
    const auto found = stored_.find(common_name(name));
    const bool is_left_out = !source_.config().vision_name(name) && !is_mtp_tensor(name);
    if (found == stored_.end() || found->second->shape.empty() || found->second->elements() == 0) {
      const auto is_tower = [&](const auto& entry) { return source_.config().vision_name(entry.first).has_value(); };
      if (source_.expects(name) && (is_left_out || std::ranges::none_of(stored_, is_tower))) return nullptr;
      refuse_unknown(name);
    }
    const StoredTensor& stored = *found->second;
    if (is_left_out && !source_.uses(stored.name) && source_.expects(stored.name)) return nullptr;
    const TensorLayout plain = locator_.unpacked(stored);
    const auto [entry, added] = plan_.tensors.try_emplace(plain.name);
    if (!added) return &entry->second;
    if (!is_float(stored.type) && stored.shape.size() != 2) refuse_unknown("unquantized " + stored.name);
    entry->second = {{plain.name, merged_type(stored.type), plain.shape},
                     is_float(stored.type) ? std::vector{view_of_saved(stored, stored.shape[0])}
                                           : locator_.take_matrices(plain.name, plain.shape)};
    return &entry->second;
  }

  void replace(const Lora::Saved& saved) {
    // MLX stores some gains and convolutions otherwise than PEFT saves them.
    if (source_.is_mlx()) refuse_unknown("Hugging Face tensor " + saved.name);
    const StoredTensor& values = *saved.tensor;
    const Shares* shares = find_shares(bare_name(saved.name));
    if (shares == nullptr) {
      MergedTensor* entry = merged_as_stored(saved.name);
      if (entry == nullptr) return;
      check_shape(saved.name, values.shape, entry->layout.shape);
      entry->base = {view_of_saved(values, values.shape[0])};
      return;
    }
    for (const Share& share : *shares) {
      const TensorInfo& tensor = *share.tensor;
      Shape shape = share.source.packing == Packing::kRows ? share.shape() : rearranged_shape(tensor, share.source);
      if (share.is_fused() && shape.size() == 2) shape.insert(shape.begin(), tensor.count);
      if (tensor.tensor_class == TensorClass::kEmbeddings && !tensor.streamed)
        plan_.per_layer_vocabulary = merged(tensor).layout.shape[0] = shape[0] = values.shape[0];
      check_shape(saved.name, values.shape, shape);
      const int64_t count = share.is_fused() || share.by_head() ? tensor.count : 1;
      const MatrixView all = view_of_saved(values, values.elements() / shape.back());
      for (int64_t i = 0; i < count; ++i) {
        merged(tensor).base[share.expert + i] =
            part_of_stored(tensor, share.source, all.slice_rows(i * all.rows / count, all.rows / count));
      }
    }
  }

  // `whole` is for one matrix of the trained model: that of `expert`, or of all heads.
  void add_update(const Lora::Pair& pair, const Share& share, int64_t expert, const LowRank& whole) {
    check_shape(pair.module, shape_of(whole), share.shape());
    for (int64_t head = 0; head < (share.by_head() ? share.tensor->count : 1); ++head) {
      merged(*share.tensor).updates.emplace_back((expert + head) * share.tensor->rows, share.part_of(whole, head));
    }
  }

  const Shares* fused_shares(const Lora::Pair& pair, std::string_view parameter) const {
    const Shares* shares = find_shares(fmt::format("{}.{}", bare_name(pair.module), parameter));
    return shares != nullptr && shares->front().is_fused() ? shares : nullptr;
  }

  // Without a gate, one of the experts' two shapes is the other's transpose, so shapes cannot tell them apart.
  std::string ungated_parameter(const Lora::Pair& pair) const {
    const bool up = lora_.targets(pair, "up_proj"), down = lora_.targets(pair, "down_proj");
    if (!up && !down) {
      fail(ErrorKind::kInput,
           "--adapter {}: target_parameters does not say whether {} is for up_proj or down_proj; add that",
           lora_.folder().string(), pair.module);
    }
    return up && (!down || pair.inner) ? "up_proj" : "down_proj";
  }

  // transformers holds a layer's experts in two parameters, and PEFT's names do not say which one a pair is for.
  std::pair<const Shares*, std::string> find_fused(const Lora::Pair& pair) const {
    if (fused_shares(pair, "up_proj") != nullptr) {
      const std::string parameter = ungated_parameter(pair);
      return {fused_shares(pair, parameter), parameter};
    }
    std::pair<const Shares*, std::string> found;
    for (const char* parameter : {"weight", "gate_up_proj", "down_proj"}) {
      const Shares* shares = fused_shares(pair, parameter);
      if (shares == nullptr) continue;
      const Shape sides = {pair.b->shape.front(), pair.a->shape.back()};
      if (found.first == nullptr || std::ranges::is_permutation(sides, shares->front().shape()))
        found = {shares, parameter};
    }
    return found;
  }

  // Whether B · A is [inputs, outputs]. That depends on the versions of PEFT and transformers, so shapes decide where
  // any can.
  bool has_turned_experts(const Share& share) {
    if (!lora_.is_peft()) return false;
    for (auto pair = lora_.pairs().begin(); !turned_ && pair != lora_.pairs().end(); ++pair) {
      const Shares* shares = find_fused(*pair).first;
      const Shape shape = shares != nullptr ? shares->front().shape() : Shape{0, 0};
      if (shape[0] != shape[1]) turned_ = pair->b->shape.front() == shape[1];
    }
    if (!turned_) turned_ = lora_.predates_expert_swap() && share.source.packing == Packing::kRows;
    return *turned_;
  }

  // Unsloth gives each of gpt-oss's experts a layer of its own: experts.down_projs.7 is a part of experts.down_proj.
  bool add_listed_expert(const Lora::Pair& pair) {
    const std::string name = bare_name(pair.module);
    const size_t plural = name.rfind("s.");
    const Shares* shares = plural == std::string::npos ? nullptr : find_shares(name.substr(0, plural));
    int64_t expert = -1;
    if (shares != nullptr) std::from_chars(name.data() + plural + 2, name.data() + name.size(), expert);
    if (expert < 0 || expert >= shares->front().tensor->count) return false;
    for (const Share& share : *shares) add_update(pair, share, expert, lora_.update(pair));
    return true;
  }

  void add_pair(const Lora::Pair& pair) {
    if (const auto [fused, parameter] = find_fused(pair); fused != nullptr) {
      const int64_t count = fused->front().tensor->count;
      const bool turned = has_turned_experts(fused->front());
      for (int64_t expert = 0; expert < count; ++expert) {
        const LowRank update = lora_.expert_update(pair, expert, count, parameter);
        for (const Share& share : *fused) add_update(pair, share, expert, turned ? transposed(update) : update);
      }
    } else if (const Shares* shares = find_shares(bare_name(pair.module) + ".weight")) {
      for (const Share& share : *shares) add_update(pair, share, share.expert, lora_.update(pair));
    } else if (MergedTensor* entry = add_listed_expert(pair) ? nullptr : merged_as_stored(pair.module + ".weight")) {
      const LowRank& update = entry->updates.emplace_back(0, lora_.update(pair)).second;
      check_shape(pair.module, shape_of(update), {entry->base.front().rows, entry->base.front().cols});
    }
  }

  void take_token_matrix(const Lora::Saved& saved, TokenMatrix& matrix, TokenMatrix& other) const {
    const ModelConfig& config = source_.config();
    const Shape& shape = saved.tensor->shape;
    check_shape(saved.name, shape, {shape.size() == 2 ? shape[0] : config.vocab, config.hidden});
    matrix = {saved.tensor, !saved.under_pair};
    if (config.tied_embeddings && (saved.under_pair || lora_.keeps_tie()) && !other.trained_apart)
      other.saved = saved.tensor;
  }

  // A pair on one of two tied matrices was trained with the other left alone, so it unties them.
  void add_token_matrices(TokenMatrix embedding, TokenMatrix head) {
    const ModelConfig& config = source_.config();
    const auto rows = [&](const TokenMatrix& matrix) { return matrix.saved ? matrix.saved->shape[0] : config.vocab; };
    if (rows(head) != rows(embedding)) {
      fail(ErrorKind::kInput,
           "--adapter {}: its embedding has {} tokens and its head {}; save both with modules_to_save",
           lora_.folder().string(), rows(embedding), rows(head));
    }
    plan_.vocabulary = rows(embedding);
    if (config.per_layer && plan_.per_layer_vocabulary.value_or(config.per_layer->vocab) < plan_.vocabulary) {
      fail(ErrorKind::kInput,
           "--adapter {}: it adds tokens, but not to the per-layer embedding; save embed_tokens_per_layer too, with "
           "modules_to_save",
           lora_.folder().string());
    }
    const bool same_base =
        embedding.saved == head.saved ||
        (embedding.saved && head.saved && std::ranges::equal(embedding.saved->data, head.saved->data));
    const bool shares_pair = lora_.keeps_tie() && (embedding.pair || !lora_.is_peft());
    plan_.tied = config.tied_embeddings && same_base && (shares_pair || (!embedding.pair && !head.pair));
    if (plan_.tied) embedding.pair = head.pair = embedding.pair ? embedding.pair : head.pair;
    for (const Slot slot : {kEmbeddingSlot, kHeadSlot}) {
      const TensorInfo& tensor = config.outer.tensors[slot];
      const TokenMatrix& matrix = slot == kHeadSlot ? head : embedding;
      if (locator_.has(tensor) ? !matrix.saved && !matrix.pair : plan_.tied) continue;
      MergedTensor& entry = merged(tensor);
      entry.layout.shape[0] = plan_.vocabulary;
      if (matrix.saved) entry.base = {view_of_saved(*matrix.saved, plan_.vocabulary)};
      if (!matrix.pair) continue;
      check_shape(matrix.pair->module, shape_of(entry.updates.emplace_back(0, lora_.update(*matrix.pair)).second),
                  entry.layout.shape);
    }
  }

  const ModelFiles& source_;
  const Lora& lora_;
  TensorLocator locator_;
  std::unordered_map<std::string, const StoredTensor*> stored_;  // by common name
  std::unordered_map<std::string, Shares> shares_;               // by bare name
  std::optional<bool> turned_;
  MergePlan plan_;
};

}  // namespace

MergePlan plan_merge(const ModelFiles& source, const Lora& lora) { return MergePlanner(source, lora).run(); }

}  // namespace bitsmith
