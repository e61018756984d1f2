#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/utf8.h"
#include "cli/generation_flags.h"
#include "cli/template_flags.h"
#include "hub/hub.h"
#include "text/chat_prompt.h"
#include "text/tokenizer.h"

namespace bitsmith {

namespace {

std::string read_text_to_tokenize(const std::string& file) {
  std::string text = read_file(file == "-" ? "/dev/stdin" : file, kMaxEncodeBytes);
  if (!is_valid_utf8(text)) {
    fail(ErrorKind::kInput, "{} is not UTF-8 at byte {}; save it as UTF-8", file, valid_utf8_prefix(text));
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

class TokenizeCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {model_argument(model_),
            {.names = "--file", .target = &file_, .help = "UTF-8 text; - reads standard input"},
            {"--chat", &chat_, "JSON: a list of messages, or an object with messages, tools and chat_template_kwargs"},
            {"--text", &print_text_, "Print the text, not its ids: with --chat, the prompt"},
            {"--add-special-tokens", &add_special_, "Add what the tokenizer puts around a text, such as a begin token"},
            chat_template_argument(chat_template_),
            allow_markers_argument(allow_markers_),
            {.names = "--json", .target = &json_, .hidden = true}};
  }

  void run(Backend&) override {
    if (file_.empty() == chat_.empty()) fail(ErrorKind::kUsage, "give either --file or --chat");
    const fs::path folder = resolve_tokenizer(model_);
    if (!chat_.empty()) return print_chat(folder);
    const std::string text = read_text_to_tokenize(file_);
    if (print_text_) return print_text(text);
    print_ids(Tokenizer::load(folder).encode(text, add_special()));
  }

 private:
  AddSpecial add_special() const { return add_special_ ? AddSpecial::kAlways : AddSpecial::kNo; }
  void print_text(const std::string& text) const { print_result(json_ ? dump_json(text) + "\n" : text); }
  static void print_ids(const std::vector<Token>& tokens) {
    print_result(fmt::format("[{}]\n", fmt::join(tokens, ", ")));
  }

  void print_chat(const fs::path& folder) const {
    const std::optional<ChatTemplate> chat_template = load_chat_template(folder, chat_template_);
    if (!chat_template) fail(ErrorKind::kInput, "{} has no chat template; use --file", folder.string());
    Json chat = parse_python_json(read_text_to_tokenize(chat_), chat_);
    if (!chat.is_object()) chat = {{"messages", chat}};
    const Json tools = std::move(chat["tools"]), variables = std::move(chat["chat_template_kwargs"]);
    const ChatOptions options = {&tools, &variables, chat["add_generation_prompt"] != false,
                                 chat["continue_final_message"] == true};
    const Tokenizer tokenizer = Tokenizer::load(folder);
    const ChatPrompter prompter(tokenizer, *chat_template, options, allow_markers_);
    const std::string prompt = prompter.render(chat["messages"], options);
    print_text_ ? print_text(prompter.plain_text(prompt)) : print_ids(prompter.encode(prompt, add_special()));
  }

  std::string model_, file_, chat_;
  std::optional<std::string> chat_template_;
  bool print_text_ = false, allow_markers_ = false;
  bool add_special_ = false, json_ = false;  // ids are JSON either way
};

const RegisterCommand<TokenizeCommand> kTokenizeCommand("tokenize", "Print a text's token ids as a JSON array",
                                                        "bitsmith tokenize --model out --file text.txt > ids.json");

}  // namespace

}  // namespace bitsmith
