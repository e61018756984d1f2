#include "checkpoint/side_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "text/tokenizer.h"

namespace bitsmith {

namespace {

constexpr const char* kGenerationConfigName = "generation_config.json";

std::vector<Token> listed_stop_tokens(const Json& config) {
  std::vector<Token> tokens;
  if (!config.contains("eos_token_id")) return tokens;
  for (const Json& id : config["eos_token_id"]) {
    if (id.is_number_unsigned() && id <= kMaxTokenId) tokens.push_back(id.get<Token>());
  }
  return tokens;
}

}  // namespace

void copy_side_files(const fs::path& from, const fs::path& to, bool with_vision) {
  for (const fs::path& folder : {fs::path(), fs::path(kNamedTemplateFolder)}) {
    if (!fs::is_directory(from / folder)) continue;
    for (const fs::directory_entry& entry : fs::directory_iterator(from / folder)) {
      const std::string name = (folder / entry.path().filename()).string();
      if (entry.is_regular_file() && (is_text_side_file(name) || (with_vision && is_vision_side_file(name)))) {
        fs::create_directories((to / name).parent_path());
        write_file(to / name, read_file(entry.path(), kMaxJsonFileBytes));
      }
    }
  }
}

std::vector<Token> all_stop_tokens(const ModelFiles& model) {
  std::vector<Token> tokens = model.config().eos_tokens;
  if (const fs::path path = model.folder() / kGenerationConfigName; fs::exists(path)) {
    std::ranges::copy(listed_stop_tokens(read_json(path)), std::back_inserter(tokens));
  }
  if (fs::exists(model.folder() / "tokenizer.json")) {
    try {
      const Tokenizer tokenizer = Tokenizer::load(model.folder());
      std::ranges::copy(tokenizer.stop_tokens(), std::back_inserter(tokens));
    } catch (const Error& error) {
      // Another loader may well read it, and the weights do not depend on it.
      warn("{}; the tokenizer is copied as it is", error.what());
    }
  }
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

void complete_generation_config(const fs::path& folder, const std::vector<Token>& stop_tokens) {
  const fs::path path = folder / kGenerationConfigName;
  if (!fs::exists(path)) return;
  Json config = read_json(path);
  std::vector<Token> listed = listed_stop_tokens(config);
  const size_t before = listed.size();
  for (const Token token : stop_tokens) {
    if (std::ranges::count(listed, token) == 0) listed.push_back(token);
  }
  if (before == 0 || listed.size() == before) return;
  config["eos_token_id"] = listed;
  write_json(path, config);
}

}  // namespace bitsmith
