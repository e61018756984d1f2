#pragma once

#include <filesystem>
#include <string>

namespace bitsmith {

// A folder's vocabulary is tokenizer.json, or else SentencePiece's tokenizer.model, which is converted to that form.

// Empty if it has neither.
std::filesystem::path vocabulary_file(const std::filesystem::path& folder);
// The text of tokenizer.json. If there is no vocabulary file, the error says what there is and what to do.
std::string read_tokenizer_json(const std::filesystem::path& folder);
// That message.
std::string missing_vocabulary(const std::filesystem::path& folder);

}  // namespace bitsmith
