#include "text/tokenizer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/detokenizer.h"
#include "text/guard.h"
#include "text/tokenizer/state.h"
#include "text/tokenizer_config.h"
#include "text/vocabulary_file.h"

namespace bitsmith {

namespace {

std::string bytes_of_name(const DecoderRules& rules, std::string_view name) {
  if (rules.joins_with_spaces) return " " + std::string(name);
  if (rules.spelled_bytes) {
    std::optional<std::string> bytes = unspell_bytes(name);
    return bytes ? std::move(*bytes) : std::string(name);
  }
  if (rules.byte_fallback && name.size() == 6 && name.starts_with("<0x") && name.ends_with('>')) {
    if (const auto byte = parse_integer<unsigned char>(name.substr(3, 2), 16)) return {static_cast<char>(*byte)};
  }
  return rules.space_mark.empty() ? std::string(name) : replaced(name, rules.space_mark, " ");
}

}  // namespace

Tokenizer::State::State(std::string json, std::string_view name, const DeclaredTokens& declared) try
    : parts(parse_tokenizer_parts(std::move(json), declared)) {
  const TokenTable& vocabulary = parts.model.vocabulary;
  for (Token token = 0; token < vocabulary.names().size(); ++token) {
    const std::string_view token_name = vocabulary.names()[token];
    if (!token_name.empty()) bytes.set(token, bytes_of_name(parts.decoder, token_name));
  }
  for (AddedToken token : parts.added_tokens) {
    if (vocabulary.find(token.text) == kAbsentToken && added.find(token.text) == kAbsentToken) {
      added.add(token.text, token.token);
    }
    if (token.normalized) token.text = normalize(parts.normalizer, token.text);
    (token.normalized ? normalized_finder : raw_finder).add(token);
    bytes.set(token.token, bytes_of_name(parts.decoder, token.text));
    special.resize(bytes.size());
    special[token.token] = token.special;
  }
  for (const auto* frame : {&parts.prefix, &parts.suffix}) {
    for (const Token token : *frame) {
      if (bytes[token].empty()) fail(ErrorKind::kInput, "the post_processor adds id {}, which is no token", token);
    }
  }
} catch (const Error& error) {
  fail(error.kind(), "{}: {}", name, error.what());
}

Tokenizer Tokenizer::parse(std::string_view json, std::string_view name) {
  return Tokenizer(std::make_shared<State>(std::string(json), name, DeclaredTokens{}));
}

Tokenizer Tokenizer::load(const fs::path& folder, const std::optional<ChatTemplate>& chat_template) {
  TokenizerConfig config = read_tokenizer_config(folder);
  const auto state =
      std::make_shared<State>(read_tokenizer_json(folder), vocabulary_file(folder).string(), config.declared_tokens);
  Tokenizer tokenizer(state);
  const Json named_tokens = config.named_tokens;
  state->named_tokens = config.named_tokens;
  std::optional<ChatTemplate> used = chat_template;
  if (!used && config.chat_templates.contains("default"))
    used.emplace(config.chat_templates["default"], config.template_file, &named_tokens);
  state->boundaries = decide_boundary_tokens(folder, config, tokenizer, used ? &*used : nullptr);
  return tokenizer;
}

Tokenizer Tokenizer::limited_to(int rows) const {
  Tokenizer limited = *this;
  limited.rows_ = rows;
  return limited;
}

std::vector<Token> Tokenizer::encode_text(std::string_view text, AddSpecial add, bool guarded) const {
  if (std::ssize(text) > kMaxEncodeBytes) {
    fail(ErrorKind::kInput, "a text of {} bytes is past the limit of {}; split it", text.size(), kMaxEncodeBytes);
  }
  if (const size_t valid = valid_utf8_prefix(text); valid != text.size()) {
    fail(ErrorKind::kInput, "the text is not UTF-8 at byte {}; save it as UTF-8", valid);
  }
  const TokenizerParts& parts = state_->parts;
  std::vector<Token> tokens;
  WordEncoder encoder(parts.model);

  const auto add_word = [&](std::string_view word) { encoder.encode(word, tokens); };
  // A marker may be in the model's own vocabulary too, where merges could reach it.
  const auto add_plain_word = [&](std::string_view word) {
    const size_t first = tokens.size();
    add_word(word);
    if (std::none_of(tokens.begin() + first, tokens.end(), [&](Token token) { return is_special(token); })) return;
    tokens.resize(first);
    for (size_t start = 0, end = 0; end < word.size(); start = end) {
      next_character(word, end);
      add_word(word.substr(start, end - start));
    }
  };
  const auto add_token = [&](Token token) {
    if (token < rows_ || is_stop(token)) return tokens.push_back(token);
    each_word(parts.pre_tokenizer, normalize(parts.normalizer, token_bytes(token)), false, add_plain_word);
  };
  const auto add_raw_text = [&](std::string_view raw) {
    const std::string normalized = normalize(parts.normalizer, raw);
    const auto add_piece = [&](std::string_view piece) {
      const bool at_start = raw.data() == text.data() && piece.data() == normalized.data();
      if (guarded && piece.find(kGuard) != std::string_view::npos) {
        each_word(parts.pre_tokenizer, remove_guards(piece), at_start, add_plain_word);
      } else {
        each_word(parts.pre_tokenizer, piece, at_start, add_word);
      }
    };
    state_->normalized_finder.split(normalized, add_piece, add_token);
  };
  state_->raw_finder.split(text, add_raw_text, add_token);
  if (add == AddSpecial::kNo) return tokens;
  std::span<const Token> opening = prefix();
  if (const std::optional<Token>& begin = state_->boundaries.begin;
      add == AddSpecial::kYes && opening.empty() && begin) {
    opening = {&*begin, 1};
  }
  if (add == AddSpecial::kAlways || std::ranges::mismatch(opening, tokens).in1 != opening.end()) {
    tokens.insert(tokens.begin(), opening.begin(), opening.end());
  }
  tokens.insert(tokens.end(), parts.suffix.begin(), parts.suffix.end());
  return tokens;
}

std::vector<Token> Tokenizer::encode(std::string_view text, AddSpecial add) const {
  return encode_text(text, add, false);
}

std::vector<Token> Tokenizer::encode_guarded(std::string_view text, AddSpecial add) const {
  return encode_text(text, add, true);
}

std::string Tokenizer::decode(std::span<const Token> tokens, SkipSpecial skip) const {
  Detokenizer detokenizer(*this, skip);
  std::string text;
  for (const Token token : tokens) text += detokenizer.add(token);
  return text + detokenizer.finish();
}

int Tokenizer::size() const { return state_->bytes.size(); }

int Tokenizer::model_size() const { return state_->parts.model.vocabulary.count(); }

bool Tokenizer::has_text(Token token) const { return !token_bytes(token).empty(); }

std::string_view Tokenizer::token_bytes(Token token) const { return state_->bytes[token]; }

std::string_view Tokenizer::token_name(Token token) const {
  const std::string_view added = state_->added.names()[token];
  return added.empty() ? state_->parts.model.vocabulary.names()[token] : added;
}

std::optional<Token> Tokenizer::find_token(std::string_view name) const {
  const Token token = std::max(state_->added.find(name), state_->parts.model.vocabulary.find(name));
  return has_text(token) ? std::optional(token) : std::nullopt;
}

bool Tokenizer::is_special(Token token) const {
  return token >= 0 && token < std::ssize(state_->special) && state_->special[token];
}

bool Tokenizer::is_added(Token token) const {
  return std::ranges::count(state_->parts.added_tokens, token, &AddedToken::token) > 0;
}

std::vector<Token> Tokenizer::control_tokens(std::string_view template_source) const {
  std::vector<Token> tokens;
  for (const AddedToken& added : state_->parts.added_tokens) {
    if (added.special || is_stop(added.token)) tokens.push_back(added.token);
  }
  const std::string source = repair_utf8(template_source);
  for (const AddedTokenFinder* finder : {&state_->raw_finder, &state_->normalized_finder}) {
    finder->split(source, [](std::string_view) {}, [&](Token token) { tokens.push_back(token); });
  }
  return tokens;
}

std::optional<Token> Tokenizer::named_token(const std::string& key) const {
  const auto found = state_->named_tokens.find(key);
  return found == state_->named_tokens.end() ? std::nullopt : find_token(found->second);
}

std::span<const Token> Tokenizer::prefix() const { return state_->parts.prefix; }

std::optional<Token> Tokenizer::begin_token() const { return state_->boundaries.begin; }

std::span<const Token> Tokenizer::stop_tokens() const { return state_->boundaries.stops; }

bool Tokenizer::is_stop(Token token) const { return std::ranges::binary_search(stop_tokens(), token); }

std::string Tokenizer::fingerprint() const {
  Sha256 hash;
  for (Token token = 0; token < size(); ++token) {
    const std::string_view name = token_name(token);
    hash.add(std::to_string(name.size()) + ":").add(name);
  }
  return hash.finish();
}

}  // namespace bitsmith
