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

inline constexpr int64_t kMaxTextFileBytes = 1'000'000'000;
inline constexpr int64_t kAllTokens = std::numeric_limits<int64_t>::max();

// So that a mistyped name is found before any long work.
void check_text_files_exist(std::span<const std::string> paths);
// A UTF-8 file without its byte-order mark and with LF for CRLF.
std::string read_text_file(const fs::path& path);
// Calls visit(line, "FILE, line N") for each line that is not blank, until it returns false.
void for_each_line(std::string_view text, const fs::path& path,
                   FunctionRef<bool(std::string_view, const std::string&)> visit);
// Calls visit(record, where) for each line, or each element if the file is one JSON array, until it returns false.
void for_each_record(const fs::path& path, FunctionRef<bool(const Json&, const std::string&)> visit);
// .jsonl, .ndjson or .json, in any letter case.
bool is_json_lines(const fs::path& path);

// Turns text files into a model's tokens. No special token is added; markers in the text become one token each.
// A record of a .jsonl file is a text or a chat, in one of the layouts of record_layout.h. Other files are plain text.
class TextReader {
 public:
  // Reads the tokenizer now, and the chat template when a chat first needs it.
  explicit TextReader(const fs::path& model_folder);

  const Tokenizer& tokenizer() const { return tokenizer_; }

  // The first `max_tokens` of the file tokenized whole. Records follow each other; a blank line ends a text record.
  Sequence read_whole(const fs::path& path, int64_t max_tokens = kAllTokens);
  // One sequence for each record, or one for a plain file, until there are `max_tokens` in all.
  std::vector<Sequence> read_documents(const fs::path& path, int64_t max_tokens = kAllTokens);
  // A user's turn, ready for the reply. Without a template, the text and a blank line.
  Sequence encode_prompt(std::string_view request);

 private:
  const std::optional<ChatTemplate>& chat_template();
  // A chat through the template, or a text with `text_ending` after it.
  std::string render(const Json& record, const std::string& where, std::string_view text_ending);
  Sequence encode_start(std::string_view text, int64_t max_tokens) const;

  fs::path folder_;
  Tokenizer tokenizer_;
  std::optional<ChatTemplate> template_;
  bool template_loaded_ = false, warned_of_no_template_ = false;
};

// A tokenizer may give ids for which the model has no row. That is an error that names `model_name`.
void check_token_range(std::span<const Token> tokens, const ModelConfig& config, std::string_view model_name);

// Consecutive windows of `length` tokens. A last partial one is dropped.
std::vector<Sequence> cut_windows(std::span<const Token> tokens, int64_t length);

}  // namespace bitsmith
