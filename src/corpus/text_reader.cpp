#include "corpus/text_reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "corpus/documents.h"

namespace bitsmith {

namespace {

// Some templates print today's date. With 1 January 2026 in its place, a build or a score is the same on any day.
constexpr std::time_t kTemplateDate = 1'767'225'600;

std::string plain_chat(const Json& messages) {
  std::string text;
  for (const Json& message : normalize_messages(messages)) text += message.value("content", "") + "\n";
  return text + "\n";
}

// Templates trim and escape a turn and drop the reasoning at its start, but its last word survives all that.
std::string_view last_word(std::string_view text) {
  constexpr std::string_view kSeparators = " \t\r\n\"'\\<>&{}[],:";
  text = text.substr(0, text.find_last_not_of(kSeparators) + 1);
  return text.substr(text.find_last_of(kSeparators) + 1);
}

// Many templates pass over tools, and over roles that they do not know.
std::optional<std::string> dropped_by_template(const Json& chat, std::string_view rendered) {
  size_t from = 0;
  const auto shows = [&](const Json& text) {
    const std::string_view word = text.is_string() ? last_word(text.get_ref<const std::string&>()) : "";
    from = rendered.find(word, from);
    return from != std::string_view::npos || (from = rendered.find(word)) != std::string_view::npos;
  };
  const auto shows_functions = [&](const Json& owner, const char* key) {
    return !owner.contains(key) || std::all_of(owner[key].begin(), owner[key].end(), [&](const Json& item) {
      return !item["function"].contains("name") || shows(item["function"]["name"]);
    });
  };
  if (!shows_functions(chat, "tools")) return "tools";
  for (const Json& message : chat["messages"]) {
    if (!shows(message["content"])) return fmt::format("turns of the role {:.60}", dump_json(message["role"]));
    if (!shows_functions(message, "tool_calls")) return "tool calls";
    for (const char* key : {"reasoning_content", "reasoning", "thinking"}) {
      if (message.contains(key) && !shows(message[key])) return "the reasoning of some turns";
    }
  }
  return std::nullopt;
}

// Only users and the assistant speak, in turn.
Json without_tools(const Json& chat) {
  Json turns = Json::array();
  const auto say = [&](const char* role, const std::string& text) {
    if (turns.empty() || turns.back()["role"] != role) return turns.push_back({{"role", role}, {"content", text}});
    turns.back()["content"].get_ref<std::string&>() += "\n\n" + text;
  };
  if (chat.contains("tools")) say("user", dump_json(chat["tools"]));
  for (const Json& message : chat["messages"]) {
    const char* role = message["role"] == "assistant" ? "assistant" : "user";
    if (const std::string content = message["content"]; !content.empty()) say(role, content);
    for (const Json& call : member_or_null(message, "tool_calls")) say(role, dump_json(call["function"]));
  }
  return {{"messages", turns}};
}

// Gathers text until it is sure to hold the first tokens of the whole.
class FileStart : public DocumentSink {
 public:
  FileStart(TextReader& reader, int64_t max_tokens) : reader_(reader), max_tokens_(max_tokens) {}

  bool add_text(std::string_view part, End end) override {
    text_.append(part).append(end == End::kOfRecord ? "\n\n" : "");
    // A cut changes only the tokens just before it.
    constexpr int64_t kSpareTokens = 1024, kUsualBytesPerToken = 4;
    if (std::ssize(text_) / kUsualBytesPerToken - kSpareTokens < max_tokens_ || text_.size() < next_trial_) return true;
    encode();
    next_trial_ = 2 * text_.size();
    return std::ssize(tokens_) - kSpareTokens < max_tokens_;
  }

  bool add_chat(const Json& chat, const std::string& where) override {
    return add_text(reader_.render_chat(chat, where), End::kNotYet);
  }

  Sequence finish() {
    if (encoded_bytes_ != text_.size()) encode();
    const std::optional<Token> begin = reader_.begin_token();
    if (begin && !tokens_.empty() && tokens_.front() != *begin) tokens_.insert(tokens_.begin(), *begin);
    tokens_.resize(std::min<int64_t>(std::ssize(tokens_), max_tokens_));
    return std::move(tokens_);
  }

 private:
  void encode() {
    tokens_ = reader_.tokenizer().encode(text_);
    encoded_bytes_ = text_.size();
  }

