#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/types.h"
#include "text/chat_template.h"

namespace bitsmith {

inline constexpr int kMaxTokenId = 4'000'000;
inline constexpr int64_t kMaxEncodeBytes = 1'000'000'000;

// Whether encode() puts the tokenizer's own frame, such as a begin-of-text token, around the text. Markers written
// in the text, such as <|im_start|>, become one token either way. A rendered chat takes kNo.
enum class AddSpecial {
  kNo,
  kYes,     // with begin_token(); a text that starts with it does not get a second one, as in mlx-lm
  kAlways,  // as in the tokenizers library
};
enum class SkipSpecial { kNo, kYes };

// A BPE tokenizer from tokenizer.json. It never changes: copies share their tables, and any thread may use it.
class Tokenizer {
 public:
  // Reads the folder's vocabulary, and the added, named, begin and stop tokens from the files beside it. A chat
  // template that is given takes the place of the folder's in deciding the last two.
  static Tokenizer load(const std::filesystem::path& folder, const std::optional<ChatTemplate>& chat_template = {});
  // From the text of a tokenizer.json alone. `name` says in an error where it came from.
  static Tokenizer parse(std::string_view json, std::string_view name);

  // Text that is not UTF-8 is an error.
  std::vector<Token> encode(std::string_view text, AddSpecial add = AddSpecial::kNo) const;
  // For a prompt that went through a MarkerGuard: a marker with a guard inside is encoded as ordinary text.
  std::vector<Token> encode_guarded(std::string_view text, AddSpecial add) const;
  // Always valid UTF-8: broken bytes become U+FFFD. Ids without text are left out.
  std::string decode(std::span<const Token> tokens, SkipSpecial skip = SkipSpecial::kNo) const;

  // One more than the largest id. A model's head may have more rows.
  int size() const;
  // Without the added tokens.
  int model_size() const;
  // False for padding rows and any other id that names no token. Those must never be sampled.
  bool has_text(Token token) const;
  // What the token adds in the middle of a text; it may be part of a character. Empty without text.
  std::string_view token_bytes(Token token) const;
  // The token as tokenizer.json spells it: "Ġthe", "<|im_end|>".
  std::string_view token_name(Token token) const;
  std::optional<Token> find_token(std::string_view name) const;
  bool is_special(Token token) const;
  // Whether it is matched whole in a text, as markers are, special or not.
  bool is_added(Token token) const;
  // The special tokens, and the other added tokens that stand in this template. Some may be repeated.
  std::vector<Token> control_tokens(std::string_view template_source) const;

  // The token that the configs name under a key such as "pad_token".
  std::optional<Token> named_token(const std::string& key) const;
  std::optional<Token> bos_token() const { return named_token("bos_token"); }
  std::optional<Token> eos_token() const { return named_token("eos_token"); }
  // What tokenizer.json itself puts before a text.
  std::span<const Token> prefix() const;
  // These two are the BoundaryTokens.
  std::optional<Token> begin_token() const;
  std::span<const Token> stop_tokens() const;
  bool is_stop(Token token) const;

  // A copy for a model with this many rows of embedding, which encodes the added tokens past them as ordinary text.
  Tokenizer limited_to(int rows) const;

  // SHA-256 over every id and its name. Equal fingerprints mean that ids have the same meaning.
  std::string fingerprint() const;

 private:
  friend class Detokenizer;
  struct State;
  explicit Tokenizer(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  std::vector<Token> encode_text(std::string_view text, AddSpecial add, bool guarded) const;

  std::shared_ptr<const State> state_;
  int rows_ = kMaxTokenId + 1;
};

}  // namespace bitsmith
