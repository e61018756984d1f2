#include "text/vocabulary_file.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "text/tokenizer/sentencepiece.h"
#include "text/tokenizer_config.h"

namespace bitsmith {

fs::path vocabulary_file(const fs::path& folder) {
  for (const char* name : {"tokenizer.json", "tokenizer.model"}) {
    if (exists_quietly(folder / name)) return folder / name;
  }
  return {};
}

std::string read_tokenizer_json(const fs::path& folder) {
  const fs::path path = vocabulary_file(folder);
  if (path.empty()) fail(ErrorKind::kInput, "{}: {}", folder.string(), missing_vocabulary(folder));
  std::string contents = read_file(path, kMaxJsonFileBytes);
  if (path.extension() == ".json") return contents;
  const Json config = read_object_if_present(folder / "config.json");
  const Json settings = read_object_if_present(folder / "tokenizer_config.json");
  try {
    return convert_sentencepiece(contents, {config, settings, read_tokenizer_config(folder)});
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", path.string(), error.what());
  }
}

std::string missing_vocabulary(const fs::path& folder) {
  if (exists_quietly(folder / "tiktoken.model")) {
    return "tokenizer.json is missing. The vocabulary is in tiktoken.model, which loaders read only through the "
           "source's Python code, and that is never run or copied; add a tokenizer.json made by transformers' "
           "convert_tiktoken_to_fast, or copy tokenization_*.py into the build yourself";
  }
  for (const char* name : {"tekken.json", "vocab.json"}) {
    if (!exists_quietly(folder / name)) continue;
    return fmt::format(
        "tokenizer.json is missing. The vocabulary is in {}, which neither bitsmith nor Swift reads; "
        "transformers converts it, with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)",
        name);
  }
  return "tokenizer.json is missing; copy it from the original model, or save the tokenizer with transformers";
}

}  // namespace bitsmith
