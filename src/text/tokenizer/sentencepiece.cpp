#include "text/tokenizer/sentencepiece.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <protozero/pbf_reader.hpp>
#include <unordered_map>

#include "base/error.h"
#include "base/file.h"
#include "base/utf8.h"

namespace bitsmith {

namespace {

constexpr const char* kSpaceMark = "\xE2\x96\x81";
constexpr size_t kMaxPieceBytes = 1024;

// The parts of sentencepiece_model.proto that matter here, with its numbers and defaults.
struct Piece {
  enum Type { kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4 };
  std::string text;
  float score = 0;
  int type = kNormal;
};

struct PieceModel {
  std::vector<Piece> pieces;
  bool is_bpe = false, byte_fallback = false;
  bool has_charsmap = false, add_dummy_prefix = true, remove_extra_whitespaces = true, escape_whitespaces = true;
};

constexpr uint32_t number_field(uint32_t tag) { return protozero::tag_and_type(tag, protozero::pbf_wire_type::varint); }
constexpr uint32_t bytes_field(uint32_t tag) {
  return protozero::tag_and_type(tag, protozero::pbf_wire_type::length_delimited);
}

Piece read_piece(protozero::pbf_reader message) {
  Piece piece;
  while (message.next()) {
    switch (message.tag_and_type()) {
      case bytes_field(1): piece.text = message.get_string(); break;
      case protozero::tag_and_type(2, protozero::pbf_wire_type::fixed32): piece.score = message.get_float(); break;
      case number_field(3): piece.type = message.get_enum(); break;
      default: message.skip();
    }
  }
  if (piece.text.empty() || piece.text.size() > kMaxPieceBytes || valid_utf8_prefix(piece.text) != piece.text.size() ||
      std::isnan(piece.score)) {
    throw protozero::exception();
  }
  return piece;
}

void read_trainer_spec(protozero::pbf_reader message, PieceModel& model) {
  while (message.next()) {
    switch (message.tag_and_type()) {
      case number_field(3): model.is_bpe = message.get_enum() == 2; break;
      case number_field(35): model.byte_fallback = message.get_uint64() != 0; break;
      default: message.skip();
    }
  }
}

void read_normalizer_spec(protozero::pbf_reader message, PieceModel& model) {
  while (message.next()) {
    switch (message.tag_and_type()) {
      case bytes_field(2): model.has_charsmap = !message.get_view().empty(); break;
      case number_field(3): model.add_dummy_prefix = message.get_uint64() != 0; break;
      case number_field(4): model.remove_extra_whitespaces = message.get_uint64() != 0; break;
      case number_field(5): model.escape_whitespaces = message.get_uint64() != 0; break;
      default: message.skip();
    }
  }
}

PieceModel read_piece_model(std::string_view proto) {
  refuse_lfs_pointer(proto, "this");
  PieceModel model;
  try {
    for (protozero::pbf_reader message(proto.data(), proto.size()); message.next();) {
      switch (message.tag_and_type()) {
        case bytes_field(1): model.pieces.push_back(read_piece(message.get_message())); break;
        case bytes_field(2): read_trainer_spec(message.get_message(), model); break;
        case bytes_field(3): read_normalizer_spec(message.get_message(), model); break;
        default: message.skip();
      }
    }
  } catch (const protozero::exception&) {
    model.pieces.clear();
  }
  if (model.pieces.empty()) {
    fail(ErrorKind::kInput,
         "this is not a whole SentencePiece model; fetch it again, or add the model's tokenizer.json");
  }
  if (!model.is_bpe)
    fail(ErrorKind::kInput, "only SentencePiece's BPE models are read, and this is another kind, such as Unigram");
  return model;
}

// transformers has a class each for Llama's and Gemma's tokenizers, which ignore most of what the file says. For some
// model types it overrules the class that the config names, and goes by the file.
enum class Conversion { kLlama, kGemma, kByFile };

Conversion choose_conversion(const SentencePieceContext& context) {
  const auto starts_with = [](const Json& object, const char* key, std::initializer_list<std::string_view> starts) {
    const std::string text = object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
    return std::ranges::any_of(starts, [&](std::string_view start) { return text.starts_with(start); });
  };
  if (starts_with(context.model_config, "model_type", {"mistral", "ministral", "mixtral", "phi3", "granite"}))
    return Conversion::kByFile;
  if (starts_with(context.settings, "tokenizer_class", {"LlamaTokenizer", "CodeLlamaTokenizer"}))
    return Conversion::kLlama;
  if (starts_with(context.settings, "tokenizer_class", {"GemmaTokenizer"})) return Conversion::kGemma;
  const bool is_gemma =
      !context.settings.contains("tokenizer_class") && starts_with(context.model_config, "model_type", {"gemma"});
  return is_gemma ? Conversion::kGemma : Conversion::kByFile;
}

SortedJson replace_step(const char* kind, const std::string& pattern, const std::string& content) {
  return {{"type", "Replace"}, {"pattern", {{kind, pattern}}}, {"content", content}};
}

SortedJson sequence_of(const char* key, const std::vector<SortedJson>& steps) {
  return steps.empty() ? SortedJson() : SortedJson{{"type", "Sequence"}, {key, steps}};
}

class PieceConverter {
 public:
  PieceConverter(std::string_view proto, const SentencePieceContext& context)
      : model_(read_piece_model(proto)), context_(context), conversion_(choose_conversion(context)) {
    for (Token id = 0; const Piece& piece : model_.pieces) ids_[piece.text] = id++;
    if (by_file()) rename_pieces();
    add_tokens();
  }

