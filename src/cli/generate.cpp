#include "engine/generate.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/system.h"
#include "base/utf8.h"
#include "cli/generation_flags.h"
#include "cli/template_flags.h"
#include "engine/prompt.h"
#include "grammar/grammar.h"
#include "hub/hub.h"

namespace bitsmith {

namespace {

constexpr int64_t kMaxPromptBytes = 64'000'000, kMaxSchemaFileBytes = 8'000'000;

class GenerateCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    std::vector<Argument> arguments =
        flags_.around({{"-p,--prompt", &prompt_, "Taken as typed; - reads standard input"},
                       {"--system-prompt", &system_prompt_, "A system message before the prompt"},
                       {"--prefill-response", &prefill_response_, "The start of the answer"},
                       {"--ignore-chat-template", &ignore_chat_template_, "Continue the prompt as plain text"},
                       {"--chat-template-config", &template_config_, "Template variables, as a JSON object"},
                       {"--json-schema", &json_schema_, "Answer in JSON of this schema, given as JSON or as a file"},
                       {"--extra-eos-token", &extra_end_tokens_, "Further tokens that end the answer"},
                       {"--stop", &stop_strings_, "Texts that end the answer"},
                       {"--prefill-step-size", &options_.batch.chunk_alone, "Prompt tokens in one pass"},
                       {.names = "--verbose",
                        .target = &verbose_,
                        .help = "Print speed and memory on standard error",
                        .choices = {"true", "false", "t", "f"}}});
    flags_.refused.add_to(
        arguments,
        {"--adapter-path", "--image", "--xtc-probability", "--xtc-threshold", "--max-kv-size", "--prompt-cache-file"},
        {"--trust-remote-code", "--use-default-chat-template", "--quantize-activations"});
    return arguments;
  }

  void run(Backend& backend) override {
    flags_.check();
    check_flag_range("--prefill-step-size", options_.batch.chunk_alone, 1);
    const auto variables = parse_template_variables(template_config_, "--chat-template-config");
    const std::optional<Json> schema = read_schema();
    const std::string text = read_prompt();

    const fs::path folder = resolve_model(flags_.model);
    const Model model(folder);
    const auto chat_template = ignore_chat_template_ ? std::nullopt : load_chat_template(folder, flags_.chat_template);
    const Tokenizer tokenizer = Tokenizer::load(folder, chat_template);
    ChatRequest chat = make_prompt(chat_template, tokenizer, text, *variables, model.config().max_positions);
    Request& request = chat.request;
    if (schema) request.grammar = GrammarCompiler(tokenizer).compile({.schema = &*schema}, chat.format);
    request.sampling = flags_.answer.sampling;
    request.max_tokens = flags_.answer.token_limit();
    request.stop_strings = stop_strings_;
    for (const std::string& name : extra_end_tokens_) request.stop_tokens.push_back(end_token(tokenizer, name));

    options_.activations = parse_activations(flags_.activations);
    flags_.engine.apply(model, flags_.model, options_);
    Engine engine(model, make_vocabulary(tokenizer), backend, options_);
    const Completion completion = generate(engine, std::move(request), [](const Event& event) {
      print_generated_text(event.text);
      return true;
    });
    print_result("\n");
    if (schema && completion.finish == Finish::kLength) warn("the answer reached --max-tokens, so its JSON may be cut");
    if (verbose_.starts_with('t')) report(completion.usage);
  }

 private:
  std::string read_prompt() const {
    std::string text = prompt_ == "-" ? replaced(read_file("/dev/stdin", kMaxPromptBytes), "\r\n", "\n") : prompt_;
    text = std::string(without_bom(text));
    if (!is_valid_utf8(text)) {
      fail(ErrorKind::kInput, "--prompt is not UTF-8 at byte {}; convert it first", valid_utf8_prefix(text));
    }
    return text;
  }

  std::optional<Json> read_schema() const {
    if (!json_schema_) return std::nullopt;
    if (prefill_response_)
      fail(ErrorKind::kUsage, "--json-schema covers the whole answer; leave --prefill-response out");
    if (trimmed(*json_schema_).starts_with('{')) return parse_json(*json_schema_, "--json-schema");
    return parse_json(read_file(*json_schema_, kMaxSchemaFileBytes), *json_schema_);
  }

  ChatRequest make_prompt(const std::optional<ChatTemplate>& chat_template, const Tokenizer& tokenizer,
                          const std::string& text, const Json& variables, int64_t context) const {
    if (!chat_template) {
      if (system_prompt_ || prefill_response_ || flags_.answer.max_thinking_tokens) {
        warn("no chat template is used, so --system-prompt, --prefill-response and --max-thinking-tokens do nothing");
      }
      return {{.prompt = encode_prompt(tokenizer, text, context)}};
    }
    std::vector<ChatMessage> messages;
    if (system_prompt_) messages.push_back({"system", *system_prompt_});
    messages.push_back({"user", text});
    if (prefill_response_) messages.push_back({"assistant", *prefill_response_});
    const ChatOptions options{.variables = &variables, .continue_final_message = prefill_response_.has_value()};
    return make_chat_request(tokenizer, *chat_template, messages, options, flags_.answer.max_thinking_tokens,
                             {flags_.allow_markers, context});
  }

  static Token end_token(const Tokenizer& tokenizer, const std::string& name) {
    if (const std::optional<Token> token = tokenizer.find_token(name)) return *token;
    fail(ErrorKind::kUsage, "--extra-eos-token '{}' is not one token of this model; use --stop for any text", name);
  }

  static void report(const Usage& usage) {
    const auto rate = [](int64_t tokens, double seconds) {
      return seconds > 0 ? static_cast<double>(tokens) / seconds : 0;
    };
    if (usage.generated_tokens == 0) return;
    note("Prompt: {} tokens, {:.3f} tokens-per-sec", usage.prompt_tokens,
         rate(usage.prompt_tokens, usage.prompt_seconds));
    note("Generation: {} tokens, {:.3f} tokens-per-sec", usage.generated_tokens,
         rate(usage.generated_tokens - 1, usage.decode_seconds));
    if (usage.drafted_tokens > 0) note("Drafts: {} of {} accepted", usage.accepted_tokens, usage.drafted_tokens);
    note("Peak memory: {:.3f} GB", static_cast<double>(peak_memory_bytes()) / 1e9);
  }

  std::string prompt_ = "hello", template_config_ = "{}", verbose_ = "true";
  std::optional<std::string> system_prompt_, prefill_response_, json_schema_;
  std::vector<std::string> extra_end_tokens_, stop_strings_;
  bool ignore_chat_template_ = false;
  RunFlags flags_{.answer = {.max_tokens = 100}};
  EngineOptions options_;
};

const RegisterCommand<GenerateCommand> kGenerateCommand(
    "generate", "Answer one prompt",
    R"(bitsmith generate --model out --prompt "Why is the sky blue?" --max-tokens 200)");

}  // namespace

}  // namespace bitsmith
