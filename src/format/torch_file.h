#pragma once

#include <vector>

#include "base/file.h"
#include "format/torch_pickle.h"
#include "format/zip_archive.h"

namespace bitsmith {

// A state dict as torch.save writes it: a zip file of a pickle and the blocks of values that it names.

inline constexpr std::string_view kTorchIndexName = "pytorch_model.bin.index.json";

// pytorch_model.bin, and the shards of that.
bool is_torch_weights_name(std::string_view name);

// Reads only the directory and the pickle.
std::vector<PickledTensor> list_torch_tensors(const ByteSource& source);

// Maps a safetensors file, or a torch file if its name ends in .bin, into `mappings`. The tensors point into those.
Safetensors map_weight_file(const fs::path& path, std::vector<MappedFile>& mappings);

}  // namespace bitsmith
