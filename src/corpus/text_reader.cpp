#include "corpus/text_reader.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "corpus/record_layout.h"
#include "text/utf8.h"

namespace bitsmith {

namespace {

std::string plain_chat(const Json& messages) {
  std::string text;
  for (const Json& message : normalize_messages(messages)) text += message.value("content", "") + "\n";
  return text + "\n";
}

}  // namespace

void check_text_files_exist(std::span<const std::string> paths) {
  for (const std::string& path : paths) {
    if (!fs::exists(path)) fail(ErrorKind::kInput, "{} does not exist; give a .txt or .jsonl file", path);
    if (fs::is_directory(path)) fail(ErrorKind::kInput, "{} is a folder; name the files in it", path);
  }
}

std::string read_text_file(const fs::path& path) {
  std::string text = read_file(path, kMaxTextFileBytes);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  const size_t valid = std::min(valid_utf8_prefix(text), text.find('\0'));
  if (valid < text.size()) {
    fail(ErrorKind::kInput, "{}, line {}: this is not UTF-8 text; save the file as UTF-8", path.string(),
         1 + std::ranges::count(std::string_view(text).substr(0, valid), '\n'));
  }
  size_t kept = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i];
  }
  text.resize(kept);
  return text;
}

void for_each_line(std::string_view text, const fs::path& path,
                   FunctionRef<bool(std::string_view, const std::string&)> visit) {
  for (int64_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (line.find_first_not_of(" \t") == std::string_view::npos) continue;
    if (!visit(line, fmt::format("{}, line {}", path.string(), number))) return;
  }
}

void for_each_record(const fs::path& path, FunctionRef<bool(const Json&, const std::string&)> visit) {
  const std::string text = read_text_file(path);
  const size_t start = text.find_first_not_of(" \t\n");
  if (start == std::string::npos || text[start] != '[') {
    for_each_line(text, path, [&](std::string_view line, const std::string& where) {
      return visit(parse_json(line, where), where);
    });
    return;
  }
  int64_t number = 0;
  for (const Json& record : parse_json(text, path.string())) {
    if (!visit(record, fmt::format("{}, record {}", path.string(), ++number))) return;
  }
}

bool is_json_lines(const fs::path& path) {
  std::string extension = path.extension().string();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

TextReader::TextReader(const fs::path& model_folder)
    : folder_(model_folder), tokenizer_(Tokenizer::load(model_folder)) {}

const std::optional<ChatTemplate>& TextReader::chat_template() {
  if (!template_loaded_) template_ = ChatTemplate::load(folder_);
  template_loaded_ = true;
  return template_;
}

std::string TextReader::render(const Json& record, const std::string& where, std::string_view text_ending) {
  const Json standard = standard_record(record, where);
  if (standard.contains("text")) return standard["text"].get<std::string>().append(text_ending);
  const auto& chat = chat_template();
  if (!chat && !std::exchange(warned_of_no_template_, true)) {
    warn("{} has no chat template, so chats are read as plain text", folder_.string());
  }
  const Json& messages = standard["messages"];
  try {
    if (!chat) return plain_chat(messages);
    const bool answered = messages.back().contains("role") && messages.back()["role"] == "assistant";
    return chat->render(messages, {.tools = standard.contains("tools") ? &standard["tools"] : nullptr,
                                   .add_generation_prompt = !answered});
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", where, error.what());
  }
}

Sequence TextReader::encode_start(std::string_view text, int64_t max_tokens) const {
  // A cut changes only the tokens just before it, so a long text need not be read to its end.
  constexpr int64_t kSpareTokens = 1024;
  for (size_t bytes = size_t{1} << 16;; bytes *= 4) {
    std::string_view start = text.substr(0, max_tokens < std::ssize(text) ? bytes : text.size());
    start.remove_suffix(incomplete_utf8_suffix(start));
    Sequence tokens = tokenizer_.encode(start);
    if (start.size() == text.size() || std::ssize(tokens) - kSpareTokens >= max_tokens) {
      tokens.resize(std::min<int64_t>(std::ssize(tokens), max_tokens));
      return tokens;
    }
  }
}

Sequence TextReader::read_whole(const fs::path& path, int64_t max_tokens) {
  if (!is_json_lines(path)) return encode_start(read_text_file(path), max_tokens);
  constexpr int64_t kAmpleBytesPerToken = 256;
  std::string text;
  for_each_record(path, [&](const Json& record, const std::string& where) {
    text += render(record, where, "\n\n");
    return std::ssize(text) / kAmpleBytesPerToken < max_tokens;
  });
  return encode_start(text, max_tokens);
}

std::vector<Sequence> TextReader::read_documents(const fs::path& path, int64_t max_tokens) {
  std::vector<Sequence> documents;
  const auto add = [&](std::string_view text) {
    Sequence tokens = encode_start(text, max_tokens);
    max_tokens -= std::ssize(tokens);
    if (!tokens.empty()) documents.push_back(std::move(tokens));
    return max_tokens > 0;
  };
  if (is_json_lines(path)) {
    for_each_record(path, [&](const Json& record, const std::string& where) { return add(render(record, where, "")); });
  } else {
    add(read_text_file(path));
  }
  return documents;
}

Sequence TextReader::encode_prompt(std::string_view request) {
  const auto& chat = chat_template();
  if (!chat) return tokenizer_.encode(std::string(request) + "\n\n", AddSpecial::kYes);
  return tokenizer_.encode(chat->render(std::vector<ChatMessage>{{"user", std::string(request)}}));
}

void check_token_range(std::span<const Token> tokens, const ModelConfig& config, std::string_view model_name) {
  for (const Token token : tokens) {
    if (token < config.vocab) continue;
    fail(ErrorKind::kInput,
         "the tokenizer of {} gives id {}, but the model has {} tokens; restore its own tokenizer.json", model_name,
         token, config.vocab);
  }
}

std::vector<Sequence> cut_windows(std::span<const Token> tokens, int64_t length) {
  std::vector<Sequence> windows;
  for (; std::ssize(tokens) >= length; tokens = tokens.subspan(length)) {
    windows.emplace_back(tokens.begin(), tokens.begin() + length);
  }
  return windows;
}

}  // namespace bitsmith
