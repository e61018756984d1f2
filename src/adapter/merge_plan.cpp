#include "adapter/merge_plan.h"

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "base/error.h"
#include "format/shard_set.h"
#include "model/tensor_locator.h"

namespace bitsmith {

namespace {

// Libraries disagree on what comes before "layers.0".
std::string bare_name(std::string_view name) {
  while (name.starts_with("model.") || name.starts_with("language_model.")) name.remove_prefix(name.find('.') + 1);
  return std::string(name);
}

// Empty for the forms that cannot be merged into.
Bytes stored_bytes(const MatrixView& view) {
  if (const auto* dense = std::get_if<Dense>(&view.data)) return dense->values;
  if (const auto* fp8 = std::get_if<Fp8Block>(&view.data)) return fp8->codes;
  return {};
}

MatrixView view_of_saved(const StoredTensor& tensor) {
  return {tensor.elements() / tensor.shape.back(), tensor.shape.back(), Dense{tensor.type, tensor.data}};
}

// The embedding or the head.
struct TokenMatrix {
  MatrixView base;
  bool trained_apart = false;
  std::vector<const Lora::Pair*> pairs = {};
};

class MergePlanner {
 public:
  MergePlanner(const ModelFiles& source, const Lora& lora)
      : source_(source), lora_(lora), locator_(source.folder(), source.shards(), source.config_json()) {
    for (const Shard& shard : source.shards().shards()) {
      for (const StoredTensor& tensor : shard.tensors) {
        by_name_[bare_name(tensor.name)] = &tensor;
        if (!tensor.data.empty()) by_address_[tensor.data.data()] = &tensor;
      }
    }
    for (const TensorInfo& tensor : source.tensors()) {
      if (!tensor.is_matrix()) continue;
      declared_[bare_name(tensor.name) + ".weight"] = {&tensor, 0};
      for (const SourceName& name : tensor.sources) {
        if (name.parts != 1 || (tensor.kind == TensorKind::kStack && !name.by_expert())) continue;
        for (int64_t expert = 0; expert < tensor.count; ++expert) {
          declared_[bare_name(source_name(tensor, name, source.prefixes(), expert))] = {&tensor, expert};
        }
      }
    }
  }

  MergePlan run() {
    const ModelConfig& config = source_.config();
    TokenMatrix embedding{source_.matrices(config.outer.tensors[kEmbeddingSlot]).front()};
    TokenMatrix head{source_.matrices(config.outer.tensors[kHeadSlot]).front()};
    const auto token_matrix = [&](const std::string& name) {
      return name == "embed_tokens.weight" ? &embedding : name == "lm_head.weight" ? &head : nullptr;
    };
    for (const Lora::Saved& saved : lora_.saved()) {
      TokenMatrix* matrix = token_matrix(bare_name(saved.name));
      if (!matrix) {
        replace(saved);
        continue;
      }
      const Shape& shape = saved.tensor->shape;
      if (shape.size() != 2 || shape[1] != config.hidden)
        refuse_shape(saved.name, shape, {config.vocab, config.hidden});
      *matrix = {view_of_saved(*saved.tensor), !saved.under_pair};
      TokenMatrix& other = matrix == &head ? embedding : head;
      if (config.tied_embeddings && saved.under_pair && !other.trained_apart) other.base = matrix->base;
    }
    for (const Lora::Pair& pair : lora_.pairs()) {
      if (TokenMatrix* matrix = token_matrix(bare_name(pair.module) + ".weight")) {
        matrix->pairs.push_back(&pair);
      } else {
        add_pair(pair);
      }
    }
    add_token_matrices(embedding, head);
    return std::move(plan_);
  }

 private:
  struct Target {
    const StoredTensor* stored;
    int64_t first_row, rows, cols;
  };

  [[noreturn]] void refuse_unknown(const std::string& name) const {
    fail(ErrorKind::kInput, "--adapter {}: the source has no {} to merge into; give the adapter's own base model",
         lora_.folder().string(), name);
  }

