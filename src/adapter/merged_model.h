#pragma once

#include <optional>

#include "adapter/lora.h"
#include "backend/backend.h"
#include "store/step_folder.h"

// A source with an adapter merged in, as a folder that every command can read. It holds links to the source's files,
// and shards of its own for only the tensors that change.
namespace bitsmith {

struct MergeOutline {
  int64_t bytes = 0, parameters = 0;  // of the tensors that change
  double multiply_adds = 0;
  std::optional<std::string> stray_tensor;  // of the source, as ModelFiles gives it
};

// With the new shards' headers alone, for estimates. `folder` is empty or absent. It refuses an MLX build, which is no
// source for a job.
MergeOutline outline_merged_model(const fs::path& source, const Lora& lora, const fs::path& folder);

// Merges a tile at a time, and rounds to the source's type as PEFT does; what has fewer bits takes the embedding's.
// Shards that an earlier run saved are kept, and the links are made anew.
void write_merged_model(const fs::path& source, const Lora& lora, const StepFolder& folder, Backend& backend);

}  // namespace bitsmith
