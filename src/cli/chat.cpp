#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/system.h"
#include "cli/generation_config_flag.h"
#include "cli/generation_flags.h"
#include "cli/line_editor.h"
#include "cli/template_flags.h"
#include "engine/generate.h"
#include "engine/prompt.h"
#include "hub/hub.h"

namespace bitsmith {

namespace {

constexpr std::string_view kChatHelp =
    "/reset forgets the conversation; /exit or Ctrl-D leaves; Ctrl-C stops an answer; \\ at the end continues a line.";

// Shows an answer as it arrives, with the thinking dimmed, and keeps its content.
class ReplyPrinter {
 public:
  explicit ReplyPrinter(const ReplyFormat& format) : parser_(format) {}

  void add(std::string_view text) { show(parser_.add(text)); }
  std::string finish() {
    show(parser_.finish());
    print_result("\n");
    return content_;
  }

 private:
  void show(const Reply& piece) {
    if (!piece.reasoning.empty()) {
      if (dim_) print_result("\x1b[2m");
      print_generated_text(piece.reasoning);
      if (dim_) print_result("\x1b[0m");
      after_reasoning_ = true;
    }
    if (piece.content.empty()) return;
    if (std::exchange(after_reasoning_, false)) print_result("\n\n");
    print_generated_text(piece.content);
    content_ += piece.content;
  }

  ReplyParser parser_;
  const bool dim_ = is_terminal(1) && std::getenv("NO_COLOR") == nullptr;
  bool after_reasoning_ = false;
  std::string content_;
};

class ChatCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    std::vector<Argument> arguments =
        flags_.around({{"--system-prompt", &system_prompt_, "A system message at the start"},
                       {"--chat-template-config", &template_config_, "Template variables, as a JSON object"},
                       {"--verbose", &verbose_, "Print token counts and speed after each answer"}});
    generation_config_.add_to(arguments, flags_.answer);
    flags_.refused.add_to(arguments, {"--adapter-path", "--xtc-probability", "--xtc-threshold", "--max-kv-size"},
                          {"--trust-remote-code", "--pipeline"});
    return arguments;
  }

  void run(Backend& backend) override {
    generation_config_.apply(flags_.answer);
    flags_.check();
    variables_ = parse_template_variables(template_config_, "--chat-template-config");
    const fs::path folder = resolve_model(flags_.model);
    generation_config_.apply_over(folder, flags_.answer);
    const Model model(folder);

    const std::optional<ChatTemplate> chat_template = load_chat_template(folder, flags_.chat_template);
    if (!chat_template)
      fail(ErrorKind::kInput, "{} has no chat template; give --chat-template, or use 'bitsmith generate'",
           flags_.model);
    const Tokenizer tokenizer = Tokenizer::load(folder, chat_template);

    // Only the latest snapshots can be of use. Short steps let Ctrl-C act soon.
    EngineOptions options{.activations = parse_activations(flags_.activations),
                          .cache_bytes = INT64_MAX / 2,
                          .cache_entries = 3,
                          .batch = {.chunk_alone = 256}};
    flags_.engine.apply(model, flags_.model, options);
    Engine engine(model, make_vocabulary(tokenizer), backend, options);
    LineEditor editor;
    if (editor.interactive()) note("{}", kChatHelp);
    reset();
    while (const std::optional<std::string> text = editor.read_message()) {
      if (text == "/exit" || text == "/quit") break;
      if (text == "/reset") {
        reset();
      } else if (text == "/help") {
        note("{}", kChatHelp);
      } else if (text->find_first_not_of(" \t\n") != std::string::npos) {
        take_turn(engine, tokenizer, *chat_template, *text, editor.interactive());
      }
    }
  }

 private:
  void reset() {
    messages_.clear();
    if (system_prompt_) messages_.push_back({"system", *system_prompt_});
  }

  void take_turn(Engine& engine, const Tokenizer& tokenizer, const ChatTemplate& chat_template, const std::string& text,
                 bool interactive) {
    messages_.push_back({"user", text});
    try {
      const ChatOptions options{.variables = variables_.get()};
      ChatRequest chat = make_chat_request(tokenizer, chat_template, messages_, options,
                                           flags_.answer.max_thinking_tokens, {flags_.allow_markers, engine.context()});
      chat.request.sampling = flags_.answer.sampling;
      chat.request.max_tokens = flags_.answer.token_limit();
      messages_.push_back({"assistant", answer(engine, std::move(chat))});
    } catch (const Error& error) {
      if (!interactive || error.kind() != ErrorKind::kInput) throw;
      messages_.pop_back();
      note("error: {}, or start again with /reset", error.what());
    }
  }

  std::string answer(Engine& engine, ChatRequest chat) const {
    ReplyPrinter printer(chat.format);
    Usage usage;
    try {
      const InterruptScope scope(LineEditor::interrupted);
      generate(engine, std::move(chat.request), [&](const Event& event) {
        printer.add(event.text);
        usage = event.usage;
        return true;
      });
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kInterrupted) throw;
    }
    std::string content = printer.finish();
    if (verbose_) {
      note("{} prompt tokens ({} cached) in {:.2f} s, {} generated in {:.2f} s", usage.prompt_tokens,
           usage.cached_tokens, usage.prompt_seconds, usage.generated_tokens, usage.decode_seconds);
    }
    return content;
  }

  std::string template_config_ = "{}";
  std::optional<std::string> system_prompt_;
  bool verbose_ = false;
  RunFlags flags_;
  GenerationConfigFlag generation_config_;
  std::shared_ptr<const Json> variables_;
  std::vector<ChatMessage> messages_;
};

const RegisterCommand<ChatCommand> kChatCommand("chat", "Talk with a model in the terminal",
                                                "bitsmith chat --model out --temp 0.6");

}  // namespace

}  // namespace bitsmith