  std::string json() const {
    SortedJson file = {{"version", "1.0"}, {"truncation", nullptr}, {"padding", nullptr}};
    for (const auto& [id, token] : added_) file["added_tokens"].push_back(added_token_entry(token, id));
    file["normalizer"] = sequence_of("normalizers", normalizers());
    file["pre_tokenizer"] = sequence_of("pretokenizers", pre_tokenizers());
    file["post_processor"] = post_processor();
    file["decoder"] = sequence_of("decoders", decoders());
    const auto unknown = std::ranges::find(model_.pieces, Piece::kUnknown, &Piece::type);
    file["model"] = {
        {"type", "BPE"},
        {"fuse_unk", true},
        {"byte_fallback", model_.byte_fallback || !by_file()},
        {"unk_token", conversion_ == Conversion::kLlama || unknown == model_.pieces.end() ? SortedJson()
                                                                                          : SortedJson(unknown->text)},
        {"ignore_merges", by_file() && !user_pattern().empty()}};
    file["model"]["vocab"] = ids_;
    file["model"]["merges"] = merges();
    return file.dump();
  }

 private:
  bool by_file() const { return conversion_ == Conversion::kByFile; }

  bool setting(const char* key, bool fallback) const {
    return context_.settings.contains(key) && context_.settings[key].is_boolean() ? context_.settings[key].get<bool>()
                                                                                  : fallback;
  }

  bool adds_space() const {
    return by_file() ? model_.add_dummy_prefix : conversion_ == Conversion::kLlama && setting("add_prefix_space", true);
  }

  // Whether the text after a marker gets a space too.
  bool is_legacy() const { return setting("legacy", by_file()); }

  // A fine-tune may have given a spare piece a new name.
  void rename_pieces() {
    for (const AddedToken& token : context_.tokens.declared_tokens.numbered) {
      if (token.token >= std::ssize(model_.pieces) || token.text.empty() || ids_.contains(token.text)) continue;
      ids_.erase(std::exchange(model_.pieces[token.token].text, token.text));
      ids_[token.text] = token.token;
    }
  }

  // Swift reads only tokenizer.json, so those that the configs declare go in too.
  void add_tokens() {
    std::unordered_map<std::string, Token> new_ids;
    const auto add = [&](AddedToken token) {
      if (token.text.empty()) return;
      if (by_file() && model_.add_dummy_prefix) token.normalized = false;
      const auto next = static_cast<Token>(ids_.size() + new_ids.size());
      const auto known = ids_.find(token.text);
      added_.try_emplace(known != ids_.end() ? known->second : new_ids.try_emplace(token.text, next).first->second,
                         token);
    };
    std::ranges::for_each(context_.tokens.declared_tokens.numbered, add);
    std::ranges::for_each(context_.tokens.declared_tokens.special, add);
    for (const Piece& piece : model_.pieces) {
      const bool special = piece.type == Piece::kUnknown || piece.type == Piece::kControl;
      if (special || (piece.type == Piece::kUserDefined && !by_file())) add({piece.text, kAbsentToken, special});
    }
  }

  // Every way to join two pieces into a third, the best first.
  SortedJson merges() const {
    struct Candidate {
      std::tuple<float, Token, size_t> rank;
      std::string_view left, right;
    };
    const auto is_usable = [&](std::string_view text) {
      const auto found = ids_.find(std::string(text));
      return found != ids_.end() && (!by_file() || model_.pieces[found->second].type == Piece::kNormal);
    };
    std::vector<Candidate> candidates;
    for (const auto& [whole, id] : ids_) {
      if (!is_usable(whole)) continue;
      for (size_t cut = 1; cut < whole.size(); ++cut) {
        const std::string_view left = std::string_view(whole).substr(0, cut),
                               right = std::string_view(whole).substr(cut);
        if (is_usable(left) && is_usable(right))
          candidates.push_back({{by_file() ? -model_.pieces[id].score : 0, id, cut}, left, right});
      }
    }
    std::ranges::sort(candidates, {}, &Candidate::rank);
    SortedJson list = SortedJson::array();
    for (const Candidate& each : candidates) list.push_back(SortedJson::array({each.left, each.right}));
    return list;
  }

