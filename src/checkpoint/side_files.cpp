#include "checkpoint/side_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/model_names.h"
#include "text/tokenizer.h"
#include "text/tokenizer_config.h"
#include "text/vocabulary_file.h"

namespace bitsmith {

namespace {

constexpr const char* kGenerationConfigName = "generation_config.json";

// Loaders let the generation config's end tokens replace the config's, so it has to name them all.
void complete_generation_config(const fs::path& path, const BoundaryTokens& boundaries) {
  if (!fs::exists(path)) return;
  std::vector<Token> listed = read_end_tokens(path);
  const size_t before = listed.size();
  for (const Token token : boundaries.stops) {
    if (std::ranges::count(listed, token) == 0) listed.push_back(token);
  }
  if (listed.size() == before) return;
  Json config = read_json(path);
  config["eos_token_id"] = listed;
  write_json(path, config);
}

// transformers reads tokenizer.json's added tokens only if the config lists none, and its list may lack some pieces.
void write_converted_tokenizer(const fs::path& source, const fs::path& folder) {
  write_file(folder / "tokenizer.json", read_tokenizer_json(source));
  Json settings = read_object_if_present(folder / "tokenizer_config.json");
  if (settings.erase("added_tokens_decoder") > 0) write_json(folder / "tokenizer_config.json", settings);
}

}  // namespace

void SideFiles::write(const fs::path& folder, bool with_vision) const {
  for (const std::string& name : names_made_from(source_, with_vision)) {
    if (!(is_text_side_file(name) || is_vision_side_file(name)) || !fs::is_regular_file(source_ / name)) continue;
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, read_file(source_ / name, kMaxJsonFileBytes));
  }
  if (converts_) write_converted_tokenizer(source_, folder);
  complete_generation_config(folder / kGenerationConfigName, boundaries_);
}

SideFiles::SideFiles(fs::path source) : source_(std::move(source)) {
  try {
    const Tokenizer tokenizer = Tokenizer::load(source_);
    boundaries_ = {tokenizer.begin_token(), {tokenizer.stop_tokens().begin(), tokenizer.stop_tokens().end()}};
    converts_ = vocabulary_file(source_).extension() != ".json";
  } catch (const Error& error) {
    boundaries_ = configured_boundary_tokens(source_);
    // Another loader may well read it, and the weights do not depend on it.
    if (!vocabulary_file(source_).empty()) warn("{}; the tokenizer is copied as it is", error.what());
  }
}

}  // namespace bitsmith
