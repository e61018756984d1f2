#include "text/tokenizer/tokenizer_file.h"

#include <simdjson.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/utf8.h"

namespace bitsmith {

namespace {

// A vocabulary and its merges are most of a million short strings, so they are read without building a tree.
namespace ondemand = simdjson::ondemand;

constexpr size_t kMaxTokenizerSteps = 32;
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

[[noreturn]] void refuse_part(std::string_view part, std::string_view value) {
  fail(ErrorKind::kInput, "{} {} is not supported; bitsmith reads byte-level and SentencePiece-style BPE tokenizers",
       part, value.substr(0, 120));
}

bool has_field(const Json& object, const char* key) { return object.contains(key) && !object[key].is_null(); }
bool flag_field(const Json& object, const char* key, bool fallback = false) {
  return has_field(object, key) ? object[key].get<bool>() : fallback;
}
std::string text_field(const Json& object, const char* key) { return object.at(key).get<std::string>(); }

// The steps of a part, with each Sequence opened. `list` is the key under which a Sequence holds them.
void collect_steps(const Json& part, const char* list, std::vector<const Json*>& steps) {
  if (part.is_null()) return;
  if (text_field(part, "type") == "Sequence") {
    for (const Json& step : part.at(list)) collect_steps(step, list, steps);
    return;
  }
  steps.push_back(&part);
  if (steps.size() > kMaxTokenizerSteps) fail(ErrorKind::kInput, "there are more than {} {}", kMaxTokenizerSteps, list);
}

std::vector<const Json*> steps_of(const Json& part, const char* list) {
  std::vector<const Json*> steps;
  collect_steps(part, list, steps);
  return steps;
}

Pattern pattern_of(const Json& step) {
  const Json& pattern = step.at("pattern");
  return pattern.contains("Regex") ? Pattern::regex(text_field(pattern, "Regex"))
                                   : Pattern::literal(text_field(pattern, "String"));
}

void read_normalizer(const Json& part, TokenizerParts& parts) {
  for (const Json* step : steps_of(part, "normalizers")) {
    const std::string type = text_field(*step, "type");
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      parts.normalizer.emplace_back(UnicodeForm{.compose = type.back() == 'C', .compatibility = type[2] == 'K'});
    } else if (type == "Prepend") {
      parts.normalizer.emplace_back(PrependText{text_field(*step, "prepend")});
    } else if (type == "Replace") {
      parts.normalizer.emplace_back(ReplaceMatches{pattern_of(*step), text_field(*step, "content")});
    } else {
      refuse_part("normalizer", type);
    }
  }
}

SplitAtMatches::Behavior behavior_of(const Json& step) {
  using enum SplitAtMatches::Behavior;
  const std::string name = step.value("behavior", "Isolated");
  if (name == "Isolated") return kIsolated;
  if (name == "Removed") return kRemoved;
  if (name == "MergedWithPrevious") return kMergedWithPrevious;
  if (name == "MergedWithNext") return kMergedWithNext;
  if (name == "Contiguous") return kContiguous;
  refuse_part("split behavior", name);
}

MarkSpaces metaspace_of(const Json& step) {
  using enum MarkSpaces::Prefix;
  const std::string mark = text_field(step, "replacement");
  if (count_characters(mark) != 1) refuse_part("Metaspace replacement", mark);
  const std::string scheme =
      flag_field(step, "add_prefix_space", true) ? step.value("prepend_scheme", "always") : "never";
  if (scheme != "always" && scheme != "first" && scheme != "never") refuse_part("prepend_scheme", scheme);
  return {mark, scheme == "always" ? kAlways : scheme == "first" ? kAtStartOfText : kNever};
}

void read_pre_tokenizer(const Json& part, TokenizerParts& parts) {
  using enum SplitAtMatches::Behavior;
  std::vector<PreTokenizerStep>& steps = parts.pre_tokenizer;
  std::set<std::string> growing_steps;
  for (const Json* step : steps_of(part, "pretokenizers")) {
    const std::string type = text_field(*step, "type");
    if ((type == "ByteLevel" || type == "Metaspace") && !growing_steps.insert(type).second) {
      refuse_part("a second pre_tokenizer", type);
    }
    if (type == "Split") {
      steps.emplace_back(SplitAtMatches{pattern_of(*step), behavior_of(*step), flag_field(*step, "invert")});
    } else if (type == "Digits") {
      const auto behavior = flag_field(*step, "individual_digits") ? kIsolated : kContiguous;
      steps.emplace_back(SplitAtMatches{Pattern::regex(R"(\p{N})"), behavior});
    } else if (type == "Punctuation") {
      steps.emplace_back(SplitAtMatches{Pattern::regex(R"([\p{P}$+<=>^`|~])"), behavior_of(*step)});
    } else if (type == "ByteLevel") {
      if (flag_field(*step, "add_prefix_space")) steps.emplace_back(MarkSpaces{" ", MarkSpaces::Prefix::kAlways});
      if (flag_field(*step, "use_regex", true)) steps.emplace_back(SplitAtMatches{Pattern::regex(kGpt2Pattern)});
      steps.emplace_back(SpellBytes{});
    } else if (type == "Metaspace") {
      const MarkSpaces marks = metaspace_of(*step);
      steps.emplace_back(marks);
      if (flag_field(*step, "split", true)) {
        steps.emplace_back(SplitAtMatches{Pattern::literal(marks.mark), kMergedWithNext});
      }
    } else {
      refuse_part("pre_tokenizer", type);
    }
  }
}

void read_post_processor(const Json& part, TokenizerParts& parts) {
  for (const Json* step : steps_of(part, "processors")) {
    const std::string type = text_field(*step, "type");
    if (type == "ByteLevel") continue;  // it only trims offsets
    if (type != "TemplateProcessing") refuse_part("post_processor", type);
    std::vector<Token> prefix;
    int texts = 0;
    for (const Json& item : step->at("single")) {
      if (item.contains("Sequence")) {
        ++texts;
        continue;
      }
      std::vector<Token>& side = texts == 0 ? prefix : parts.suffix;
      for (const Json& id : step->at("special_tokens").at(text_field(item.at("SpecialToken"), "id")).at("ids")) {
        if (!id.is_number_unsigned() || id.get<uint64_t>() > INT32_MAX) refuse_part("post_processor id", dump_json(id));
        side.push_back(id.get<Token>());
        if (side.size() > kMaxTokenizerSteps) refuse_part("post_processor template", dump_json(step->at("single")));
      }
    }
    if (texts != 1) refuse_part("post_processor template", dump_json(step->at("single")));
    parts.prefix.insert(parts.prefix.begin(), prefix.begin(), prefix.end());
  }
}

void read_decoder(const Json& part, TokenizerParts& parts) {
  DecoderRules& rules = parts.decoder;
  if (part.is_null()) rules = {.joins_with_spaces = true, .strip_spaces = 1};
  bool fused = false;  // the tokens have become one string, so a step no longer acts on each
  for (const Json* step : steps_of(part, "decoders")) {
    const std::string type = text_field(*step, "type");
    const bool is_first = !fused && rules.space_mark.empty() && !rules.byte_fallback;
    if (type == "ByteLevel" && is_first) {
      rules.spelled_bytes = fused = true;
    } else if (type == "Metaspace" && is_first) {
      const MarkSpaces marks = metaspace_of(*step);
      rules.space_mark = marks.mark;
      rules.first_token_loses_spaces = marks.prefix != MarkSpaces::Prefix::kNever;
    } else if (type == "Replace" && is_first && text_field(*step, "content") == " " &&
               step->at("pattern").contains("String")) {
      rules.space_mark = text_field(step->at("pattern"), "String");
    } else if (type == "ByteFallback" && !fused) {
      rules.byte_fallback = true;
    } else if (type == "Fuse") {
      fused = true;
    } else if (type == "Strip" && fused && text_field(*step, "content") == " " && step->at("stop") == 0 &&
               step->at("start").is_number_unsigned()) {
      rules.strip_spaces += static_cast<int>(std::min<uint64_t>(step->at("start").get<uint64_t>(), 1'000'000));
    } else {
      refuse_part("decoder step", dump_json(*step));
    }
  }
}

void read_added_tokens(const Json& part, TokenizerParts& parts) {
  for (const Json& entry : part) {
    const Token id =
        has_field(entry, "id") && entry["id"].is_number_integer() ? entry["id"].get<Token>() : kAbsentToken;
    parts.added_tokens.push_back({text_field(entry, "content"), id, flag_field(entry, "special"),
                                  flag_field(entry, "normalized"), flag_field(entry, "single_word"),
                                  flag_field(entry, "lstrip"), flag_field(entry, "rstrip")});
  }
}

// As transformers does once it has loaded tokenizer.json.
void add_declared_tokens(const DeclaredTokens& declared, std::vector<AddedToken>& tokens) {
  std::unordered_map<std::string, size_t> index_of;
  std::set<Token> taken_ids;
  for (size_t index = 0; index < tokens.size(); ++index) {
    index_of[tokens[index].text] = index;
    taken_ids.insert(tokens[index].token);
  }
  const auto add = [&](const AddedToken& token, bool overrides) {
    const auto [place, is_new] = index_of.emplace(token.text, tokens.size());
    if (is_new) tokens.push_back(token);
    if (overrides) tokens[place->second] = token;
  };
  for (const AddedToken& token : declared.numbered) {
    if (declared.overrides_flags || !taken_ids.contains(token.token)) add(token, declared.overrides_flags);
  }
  for (const AddedToken& token : declared.special) add(token, false);
}

// The tokenizers library numbers added tokens in order, whatever ids the files give, and models are trained through it.
void number_added_tokens(const TokenTable& vocabulary, std::vector<AddedToken>& tokens) {
  std::erase_if(tokens, [](const AddedToken& token) { return token.text.empty(); });
  TokenTable beyond_model;
  Token next = vocabulary.count();
  for (AddedToken& added : tokens) {
    added.token = std::max(vocabulary.find(added.text), beyond_model.find(added.text));
    if (added.token == kAbsentToken) beyond_model.add(added.text, added.token = next);
    next = std::max(next, added.token + 1);
  }
}

void read_model_options(const Json& options, TokenizerParts& parts) {
  BpeModel& model = parts.model;
  if (has_field(options, "dropout") && options["dropout"] != 0) refuse_part("dropout", dump_json(options["dropout"]));
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (has_field(options, key) && !text_field(options, key).empty()) refuse_part(key, text_field(options, key));
  }
  if (has_field(options, "unk_token")) model.unknown = model.vocabulary.find(text_field(options, "unk_token"));
  model.fuse_unknown = flag_field(options, "fuse_unk");
  model.byte_fallback = flag_field(options, "byte_fallback");
  model.ignore_merges = flag_field(options, "ignore_merges");
}