  // Matches any user-defined piece, the longest first.
  std::string user_pattern() const {
    std::vector<std::string_view> texts;
    for (const Piece& piece : model_.pieces) {
      if (piece.type == Piece::kUserDefined) texts.push_back(piece.text);
    }
    std::ranges::stable_sort(texts, std::greater(), [](std::string_view text) { return text.size(); });
    std::string pattern;
    for (const std::string_view text : texts) {
      if (!pattern.empty()) pattern += '|';
      for (const char letter : text) {
        if (std::string_view(R"(\^$.|?*+()[]{})").find(letter) != std::string_view::npos) pattern += '\\';
        pattern += letter;
      }
    }
    return pattern;
  }

  std::vector<SortedJson> normalizers() const {
    if (conversion_ == Conversion::kLlama) return {};
    std::vector<SortedJson> steps;
    if (by_file() && model_.has_charsmap) {
      fail(ErrorKind::kInput, "its table of normalizations (precompiled_charsmap) is not supported");
    }
    if (by_file() && model_.remove_extra_whitespaces) {
      steps.push_back(replace_step("Regex", R"(\A +| +\z)", ""));
      steps.push_back(replace_step("Regex", " {2,}", " "));
    }
    if (!by_file() || model_.escape_whitespaces) steps.push_back(replace_step("String", " ", kSpaceMark));
    if (adds_space() && is_legacy()) {
      steps.push_back(replace_step("Regex", fmt::format(R"(\A{})", kSpaceMark), fmt::format("{0}{0}", kSpaceMark)));
    }
    return steps;
  }

  std::vector<SortedJson> pre_tokenizers() const {
    std::vector<SortedJson> steps;
    if (adds_space() || conversion_ == Conversion::kLlama) {
      const char* scheme = !adds_space() ? "never" : is_legacy() ? "always" : "first";
      steps.push_back(
          {{"type", "Metaspace"}, {"replacement", kSpaceMark}, {"prepend_scheme", scheme}, {"split", false}});
    }
    if (const std::string pattern = by_file() ? user_pattern() : ""; !pattern.empty()) {
      steps.push_back(
          {{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}, {"invert", false}});
    }
    return steps;
  }

  std::vector<SortedJson> decoders() const {
    std::vector<SortedJson> steps = {
        replace_step("String", kSpaceMark, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}};
    if (adds_space()) steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
    return steps;
  }

  SortedJson post_processor() const {
    SortedJson processor = {{"type", "TemplateProcessing"}, {"special_tokens", SortedJson::object()}};
    const auto add_marker = [&](SortedJson& items, const char* wanted, const char* key, const char* usual, int part) {
      const auto named = context_.tokens.named_tokens.find(key);
      const std::string text = named != context_.tokens.named_tokens.end() ? named->second : usual;
      const auto token = std::ranges::find(added_, text, [](const auto& entry) { return entry.second.text; });
      if (!setting(wanted, false) || token == added_.end()) return;
      items.push_back({{"SpecialToken", {{"id", text}, {"type_id", part}}}});
      processor["special_tokens"][text] = {{"id", text}, {"ids", {token->first}}, {"tokens", {text}}};
    };
    const bool is_gemma = conversion_ == Conversion::kGemma;
    SortedJson items;
    for (int part = 0; part < 2; ++part) {
      add_marker(items, "add_bos_token", "bos_token", is_gemma ? "<bos>" : "<s>", part);
      items.push_back({{"Sequence", {{"id", part == 0 ? "A" : "B"}, {"type_id", part}}}});
      add_marker(items, "add_eos_token", "eos_token", is_gemma ? "<eos>" : "</s>", part);
      processor[part == 0 ? "single" : "pair"] = items;
    }
    return processor;
  }

  PieceModel model_;
  const SentencePieceContext& context_;
  Conversion conversion_;
  std::unordered_map<std::string, Token> ids_;
  std::map<Token, AddedToken> added_;
};

}  // namespace

std::string convert_sentencepiece(std::string_view proto, const SentencePieceContext& context) {
  return PieceConverter(proto, context).json();
}

}  // namespace bitsmith
