#include "adapter/merged_files.h"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "checkpoint/model_names.h"
#include "format/shard_set.h"
#include "format/side_file_names.h"
#include "store/model_identity.h"
#include "store/paths.h"
#include "text/tokenizer.h"
#include "text/tokenizer_config.h"
#include "text/vocabulary_file.h"

namespace bitsmith {

namespace {

// For each name in the merged folder, the file that it stands for.
using Links = std::map<std::string, fs::path>;

bool is_template_file(const std::string& name) {
  return name.starts_with("chat_template.") || name.starts_with(kNamedTemplateFolder);
}

// One of the source's files that would contradict the adapter's tokenizer, and that some loader would prefer.
bool is_overruled(const std::string& name, const fs::path& adapter) {
  if (name == "special_tokens_map.json") return fs::exists(adapter / "tokenizer_config.json");
  return is_vocabulary_file(name) && !vocabulary_file(adapter).empty();
}

// The adapter's own name, unless the source has another text under it.
std::string name_for_legal_file(const std::string& name, const fs::path& adapter, const Links& links) {
  const auto same =
      std::ranges::find_if(links, [&](const auto& link) { return strcasecmp(link.first.c_str(), name.c_str()) == 0; });
  if (same == links.end()) return name;
  if (read_file(same->second, kMaxJsonFileBytes) == read_file(adapter / name, kMaxJsonFileBytes)) return same->first;
  std::string other = (is_text_side_file("ADAPTER-" + name) ? "ADAPTER-" : "ADAPTER-LICENSE-") + name;
  while (links.contains(other)) other.insert(0, "ADAPTER-");
  return other;
}

// Tokenizers, processors and Swift each look for a template in other files first, so it stands in one file alone.
void settle_templates(const fs::path& source, const fs::path& adapter, const fs::path& folder, Links& links) {
  const auto own = read_tokenizer_config(adapter).chat_templates;
  if (own.empty() && !fs::exists(adapter / "tokenizer_config.json")) return;
  std::erase_if(links, [](const auto& link) { return is_template_file(link.first); });
  for (const auto& [name, text] : own.empty() ? read_tokenizer_config(source).chat_templates : own) {
    const std::string file =
        name == "default" ? "chat_template.jinja" : fmt::format("{}/{}.jinja", kNamedTemplateFolder, name);
    if (!is_text_side_file(file) || std::ranges::count(file, '/') > 1) continue;
    fs::create_directories((folder / file).parent_path());
    write_file(folder / file, text);
  }
  std::erase_if(links, [&](const auto& link) {
    if (link.first != "tokenizer_config.json" && !is_vision_side_file(link.first)) return false;
    Json settings = read_object_if_present(link.second);
    if (settings.erase("chat_template") == 0) return false;
    write_json(folder / link.first, settings);
    return true;
  });
}

// An adapter may declare its new tokens only in the configs, and Swift reads only tokenizer.json.
void add_declared_tokens_to_file(const fs::path& folder) {
  const fs::path path = folder / "tokenizer.json";
  const DeclaredTokens declared = read_tokenizer_config(folder).declared_tokens;
  const Tokenizer all = Tokenizer::load(folder),
                  plain = Tokenizer::parse(read_file(path, kMaxJsonFileBytes), path.string());
  std::map<Token, AddedToken> missing;
  for (const auto* list : {&declared.numbered, &declared.special}) {
    for (const AddedToken& token : *list) {
      const std::optional<Token> id = all.find_token(token.text);
      if (id && !plain.is_added(*id)) missing.try_emplace(*id, token);
    }
  }
  if (missing.empty()) return;
  SortedJson file = read_sorted_json(path);
  for (const auto& [id, token] : missing) file["added_tokens"].push_back(added_token_entry(token, id));
  fs::remove(path);
  write_file(path, file.dump());
}

}  // namespace

void link_merged_files(const fs::path& source, const fs::path& adapter, const fs::path& folder) {
  FileSet names = names_made_from(source, true);
  for (const fs::path& name : defining_files(source)) names.insert(name.generic_string());
  const std::string adapter_card = fmt::format("{}/{}", kOverlayFolder, kCardName);
  names.insert({kCardName, adapter_card});
  const bool apart = !is_same_file(source, adapter);
  Links links;
  for (const std::string& name : names) {
    if (!name.starts_with("adapter") && !(apart && is_overruled(name, adapter)) && fs::exists(source / name))
      links[name] = source / name;
  }
  for (const std::string& name : names_made_from(adapter, true)) {
    if (!(is_text_side_file(name) || is_vision_side_file(name)) || !fs::exists(adapter / name)) continue;
    links[defines_model(name) ? name : name_for_legal_file(name, adapter, links)] = adapter / name;
  }
  if (fs::exists(adapter / kCardName)) links[adapter_card] = adapter / kCardName;
  settle_templates(source, adapter, folder, links);
  for (const auto& [name, target] : links) {
    fs::create_directories((folder / name).parent_path());
    fs::remove(folder / name);
    fs::create_symlink(fs::absolute(target), folder / name);
  }
  const bool declares_tokens =
      fs::exists(adapter / "tokenizer_config.json") || fs::exists(adapter / "added_tokens.json");
  if (declares_tokens && !fs::exists(adapter / "tokenizer.json") && fs::exists(folder / "tokenizer.json"))
    add_declared_tokens_to_file(folder);
}

}  // namespace bitsmith
