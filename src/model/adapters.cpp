#include "model/adapters.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"

namespace bitsmith {

namespace {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kHowToApply = "give its base model as the source, and the adapter as --adapter";
constexpr const char* kHowToMerge = "merge it first, with PEFT's merge_and_unload or mlx_lm.fuse";

bool has_peft_weights(const fs::path& folder) {
  return exists_quietly(folder / "adapter_model.safetensors") || exists_quietly(folder / "adapter_model.bin");
}

bool has_adapter(const fs::path& folder) {
  return exists_quietly(folder / kAdapterConfig) || exists_quietly(folder / "adapters.safetensors") ||
         has_peft_weights(folder);
}

}  // namespace

void check_for_adapter_files(const fs::path& folder) {
  if (has_adapter(folder)) {
    if (!exists_quietly(folder / "config.json")) {
      fail(ErrorKind::kInput, "{} is a LoRA adapter, not a whole model; {}", folder.string(), kHowToApply);
    }
    if (has_peft_weights(folder) ||
        (exists_quietly(folder / kAdapterConfig) && read_json(folder / kAdapterConfig).contains("peft_type"))) {
      fail(ErrorKind::kInput,
           "{} holds a PEFT adapter, which would be left out; give the folder as --adapter too, or move the adapter_* "
           "files away to use the weights "
           "as they are",
           folder.string());
    }
    warn("the LoRA adapter in {} is not applied; to include it, give it as --adapter", folder.string());
  }
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
    if (!has_adapter(entry.path())) continue;
    warn("the LoRA adapter in {} is not applied; to include it, give it as --adapter", entry.path().string());
    return;
  }
}

void check_for_adapter_tensors(const fs::path& folder, const ShardSet& shards) {
  for (const StoredTensor* tensor : shards.tensors()) {
    if (tensor->name.find(".lora_") == std::string::npos) continue;
    fail(ErrorKind::kInput, "{}: tensor {} belongs to a LoRA adapter that is not merged; {}", folder.string(),
         tensor->name, kHowToMerge);
  }
}

}  // namespace bitsmith
