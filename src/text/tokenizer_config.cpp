#include "text/tokenizer_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/tokenizer.h"

namespace bitsmith {

namespace {

// In the order in which transformers adds them.
constexpr const char* kStandardTokenKeys[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                              "pad_token", "cls_token", "mask_token"};

// A token is a string, or an object with the string as "content" and its flags. Anything else gives no text.
AddedToken declared_token(const Json& value, bool special) {
  const auto flag = [&](const char* key, bool fallback) {
    return member_or_null(value, key).is_boolean() ? value[key].get<bool>() : fallback;
  };
  const Json& text = value.is_object() ? member_or_null(value, "content") : value;
  special = special || flag("special", false);
  return {text.is_string() ? text.get<std::string>() : "",
          kAbsentToken,
          special,
          flag("normalized", !special),
          flag("single_word", false),
          flag("lstrip", false),
          flag("rstrip", false)};
}

void add_named_tokens(const Json& file, TokenizerConfig& config) {
  for (const Json* names : {&file, &member_or_null(file, "extra_special_tokens")}) {
    if (!names->is_object()) continue;
    for (const auto& [key, value] : names->items()) {
      const std::string text = declared_token(value, true).text;
      if (text.empty() || (names == &file && !key.ends_with("_token"))) continue;
      config.named_tokens.emplace(key, text);
      if (key == "eos_token") config.end_tokens.push_back(text);
    }
  }
}

const Json& listed_special_tokens(const Json& file) {
  static const Json none = Json::array();
  const Json &extra = member_or_null(file, "extra_special_tokens"),
             &older = member_or_null(file, "additional_special_tokens");
  return extra.is_array() && !extra.empty() ? extra : older.is_array() ? older : none;
}

// `token_map` is special_tokens_map.json, whose names win over those of `settings`, the tokenizer's config.
std::vector<AddedToken> read_special_tokens(const Json& settings, const Json& token_map) {
  std::vector<AddedToken> tokens;
  const auto add = [&](const Json& value) { tokens.push_back(declared_token(value, true)); };
  for (const char* key : kStandardTokenKeys) add(member_or_null(token_map.contains(key) ? token_map : settings, key));
  for (const Json* file : {&token_map, &settings}) {
    for (const auto& [key, value] : file->items()) {
      if (key.ends_with("_token") && std::ranges::count(kStandardTokenKeys, key) == 0) add(value);
    }
  }
  for (const Json* file : {&settings, &token_map}) {
    const Json& named = member_or_null(*file, "extra_special_tokens");
    if (named.is_object()) std::ranges::for_each(named, add);
  }
  std::ranges::for_each(listed_special_tokens(settings), add);
  if (listed_special_tokens(settings).empty() || token_map.contains("extra_special_tokens")) {
    std::ranges::for_each(listed_special_tokens(token_map), add);
  }
  return tokens;
}

Token declared_id(std::string_view digits, const fs::path& path) {
  const Token id = parse_integer<Token>(digits).value_or(-1);
  if (id < 0) {
    fail(ErrorKind::kInput, "{}: {:.40} is not a token id; download the file again", path.string(), digits);
  }
  return id;
}

// As in transformers, added_tokens_decoder takes the place of added_tokens.json.
DeclaredTokens read_declared_tokens(const fs::path& folder, const Json& settings, const Json& token_map) {
  DeclaredTokens declared{.overrides_flags = settings.contains("added_tokens_decoder")};
  declared.special = read_special_tokens(settings, declared.overrides_flags ? Json::object() : token_map);
  if (declared.overrides_flags) {
    for (const auto& [id, value] : settings["added_tokens_decoder"].items()) {
      declared.numbered.push_back(declared_token(value, false));
      declared.numbered.back().token = declared_id(id, folder / "tokenizer_config.json");
    }
  } else {
    std::set<std::string> special;
    for (const AddedToken& token : declared.special) special.insert(token.text);
    const Json ids = read_object_if_present(folder / "added_tokens.json");
    for (const auto& [text, id] : ids.items()) {
      declared.numbered.push_back(declared_token(text, special.contains(text)));
      declared.numbered.back().token = declared_id(dump_json(id), folder / "added_tokens.json");
    }
  }
  std::ranges::stable_sort(declared.numbered, {}, &AddedToken::token);
  return declared;
}

// "chat_template" is a string, or a list of named ones.
void add_chat_templates(const Json& file, const fs::path& path, TokenizerConfig& config) {
  if (config.chat_templates.contains("default") || !file.contains("chat_template")) return;
  config.template_file = path.string();
  const Json& templates = file["chat_template"];
  if (templates.is_string()) config.chat_templates["default"] = templates.get<std::string>();
  if (!templates.is_array()) return;
  for (const Json& entry : templates) {
    if (!entry.contains("name") || !entry.contains("template") || !entry["name"].is_string() ||
        !entry["template"].is_string()) {
      fail(ErrorKind::kInput, R"({}: each entry of "chat_template" needs a "name" and a "template")", path.string());
    }
    config.chat_templates.emplace(entry["name"].get<std::string>(), entry["template"].get<std::string>());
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
  for (const auto& [name, file] :
       {std::pair("tool_use", "additional_chat_templates/tool_use.jinja"), std::pair("default", "chat_template.jinja"),
        std::pair("default", "additional_chat_templates/default.jinja")}) {
    if (!exists_quietly(folder / file)) continue;
    config.template_file = (folder / file).string();
    config.chat_templates[name] = read_file(folder / file, kMaxJsonFileBytes);
  }
  const Json settings = read_object_if_present(folder / "tokenizer_config.json"),
             token_map = read_object_if_present(folder / "special_tokens_map.json");
  config.declared_tokens = read_declared_tokens(folder, settings, token_map);
  // The first name counts. Older tokenizers, which have no added_tokens_decoder, go by the map.
  if (!config.declared_tokens.overrides_flags) add_named_tokens(token_map, config);
  add_named_tokens(settings, config);
  if (config.declared_tokens.overrides_flags) add_named_tokens(token_map, config);
  add_chat_templates(settings, folder / "tokenizer_config.json", config);
  add_chat_templates(read_object_if_present(folder / "chat_template.json"), folder / "chat_template.json", config);
  return config;
}

std::vector<Token> read_end_tokens(const fs::path& path) {
  constexpr size_t kMostEndTokens = 1024;
  std::vector<Token> tokens;
  const Json file = read_object_if_present(path);
  add_end_tokens(file, path, tokens);
  if (file.contains("text_config")) add_end_tokens(file["text_config"], path, tokens);
  if (tokens.size() > kMostEndTokens) {
    fail(ErrorKind::kInput, "{}: eos_token_id must be at most {} ids", path.string(), kMostEndTokens);
  }
  return tokens;
}

SortedJson added_token_entry(const AddedToken& token, Token id) {
  return {{"id", id},
          {"content", token.text},
          {"special", token.special},
          {"normalized", token.normalized},
          {"single_word", token.single_word},
          {"lstrip", token.strips_left},
          {"rstrip", token.strips_right}};
}

}  // namespace bitsmith
