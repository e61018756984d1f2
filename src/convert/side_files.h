#pragma once

#include <string_view>

#include "base/file.h"

// The files that travel with the weights.
namespace bitsmith {

inline constexpr std::string_view kProvenanceName = "bitsmith.json";

// Tokenizer, template, generation settings and licence.
bool is_text_side_file(std::string_view name);
// The image and video processors' settings.
bool is_vision_side_file(std::string_view name);

// Byte for byte.
void copy_side_files(const fs::path& from, const fs::path& to, bool with_vision);

}  // namespace bitsmith