// A merge is "left right" or ["left", "right"].
std::vector<Merge> read_merges(ondemand::array list, const TokenTable& vocabulary) {
  std::vector<Merge> merges;
  std::string joined;
  for (ondemand::value entry : list) {
    std::string_view left, right;
    if (entry.type() == ondemand::json_type::array) {
      int count = 0;
      for (const std::string_view half : entry.get_array()) (count++ == 0 ? left : right) = half;
      if (count != 2) fail(ErrorKind::kInput, "merge {} has {} parts, not two", merges.size(), count);
    } else {
      const std::string_view both = entry.get_string();
      if (both.starts_with("#version")) continue;
      left = both.substr(0, both.find(' '));
      right = both.substr(std::min(left.size() + 1, both.size()));
    }
    const Merge merge = {vocabulary.find(left), vocabulary.find(right),
                         vocabulary.find(joined.assign(left).append(right)), static_cast<int32_t>(merges.size())};
    if (std::min({merge.left, merge.right, merge.result}) == kAbsentToken) {
      fail(ErrorKind::kInput, "the merge of \"{}\" and \"{}\" uses a token that is not in the vocabulary",
           left.substr(0, 80), right.substr(0, 80));
    }
    merges.push_back(merge);
  }
  return merges;
}

Json small_member(ondemand::value value, std::string_view key) {
  return parse_python_json(simdjson::to_json_string(value).value(), key);
}

