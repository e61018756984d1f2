#pragma once

#include "format/shard_set.h"

// A LoRA adapter is merged only on request, and must never be passed over in silence: the result would be the base
// model.
namespace bitsmith {

// An adapter that transformers would apply, or that is all the folder holds, is an error. Any other gets a warning.
void check_for_adapter_files(const fs::path& folder);
// A model that was saved with its adapter's layers still in it is an error.
void check_for_adapter_tensors(const fs::path& folder, const ShardSet& shards);

}  // namespace bitsmith