  TextReader& reader_;
  int64_t max_tokens_;
  std::string text_;
  Sequence tokens_;
  size_t encoded_bytes_ = 0, next_trial_ = 0;
};

}  // namespace

TextReader::TextReader(const fs::path& model_folder, int vocab)
    : folder_(model_folder), tokenizer_(Tokenizer::load(model_folder).limited_to(vocab)) {}

const std::optional<ChatTemplate>& TextReader::chat_template() {
  if (!template_loaded_) template_ = ChatTemplate::load(folder_);
  template_loaded_ = true;
  return template_;
}

std::string TextReader::render_chat(const Json& chat, const std::string& where) {
  const auto& renderer = chat_template();
  if (!renderer && !std::exchange(warned_of_template_, true)) {
    warn("{} has no chat template, so chats are read as plain text, without their tools", folder_.string());
  }
  const Json& messages = chat["messages"];
  std::string text;
  try {
    if (!renderer) return plain_chat(messages);
    text = renderer->render(messages, {.tools = chat.contains("tools") ? &chat["tools"] : nullptr,
                                       .add_generation_prompt = messages.back()["role"] != "assistant",
                                       .now = kTemplateDate});
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", where, error.what());
  }
  if (const auto dropped = warned_of_template_ ? std::nullopt : dropped_by_template(chat, text)) {
    warned_of_template_ = true;
    warn("{}: the model's chat template leaves out {}, so the model will not see them", where, *dropped);
  }
  return text;
}

std::string TextReader::render_whole_chat(Json chat) {
  const auto& renderer = chat_template();
  const auto try_template = [&](const Json& form) -> std::optional<std::string> {
    try {
      if (!renderer) return {};
      return renderer->render(form["messages"], {.tools = form.contains("tools") ? &form["tools"] : nullptr,
                                                 .add_generation_prompt = false,
                                                 .now = kTemplateDate});
    } catch (const Error&) {
      return {};
    }
  };
  // Templates rightly leave out the reasoning of earlier turns.
  const std::string reasoning = chat["messages"].back().value("reasoning_content", "");
  Json bare = chat;
  for (Json& message : bare["messages"]) message.erase("reasoning_content");
  std::optional<std::string> text = try_template(chat);
  const bool keeps_tools = text && !dropped_by_template(bare, *text);
  if (keeps_tools && contains(*text, trimmed(reasoning))) return *text;
  if (!reasoning.empty()) bare["messages"].back()["content"].get_ref<std::string&>().insert(0, reasoning + "\n\n");
  if (!keeps_tools) bare = without_tools(bare);
  text = try_template(bare);
  // A template that fails even on this is broken, which is an error.
  if (!text) encode_prompt("Hello");
  return text && !dropped_by_template(bare, *text) ? *text : plain_chat(bare["messages"]);
}

Sequence TextReader::read_start(const fs::path& path, int64_t max_tokens) {
  FileStart start(*this, max_tokens);
  read_documents(path, start);
  return start.finish();
}

Sequence TextReader::encode_prompt(std::string_view request) {
  const auto& chat = chat_template();
  if (!chat) return tokenizer_.encode(std::string(request) + "\n\n", AddSpecial::kYes);
  return tokenizer_.encode(
      chat->render(std::vector<ChatMessage>{{"user", std::string(request)}}, {.now = kTemplateDate}));
}

void check_token_range(std::span<const Token> tokens, const ModelConfig& config, std::string_view model_name) {
  for (const Token token : tokens) {
    if (token < config.vocab) continue;
    fail(ErrorKind::kInput,
         "the tokenizer of {} gives id {}, but the model has {} tokens; restore its own tokenizer.json", model_name,
         token, config.vocab);
  }
}

std::vector<Sequence> cut_windows(std::span<const Token> tokens, int64_t length, std::optional<Token> begin) {
  std::vector<Sequence> windows;
  for (; std::ssize(tokens) >= length; tokens = tokens.subspan(length)) {
    // A chat that starts at the second token brings its own begin token, so the window starts there.
    const int64_t shift = length > 1 && tokens[1] == begin ? 1 : 0;
    if (std::ssize(tokens) < length + shift) break;
    Sequence& window = windows.emplace_back(tokens.begin() + shift, tokens.begin() + shift + length);
    if (begin) window.front() = *begin;
  }
  return windows;
}

}  // namespace bitsmith
