#include "text/tokenizer_config.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "text/tokenizer.h"

namespace bitsmith {

namespace {

Json read_object_if_present(const fs::path& path) {
  std::error_code ignored;
  if (!fs::exists(path, ignored)) return Json::object();
  Json value = read_json(path);
  if (!value.is_object()) fail(ErrorKind::kInput, "{}: expected a JSON object; download it again", path.string());
  return value;
}

// A token is a string, or an object with the string as "content".
void add_named_tokens(const Json& file, TokenizerConfig& config) {
  for (const auto& [key, value] : file.items()) {
    const Json& text = value.contains("content") ? value["content"] : value;
    if (key.ends_with("_token") && text.is_string()) config.named_tokens.emplace(key, text.get<std::string>());
  }
}

// "chat_template" is a string, or a list of named ones.
void add_chat_templates(const Json& file, const fs::path& path, TokenizerConfig& config) {
  if (!config.chat_templates.empty() || !file.contains("chat_template")) return;
  config.template_file = path.string();
  const Json& templates = file["chat_template"];
  if (templates.is_string()) config.chat_templates["default"] = templates.get<std::string>();
  if (!templates.is_array()) return;
  for (const Json& entry : templates) {
    if (!entry.contains("name") || !entry.contains("template") || !entry["name"].is_string() ||
        !entry["template"].is_string()) {
      fail(ErrorKind::kInput, R"({}: each entry of "chat_template" needs a "name" and a "template")", path.string());
    }
    config.chat_templates[entry["name"].get<std::string>()] = entry["template"].get<std::string>();
  }
}

void add_end_tokens(const Json& object, const fs::path& path, std::vector<Token>& tokens) {
  if (!object.contains("eos_token_id")) return;
  for (const Json& id : object["eos_token_id"]) {  // a lone number iterates as itself, and null as nothing
    if (!id.is_number_integer()) {
      fail(ErrorKind::kInput, "{}: eos_token_id must be a token id or a list of them", path.string());
    }
    if (id >= 0 && id <= kMaxTokenId) tokens.push_back(id.get<Token>());
  }
}

}  // namespace

TokenizerConfig read_tokenizer_config(const fs::path& folder) {
  TokenizerConfig config;
  std::error_code ignored;
  if (const fs::path path = folder / "chat_template.jinja"; fs::exists(path, ignored)) {
    config.template_file = path.string();
    config.chat_templates["default"] = read_file(path, kMaxJsonFileBytes);
    if (const fs::path tools = folder / "additional_chat_templates/tool_use.jinja"; fs::exists(tools, ignored)) {
      config.chat_templates["tool_use"] = read_file(tools, kMaxJsonFileBytes);
    }
  }
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "chat_template.json"}) {
    const Json file = read_object_if_present(folder / name);
    add_named_tokens(file, config);
    add_chat_templates(file, folder / name, config);
  }
  return config;
}

std::vector<Token> read_end_tokens(const fs::path& folder) {
  std::vector<Token> tokens;
  for (const char* name : {"config.json", "generation_config.json"}) {
    const Json file = read_object_if_present(folder / name);
    add_end_tokens(file, folder / name, tokens);
    if (file.contains("text_config")) add_end_tokens(file["text_config"], folder / name, tokens);
  }
  return tokens;
}

}  // namespace bitsmith
