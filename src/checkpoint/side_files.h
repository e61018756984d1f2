#pragma once

#include <string_view>

#include "format/side_file_names.h"
#include "model/model_files.h"

// The files that travel with the weights.
namespace bitsmith {

inline constexpr std::string_view kProvenanceName = "bitsmith.json";

// Byte for byte.
void copy_side_files(const fs::path& from, const fs::path& to, bool with_vision);

// Every end token that the config, the generation config or the tokenizer names.
std::vector<Token> all_stop_tokens(const ModelFiles& model);
// MLX loaders let the generation config's end tokens replace the config's, so it has to name them all.
void complete_generation_config(const fs::path& folder, const std::vector<Token>& stop_tokens);

}  // namespace bitsmith
