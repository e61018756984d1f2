#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "model/layer_sweep.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace bitsmith {

inline constexpr int64_t kAllTokens = std::numeric_limits<int64_t>::max();

// Turns texts and chats into a model's tokens. Markers in the text become one token each.
class TextReader {
 public:
  // Reads the tokenizer now, and the chat template when a chat first needs it.
  // Markers past the model's `vocab` rows, such as Gemma 3 1B's for images, are read as ordinary text.
  explicit TextReader(const fs::path& model_folder, int vocab = kMaxTokenId);

  const Tokenizer& tokenizer() const { return tokenizer_; }
  std::optional<Token> begin_token() const { return tokenizer_.begin_token(); }

  // The first `max_tokens` of the file tokenized whole, with one begin token first. Records follow each other, and a
  // blank line ends a record of text. The rest of the file is not read.
  Sequence read_start(const fs::path& path, int64_t max_tokens = kAllTokens);
  // A chat of record_layout.h through the template. Errors start with `where`.
  std::string render_chat(const Json& chat, const std::string& where);
  // For a chat that must serve every model. What the template refuses or leaves out, be it tools or the last turn's
  // reasoning, is written into the turns as text.
  std::string render_whole_chat(Json chat);
  // A user's turn, ready for the reply. Without a template, the text and a blank line.
  Sequence encode_prompt(std::string_view request);

 private:
  const std::optional<ChatTemplate>& chat_template();

  fs::path folder_;
  Tokenizer tokenizer_;

  std::optional<ChatTemplate> template_;
  bool template_loaded_ = false, warned_of_template_ = false;
};

// A tokenizer may give ids for which the model has no row. That is an error that names `model_name`.
void check_token_range(std::span<const Token> tokens, const ModelConfig& config, std::string_view model_name);

// Consecutive windows of `length` tokens. A last partial one is dropped. As in llama.cpp's perplexity tool, `begin`
// takes the place of each window's first token.
std::vector<Sequence> cut_windows(std::span<const Token> tokens, int64_t length, std::optional<Token> begin = {});

}  // namespace bitsmith