  [[noreturn]] void refuse_shape(const std::string& name, const Shape& found, const Shape& expected) const {
    fail(ErrorKind::kInput,
         "--adapter {}: {} has shape {} in it and {} in the source; give the adapter's own base model",
         lora_.folder().string(), name, format_shape(found), format_shape(expected));
  }

  // A matrix is a run of rows in some stored tensor, whatever the files call that.
  Target target_of(const TensorInfo& tensor, int64_t expert) const {
    const Bytes bytes = stored_bytes(source_.matrices(tensor)[expert]);
    const auto after = by_address_.upper_bound(bytes.data());
    if (bytes.empty() || after == by_address_.begin()) refuse_unknown("plain " + tensor.name);
    const StoredTensor& stored = *std::prev(after)->second;
    const int64_t offset = bytes.data() - stored.data.data();
    if (offset >= std::ssize(stored.data) || stored.shape.back() != tensor.cols) refuse_unknown("plain " + tensor.name);
    return {&stored, offset / (tensor.cols * dtype_bytes(stored.type)), tensor.rows, tensor.cols};
  }

  std::optional<Target> find_target(const std::string& name) const {
    if (const auto found = by_name_.find(name); found != by_name_.end() && !found->second->shape.empty()) {
      const StoredTensor& stored = *found->second;
      return Target{&stored, 0, stored.elements() / std::max<int64_t>(stored.shape.back(), 1), stored.shape.back()};
    }
    const auto found = declared_.find(name);
    if (found == declared_.end()) return std::nullopt;
    return target_of(*found->second.first, found->second.second);
  }

  MergedTensor& merged(const StoredTensor& stored) {
    const auto [entry, added] = plan_.tensors.try_emplace(stored.name);
    if (!added) return entry->second;
    const bool fp8 = stored.type == DType::kFp8;
    if (!fp8 && !is_float(stored.type)) refuse_unknown("unquantized " + stored.name);
    entry->second = {{stored.name, fp8 ? DType::kBf16 : stored.type, stored.shape},
                     fp8 ? locator_.take_matrices(stored.name, stored.shape) : std::vector{view_of_saved(stored)}};
    return entry->second;
  }

  void replace(const Lora::Saved& saved) {
    const std::optional<Target> target = find_target(bare_name(saved.name));
    // MLX stores some gains and convolutions otherwise than PEFT saves them.
    if (!target || source_.is_mlx())
      refuse_unknown(source_.is_mlx() ? "Hugging Face tensor " + saved.name : saved.name);
    if (target->stored->shape != saved.tensor->shape)
      refuse_shape(saved.name, saved.tensor->shape, target->stored->shape);
    merged(*target->stored).base = {view_of_saved(*saved.tensor)};
  }

  void check_update(const Lora::Pair& pair, const LowRank& update, int64_t rows, int64_t cols) const {
    if (update.left.rows == rows && update.right.cols == cols) return;
    refuse_shape(pair.module, {update.left.rows, update.right.cols}, {rows, cols});
  }

  void add_update(const Lora::Pair& pair, const Target& target, const LowRank& update) {
    check_update(pair, update, target.rows, target.cols);
    merged(*target.stored).updates.emplace_back(target.first_row, update);
  }

  void add_pair(const Lora::Pair& pair) {
    const std::string name = bare_name(pair.module) + ".weight";
    const auto declared = declared_.find(name);
    if (!lora_.is_peft() && declared != declared_.end() && declared->second.first->kind == TensorKind::kStack) {
      const TensorInfo& stack = *declared->second.first;
      for (int64_t expert = 0; expert < stack.count; ++expert) {
        add_update(pair, target_of(stack, expert), lora_.expert_update(pair, expert, stack.count, {}));
      }
    } else if (const std::optional<Target> target = find_target(name)) {
      add_update(pair, *target, lora_.update(pair));
    } else if (lora_.is_peft() && pair.module.ends_with(".experts")) {
      add_fused_experts(pair);
    } else {
      refuse_unknown(pair.module);
    }
  }