// Reads the two large members of "model" in place, and gives the others.
Json read_model(ondemand::object object, TokenTable& vocabulary, std::vector<Merge>& merges) {
  Json options = Json::object();
  bool has_merges = false;
  for (ondemand::field member : object) {
    const std::string_view key = member.unescaped_key();
    if (key == "vocab" && member.value().type() == ondemand::json_type::object) {
      for (ondemand::field token : member.value().get_object()) {
        const std::string_view name = token.unescaped_key();
        vocabulary.add(name, static_cast<int64_t>(std::min<uint64_t>(token.value().get_uint64(), INT64_MAX)));
      }
    } else if (key == "merges") {
      has_merges = true;
    } else if (key != "vocab" && options.size() <= kMaxTokenizerSteps) {
      options[std::string(key)] = small_member(member.value(), key);
    }
  }
  if (has_field(options, "type") && options["type"] != "BPE") refuse_part("model", dump_json(options["type"]));
  if (!has_merges || vocabulary.count() == 0) fail(ErrorKind::kInput, R"(the model lacks "vocab" or "merges")");
  // The merges may come before the vocabulary that they need.
  object.reset().value();
  merges = read_merges(object["merges"], vocabulary);
  return options;
}

}  // namespace

TokenizerParts parse_tokenizer_parts(std::string json, const DeclaredTokens& declared) {
  refuse_lfs_pointer(json, "this");
  if (const size_t valid = valid_utf8_prefix(json); valid != json.size()) {
    fail(ErrorKind::kInput, "not UTF-8 at byte {}; download the file again", valid);
  }
  using Reader = void (*)(const Json&, TokenizerParts&);
  const std::map<std::string_view, Reader> readers = {
      {"model", read_model_options},           {"added_tokens", read_added_tokens},   {"normalizer", read_normalizer},
      {"post_processor", read_post_processor}, {"pre_tokenizer", read_pre_tokenizer}, {"decoder", read_decoder}};

  TokenizerParts parts;
  Json members = Json::object();
  std::vector<Merge> merges;
  try {
    if (json.starts_with("\xEF\xBB\xBF")) json.erase(0, 3);
    json.reserve(json.size() + simdjson::SIMDJSON_PADDING);
    ondemand::parser parser;
    ondemand::document document = parser.iterate(json.data(), json.size(), json.capacity());
    for (ondemand::field member : document.get_object()) {
      const std::string key(member.unescaped_key().value());
      if (!readers.contains(key)) continue;
      members[key] = key == "model" ? read_model(member.value(), parts.model.vocabulary, merges)
                                    : small_member(member.value(), key);
    }
  } catch (const simdjson::simdjson_error& error) {
    fail(ErrorKind::kInput, "not valid JSON ({}); download the file again", error.what());
  }
  if (!members.contains("model")) fail(ErrorKind::kInput, "\"model\" is missing; this is not a tokenizer");
  // With the text and the parser gone, the table does not add to the peak of memory.
  std::string().swap(json);
  parts.model.merges = MergeTable(merges);

  for (const auto& [key, read] : readers) {
    try {
      read(members[std::string(key)], parts);
    } catch (const Json::exception& error) {
      const std::string_view reason = error.what();
      fail(ErrorKind::kInput, "\"{}\" is malformed: {}", key, reason.substr(reason.find("] ") + 2, 200));
    }
  }
  add_declared_tokens(declared, parts.added_tokens);
  number_added_tokens(parts.model.vocabulary, parts.added_tokens);
  return parts;
}

}  // namespace bitsmith
