#include "server/api_call.h"

#include "text/tool_calls.h"

namespace bitsmith {

namespace {

// Each takes some hundred bytes until the response is sent.
constexpr int64_t kMaxEchoedLogprobs = 1'000'000;
// A client counts tokens to learn by how much a chat is too long. Further past the context, the count is an estimate.
constexpr int64_t kCountedPastContext = 100'000;

bool offers_tools(const Chat& chat) { return !chat.tools.empty() && chat.tool_choice != ToolChoice::kNone; }

// `strict` is for the server. Without it, a tool reads the same in every protocol.
Json tools_for_prompt(Json tools) {
  for (Json& tool : tools) tool.at("function").erase("strict");
  return tools;
}

Json template_variables(const Chat& chat, const ServedModel& model) {
  Json variables = model.defaults.template_variables ? *model.defaults.template_variables : Json::object();
  if (chat.effort) {
    variables.erase("enable_thinking");
    variables.erase("reasoning_effort");
  }
  variables.update(chat.variables);
  return variables;
}

// Those of the request, and any in a variable of the template's own, such as SmolLM3's xml_tools. Null if there are
// none.
std::shared_ptr<const Json> callable_tools(const Chat& chat, const ServedModel& model, const ToolSyntax& syntax) {
  if (chat.tool_choice == ToolChoice::kNone) return nullptr;
  Json tools = chat.tools;
  const Json variables = template_variables(chat, model);
  for (const auto& [name, list] : variables.items()) {
    if (!name.ends_with("tools") || !list.is_array() || !syntax.exists()) continue;
    for (const Json& tool : list) {
      if (member_or_null(function_of(tool), "name").is_string()) tools.push_back(tool);
    }
  }
  return tools.empty() ? nullptr : std::make_shared<const Json>(std::move(tools));
}

// A template may build its complaint from a message, so the log gets only one that stands in its source.
ApiError chat_error(const Error& error, std::string_view template_source) {
  const std::string_view message = error.what();
  const size_t colon = message.find(": ");
  const bool quotes =
      colon != std::string_view::npos && template_source.find(message.substr(colon + 2)) == std::string_view::npos;
  return ApiError(400, error.what(), "messages").logged_as(quotes ? message.substr(0, colon) : "");
}

ChatRequest render_chat(const Chat& chat, const ServedModel& model, int64_t context) {
  if (!model.chat_template) {
    throw ApiError(400,
                   "this model has no chat template; use /v1/completions, or start the server with --chat-template",
                   "messages");
  }
  const Json variables = template_variables(chat, model);
  const Json tools = tools_for_prompt(chat.tools);
  const ChatOptions options{offers_tools(chat) ? &tools : nullptr, &variables, chat.add_generation_prompt,
                            chat.continue_final_message};
  const std::string& source = model.chat_template->source(options);
  std::optional<int64_t> thinking_limit = chat.max_thinking_tokens;
  if (!thinking_limit && !(chat.effort && effort_limit(source, *chat.effort))) {
    thinking_limit = model.defaults.max_thinking_tokens;
  }
  try {
    return make_chat_request(model.tokenizer, *model.chat_template, chat.messages, options, thinking_limit,
                             {model.allow_markers, context, chat.effort});
  } catch (const PromptTooLong&) {
    throw;
  } catch (const Error& error) {
    throw chat_error(error, source);
  }
}

void check_output_rules(const Chat& chat, const ReplyRules& rules) {
  if (chat.tool_choice == ToolChoice::kRequired && !rules.tools) {
    throw ApiError(400, "'tool_choice' demands a call, but there are no 'tools' that this server can offer",
                   "tool_choice");
  }
  if (rules.tools && !rules.format.value_or(ReplyFormat()).tool_syntax.exists()) {
    throw ApiError(400,
                   "'tools' is not supported by this model: its chat template has no known form of tool call; the "
                   "server's --chat-template can give it another",
                   "tools");
  }
  if (chat.continue_final_message && (chat.schema || chat.tool_choice == ToolChoice::kRequired)) {
    throw ApiError(400,
                   "an answer that is already begun cannot be held to a schema or to a call; leave one of them out",
                   "messages");
  }
}

OutputRules output_rules(const Chat& chat, const ReplyRules& rules) {
  return {chat.schema ? &*chat.schema : nullptr, rules.tools.get(), chat.tool_choice, chat.tool_name,
          chat.parallel_calls};
}

void add_prompt(Batch& batch, std::vector<Token> tokens, int64_t context) {
  if (std::ssize(tokens) >= context) throw PromptTooLong(std::ssize(tokens), context);
  batch.prompts.push_back(std::move(tokens));
}

void prepare_chat(const Chat& chat, const ServedModel& model, int64_t context, PreparedCall& prepared) {
  ChatRequest rendered = render_chat(chat, model, context);
  add_prompt(prepared.batch, std::move(rendered.request.prompt), context);
  Request& settings = prepared.batch.settings;
  settings.reusable_tokens = rendered.request.reusable_tokens;
  settings.shared_prefixes = std::move(rendered.request.shared_prefixes);
  settings.thinking_limit = std::move(rendered.request.thinking_limit);
  prepared.rules = {rendered.format, callable_tools(chat, model, rendered.format.tool_syntax), !chat.parallel_calls};
  check_output_rules(chat, prepared.rules);
  prepared.needs_grammar = restricts_reply(output_rules(chat, prepared.rules));
}

void prepare_prompts(const std::vector<Prompt>& prompts, const ServedModel& model, int64_t context, Batch& batch) {
  int64_t logprobs = 0;
  for (const Prompt& prompt : prompts) {
    const auto* text = std::get_if<std::string>(&prompt);
    add_prompt(batch, text != nullptr ? encode_prompt(model.tokenizer, *text, context) : std::get<1>(prompt), context);
    logprobs += std::ssize(batch.prompts.back()) * batch.choices * (1 + batch.settings.top_logprobs.value_or(0));
    if (batch.settings.prompt_logprobs && logprobs > kMaxEchoedLogprobs) {
      throw ApiError(400,
                     fmt::format("'echo' would give more than the limit of {} log-probabilities; send less at once",
                                 kMaxEchoedLogprobs),
                     "echo");
    }
  }
}

}  // namespace

PreparedCall prepare_call(const ApiCall& call, const ServedModel& model, int64_t context) {
  PreparedCall prepared{{.settings = call.settings, .choices = call.choices}, {}};
  if (const Chat* chat = std::get_if<Chat>(&call.input)) {
    prepare_chat(*chat, model, context, prepared);
  } else {
    prepare_prompts(std::get<1>(call.input), model, context, prepared.batch);
  }
  return prepared;
}

void compile_grammar(const ApiCall& call, const ServedModel& model, PreparedCall& prepared) {
  prepared.batch.settings.grammar = model.grammars.compile(output_rules(std::get<Chat>(call.input), prepared.rules),
                                                           prepared.rules.format.value_or(ReplyFormat()));
}

int64_t count_prompt_tokens(const Chat& chat, const ServedModel& model, int64_t context) {
  try {
    return std::ssize(render_chat(chat, model, context + kCountedPastContext).request.prompt);
  } catch (const PromptTooLong& error) {
    return error.tokens;
  }
}

}  // namespace bitsmith