  // transformers holds a layer's experts in two parameters, and PEFT's names do not say which one a pair is for.
  void add_fused_experts(const Lora::Pair& pair) {
    std::vector<const TensorInfo*> gate_and_up, down;
    for (const TensorInfo& tensor : source_.tensors()) {
      if (tensor.tensor_class != TensorClass::kRoutedExperts) continue;
      if (!bare_name(pair.module).starts_with(fmt::format("layers.{}.", tensor.layer))) continue;
      (tensor.writes ? down : gate_and_up).push_back(&tensor);
    }
    if (gate_and_up.size() != 2 || down.size() != 1) refuse_unknown(pair.module);
    const bool is_down = pair.a->shape.back() == down[0]->cols && pair.b->shape.front() == down[0]->rows;
    const std::vector<const TensorInfo*>& parts = is_down ? down : gate_and_up;
    const int64_t rows = parts[0]->rows, count = parts[0]->count;
    for (int64_t expert = 0; expert < count; ++expert) {
      const LowRank whole = lora_.expert_update(pair, expert, count, is_down ? "down_proj" : "gate_up_proj");
      check_update(pair, whole, std::ssize(parts) * rows, parts[0]->cols);
      for (int64_t part = 0; part < std::ssize(parts); ++part) {
        add_update(pair, target_of(*parts[part], expert),
                   {whole.left.slice_rows(part * rows, rows), whole.right, whole.scale});
      }
    }
  }

  // As in PEFT, an update of either of a tied pair changes both.
  void add_token_matrices(TokenMatrix embedding, TokenMatrix head) {
    const ModelConfig& config = source_.config();
    const Bytes ours = stored_bytes(embedding.base), theirs = stored_bytes(head.base);
    plan_.tied = config.tied_embeddings && (ours.data() == theirs.data() || std::ranges::equal(ours, theirs));
    plan_.vocabulary = embedding.base.rows;
    if (head.base.rows != embedding.base.rows) {
      fail(ErrorKind::kInput,
           "--adapter {}: its embedding has {} tokens and its head {}; save both with modules_to_save",
           lora_.folder().string(), embedding.base.rows, head.base.rows);
    }
    if (plan_.tied) {
      embedding.pairs.insert(embedding.pairs.end(), head.pairs.begin(), head.pairs.end());
      head = embedding;
    }
    for (const Slot slot : {kEmbeddingSlot, kHeadSlot}) {
      const TensorInfo& tensor = config.outer.tensors[slot];
      const TokenMatrix& matrix = slot == kHeadSlot ? head : embedding;
      const std::string name = source_.prefixes().name_of(tensor) + ".weight";
      const bool stored = source_.shards().find(name) != nullptr;
      const bool same = matrix.pairs.empty() &&
                        stored_bytes(matrix.base).data() == stored_bytes(source_.matrices(tensor).front()).data();
      if (stored ? same : plan_.tied) continue;
      const DType type = source_.stored_type(tensor);
      MergedTensor& entry = plan_.tensors[name];
      entry = {{name, type == DType::kFp8 ? DType::kBf16 : type, {matrix.base.rows, matrix.base.cols}}, {matrix.base}};
      for (const Lora::Pair* pair : matrix.pairs) {
        check_update(*pair, entry.updates.emplace_back(0, lora_.update(*pair)).second, matrix.base.rows,
                     matrix.base.cols);
      }
    }
  }

  const ModelFiles& source_;
  const Lora& lora_;
  TensorLocator locator_;
  std::unordered_map<std::string, const StoredTensor*> by_name_;
  std::map<const uint8_t*, const StoredTensor*> by_address_;
  std::unordered_map<std::string, std::pair<const TensorInfo*, int64_t>> declared_;  // with the expert
  MergePlan plan_;
};

}  // namespace

MergePlan plan_merge(const ModelFiles& source, const Lora& lora) { return MergePlanner(source, lora).run(); }

}  // namespace bitsmith
