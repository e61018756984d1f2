#include "format/side_file_names.h"

#include <algorithm>
#include <string>
#include <vector>

#include "base/strings.h"

namespace bitsmith {

namespace {

constexpr std::string_view kVocabularyFiles[] = {"tokenizer.json",  "added_tokens.json", "vocab.json",    "merges.txt",
                                                 "tokenizer.model", "tekken.json",       "tiktoken.model"};
constexpr std::string_view kSettingsFiles[] = {"tokenizer_config.json", "special_tokens_map.json",
                                               "chat_template.jinja", "chat_template.json", "generation_config.json"};

// Lists of words, each between spaces.
constexpr std::string_view kDocumentTypes = " md markdown txt rst html pdf docx rtf ";
constexpr std::string_view kOtherTypes =
    " bak bin c cpp crt csv dat gif gz h heic ipynb jpeg jpg js json jsonl key lic log npy parquet pem pkl png pt pth "
    "py safetensors sh svg tar tmp tsv webp xls xlsx xml yaml yml zip ";
// What follows "license" in the name of something else.
constexpr std::string_view kNotOwners =
    " audit check draft key keys list notes number numbers plate plates renewal report server todo ";
constexpr std::string_view kLegalWords =
    " license licence licenses licences unlicense notice notices copying copyright eula policy ";
// What a licence covers, and whose it is.
constexpr std::string_view kLegalQualifiers =
    " acceptable adapter additional agreement and base code commercial community data dataset lesser model models "
    "non of open original party prohibited research responsible software terms third thirdparty tokenizer usage use v "
    "weights "
    "agpl apache bsd by cc gpl lgpl mit mpl nc openrail rail sa "
    "deepseek gemma google granite llama meta mistral nvidia qianwen qwen tongyi en zh ";

bool lists_word(std::string_view list, const std::string& word) { return contains(list, " " + word + " "); }

bool is_small_letter(char letter) { return letter >= 'a' && letter <= 'z'; }

// In lower case. Digits and punctuation only part them.
std::vector<std::string> words_of_name(std::string_view name) {
  std::vector<std::string> words(1);
  for (const char letter : lower_case(name)) {
    if (is_small_letter(letter)) {
      words.back() += letter;
    } else {
      words.emplace_back();
    }
  }
  std::erase(words, "");
  return words;
}

// LICENSE-MODEL, Notice.txt and use_policy.md, but not licenses.csv or license-plates.txt.
bool is_legal_file(std::string_view name) {
  if (const size_t dot = name.rfind('.'); dot != std::string_view::npos) {
    const std::vector<std::string> ending = words_of_name(name.substr(dot));
    if (ending.size() == 1 && lists_word(kDocumentTypes, ending[0])) {
      name = name.substr(0, dot);
    } else if (ending.size() == 1 && lists_word(kOtherTypes, ending[0])) {
      return false;
    }
  }
  const std::vector<std::string> words = words_of_name(name);
  const auto is_legal = [](const std::string& word) { return lists_word(kLegalWords, word); };
  const auto fits = [&](const std::string& word) { return is_legal(word) || lists_word(kLegalQualifiers, word); };
  const bool terms_of_use = std::ranges::count(words, "terms") > 0 && std::ranges::count(words, "use") > 0;
  // By custom capitals mark the real thing, whatever else the name says.
  const bool in_capitals =
      std::ranges::none_of(name, is_small_letter) || contains(name, "LICENSE") || contains(name, "LICENCE");
  // No list holds every owner: license_yi, NOTICE.smollm.
  const bool with_owner = words.size() == 2 && !lists_word(kNotOwners, words[1]) &&
                          (words[0] == "license" || words[0] == "licence" || name.starts_with("NOTICE."));
  return (terms_of_use || std::ranges::any_of(words, is_legal)) &&
         (in_capitals || with_owner || std::ranges::all_of(words, fits));
}

}  // namespace

bool is_vocabulary_file(std::string_view name) { return std::ranges::count(kVocabularyFiles, name) > 0; }

bool is_text_side_file(std::string_view name) {
  if (const size_t slash = name.rfind('/'); slash != std::string_view::npos) {
    return name.substr(0, slash) == kNamedTemplateFolder && name.ends_with(".jinja") && name[slash + 1] != '.';
  }
  return is_vocabulary_file(name) || std::ranges::count(kSettingsFiles, name) > 0 ||
         (!name.starts_with('.') && is_legal_file(name));
}

bool is_vision_side_file(std::string_view name) { return name.ends_with("processor_config.json"); }

}  // namespace bitsmith
