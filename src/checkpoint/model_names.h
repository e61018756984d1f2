#pragma once

#include <set>
#include <string>

#include "base/file.h"

// Which files of a folder are a model's own, and which are its user's.
namespace bitsmith {

// Relative to the folder, with "/" between parts.
using FileSet = std::set<std::string>;

inline constexpr const char* kConfigName = "config.json";
inline constexpr const char* kCardName = "README.md";
inline constexpr const char* kCardChartName = "bitsmith-kl.svg";

// Whether a file of this name is read from a source, or copied.
bool is_source_file(const fs::path& name);
// model.safetensors and model-00001-of-00002.safetensors.
bool is_shard_name(const std::string& name);

// What a model made from `source` will hold beside its shards, its card and bitsmith.json.
FileSet names_made_from(const fs::path& source, bool with_vision);

// The files of the model in `folder` that make way for a model of the `incoming` names. None if it holds no model.
FileSet replaceable_files(const fs::path& folder, const FileSet& incoming);

}  // namespace bitsmith
