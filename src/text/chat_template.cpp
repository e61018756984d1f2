#include "text/chat_template.h"

#include <algorithm>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/jinja/budget.h"
#include "text/jinja/renderer.h"
#include "text/jinja/strings.h"
#include "text/marker_guard.h"
#include "text/tokenizer_config.h"
#include "text/tool_calls.h"
#include "text/tool_history.h"

namespace bitsmith {

namespace {

// A rendering may do this much work, and this many times the size of what it is given.
constexpr int64_t kBaseTemplateWork = 256'000'000, kTemplateWorkPerInput = 128;

jinja::Value to_template_value(const Json& json) {
  using jinja::Value;
  if (json.is_string()) return Value::string(repair_utf8(json.get_ref<const std::string&>()));
  if (json.is_boolean()) return Value::boolean(json.get<bool>());
  if (json.is_number_float()) return Value::real(json.get<double>());
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) return Value::huge_integer(json.get<uint64_t>());
  if (json.is_number()) return Value::integer(json.get<int64_t>());
  if (json.is_array()) {
    jinja::Items items;
    for (const Json& item : json) items.push_back(to_template_value(item));
    return Value::list(std::move(items));
  }
  if (!json.is_object()) return Value::none();
  jinja::Members members;
  members.reserve(json.size());
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>())
    members.emplace_back(Value::string(repair_utf8(key)), to_template_value(item));
  return Value::dict(std::move(members));
}

void normalize_content(Json& content, const std::string& where) {
  if (content.is_string()) return;
  if (!content.is_null() && !content.is_array()) {
    fail(ErrorKind::kInput, "{}.content must be a string or a list of text parts", where);
  }
  std::string joined;
  for (const Json& part : content) {
    if (!part.contains("text") || !part["text"].is_string()) {
      fail(ErrorKind::kInput, "{}.content has a part of type {}; only text is supported", where,
           part.contains("type") ? dump_json(part["type"]).substr(0, 40) : "unknown");
    }
    joined += part["text"].get_ref<const std::string&>();
  }
  content = std::move(joined);
}

// What a few templates need left as the client sent it.
struct AsSent {
  bool null_beside_calls = false;  // the content of a message with tool calls
  bool argument_text = false;
};

void normalize_tool_calls(Json& calls, const std::string& where, AsSent as_sent) {
  if (!calls.is_array()) fail(ErrorKind::kInput, "{}.tool_calls must be a list", where);
  for (size_t i = 0; i < calls.size(); ++i) {
    const std::string call = fmt::format("{}.tool_calls[{}]", where, i);
    Json& function = function_of(calls[i]);
    if (!function.contains("name") || !function["name"].is_string()) {
      fail(ErrorKind::kInput, "{} needs a function with a name", call);
    }
    Json& arguments = function["arguments"];
    if (arguments.is_string()) {
      if (as_sent.argument_text) continue;
      const std::string text = arguments.get<std::string>();
      arguments = text.empty() ? Json() : parse_json(text, call + ".function.arguments");
    }
    if (arguments.is_null()) arguments = Json::object();
    if (!arguments.is_object()) fail(ErrorKind::kInput, "{}.function.arguments must be a JSON object", call);
    if (as_sent.argument_text) arguments = dump_json(arguments);
  }
}

Json normalize_message(Json message, const std::string& where, AsSent as_sent) {
  if (!message.contains("role") || !message["role"].is_string()) {
    fail(ErrorKind::kInput, R"({} must be an object with a "role")", where);
  }
  if (auto& role = message["role"].get_ref<std::string&>(); role == "developer") role = "system";
  const bool was_null = message["content"].is_null();
  normalize_content(message["content"], where);
  // Templates ask whether a key is present, so what clients send for "nothing" must go.
  Json::object_t kept;
  kept.reserve(message.size());
  for (auto& [key, value] : message.get_ref<Json::object_t&>()) {
    if (!value.is_null() && (key != "tool_calls" || !value.empty())) kept.emplace_back(key, std::move(value));
  }
  message.get_ref<Json::object_t&>().swap(kept);
  if (message.contains("tool_calls")) {
    normalize_tool_calls(message["tool_calls"], where, as_sent);
    if (was_null && as_sent.null_beside_calls && message["role"] == "assistant") message["content"] = nullptr;
  }
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    if (!message.contains(key)) continue;
    const Json reasoning = message[key];
    if (!message.contains("thinking")) message["thinking"] = reasoning;
    message["reasoning_content"] = reasoning;
    break;
  }
  return message;
}

// gpt-oss's template takes the text beside a call for its thinking, and refuses a second.
Json without_thinking_beside_text_and_calls(Json chat) {
  for (Json& message : chat) {
    const auto* text = message["content"].get_ptr<const std::string*>();
    if (message.contains("tool_calls") && text != nullptr && !text->empty()) message.erase("thinking");
  }
  return chat;
}

bool tests_for_null_content(std::string_view source) {
  return contains(source, "content is none") || contains(source, "content'] is none") ||
         contains(source, "content\"] is none");
}

// The template cannot say where the last message ends, so a mark is put there and sought in the result.
constexpr std::string_view kContinueMark = "CONTINUE_FINAL_MESSAGE_TAG ";

std::string cut_at_continue_mark(const std::string& prompt) {
  const size_t position = prompt.rfind(kContinueMark.substr(0, kContinueMark.size() - 1));
  if (position == std::string::npos) fail(ErrorKind::kInput, "the last message is left out, so it cannot be continued");
  const std::string_view before = std::string_view(prompt).substr(0, position);
  const bool was_trimmed = prompt.compare(position, kContinueMark.size(), kContinueMark) != 0;
  return std::string(was_trimmed ? jinja::strip(before, jinja::Ends::kRight) : before);
}

Json normalize_chat(const Json& messages, AsSent as_sent) {
  if (!messages.is_array() || messages.empty())
    fail(ErrorKind::kInput, "messages must be a list of at least one message");
  Json normalized = Json::array();
  for (size_t i = 0; i < messages.size(); ++i) {
    Json message = normalize_message(messages[i], fmt::format("messages[{}]", i), as_sent);
    if (normalized.size() == 1 && normalized[0]["role"] == "system" && message["role"] == "system") {
      normalized[0]["content"].get_ref<std::string&>() += "\n\n" + message["content"].get<std::string>();
    } else {
      normalized.push_back(std::move(message));
    }
  }
  return normalized;
}

}  // namespace

void to_json(Json& json, const ChatMessage& message) { json = {{"role", message.role}, {"content", message.content}}; }

Json normalize_messages(const Json& messages) { return normalize_chat(messages, {}); }

std::string message_text(const Json& message) {
  Json content = message.value("content", Json());
  normalize_content(content, "a message");
  return content.get<std::string>();
}

std::string unreadable_block(std::string_view type) {
  return fmt::format("[A block of type {} was left out here: only text can be read.]", dump_json(type.substr(0, 40)));
}

struct ChatTemplate::State {
  // A template that cannot be parsed fails when it is used: the model still works without it.
  struct Variant {
    explicit Variant(std::string_view text) : source(text) {
      try {
        root = jinja::parse_template(source);
      } catch (const Error& error) {
        failure = error.what();
      }
    }
    std::string source, failure;
    jinja::Node root = {jinja::Node::Kind::kBlock};
    std::unique_ptr<std::once_flag> probed = std::make_unique<std::once_flag>();
    mutable unsigned history_mends = 0;
  };

  const Variant& variant_for(const ChatOptions& options) const {
    return with_tools && options.tools != nullptr && !options.tools->empty() ? *with_tools : plain;
  }

  std::string name;
  Variant plain;
  std::optional<Variant> with_tools;
  Json named_tokens;
};

ChatTemplate::ChatTemplate(std::string_view source, std::string_view name, const Json* named_tokens)
    : state_(std::make_shared<State>(State{std::string(name), State::Variant(source), std::nullopt,
                                           named_tokens != nullptr ? *named_tokens : Json()})) {}

std::optional<ChatTemplate> ChatTemplate::load(const std::filesystem::path& folder) {
  const TokenizerConfig config = read_tokenizer_config(folder);
  const auto& sources = config.chat_templates;
  if (!sources.contains("default")) return std::nullopt;
  State state = {config.template_file, State::Variant(sources.at("default")), std::nullopt, config.named_tokens};
  if (sources.contains("tool_use")) state.with_tools.emplace(sources.at("tool_use"));
  ChatTemplate loaded;
  loaded.state_ = std::make_shared<State>(std::move(state));
  return loaded;
}

ChatTemplate ChatTemplate::load_instead(const std::filesystem::path& folder, const std::string& text_or_path,
                                        std::string_view flag) {
  const bool is_text = text_or_path.find("{{") != std::string::npos || text_or_path.find("{%") != std::string::npos;
  const std::string source = is_text ? text_or_path : read_file(text_or_path, jinja::kMaxTemplateBytes);
  const Json named_tokens = read_tokenizer_config(folder).named_tokens;
  ChatTemplate loaded(without_bom(source), is_text ? flag : text_or_path, &named_tokens);
  const State& state = *loaded.state_;
  if (!state.plain.failure.empty()) fail(ErrorKind::kInput, "{}: chat template: {}", state.name, state.plain.failure);
  return loaded;
}

std::string ChatTemplate::render(const Json& messages, const ChatOptions& options) const {
  const bool has_tools = options.tools != nullptr && !options.tools->empty();
  if (has_tools && !options.tools->is_array()) fail(ErrorKind::kInput, "tools must be a list");
  const auto protect = [&](const Json& value) {
    return options.guard != nullptr ? options.guard->protect(value) : value;
  };
  Json variables = state_->named_tokens;
  variables["documents"] = nullptr;
  if (options.variables != nullptr && !options.variables->is_null()) {
    if (!options.variables->is_object()) fail(ErrorKind::kInput, "the chat template's variables must be a JSON object");
    if (std::ssize(*options.variables) > kMaxTemplateVariables) {
      fail(ErrorKind::kInput, "the chat template is given {} variables; the limit is {}", options.variables->size(),
           kMaxTemplateVariables);
    }
    for (const auto& [name, value] : options.variables->items()) {
      variables[name] = name.ends_with("_token") ? value : protect(value);
    }
  }
  if (has_tools || !variables.contains("tools")) variables["tools"] = has_tools ? protect(*options.tools) : Json();
  variables["add_generation_prompt"] = options.add_generation_prompt && !options.continue_final_message;
  const State::Variant& variant = state_->variant_for(options);
  const Json usual = normalize_messages(messages);
  if (!variant.failure.empty()) fail(ErrorKind::kInput, "{}: chat template: {}", state_->name, variant.failure);
  const auto run = [&](const Json& chat) {
    Json& last =
        (variables["messages"] = options.guard != nullptr ? options.guard->protect_messages(chat) : chat).back();
    if (options.continue_final_message) last["content"].get_ref<std::string&>() += kContinueMark;
    jinja::Budget budget(INT64_MAX);
    const jinja::Value given = to_template_value(variables);
    budget.set_limit(kBaseTemplateWork + kTemplateWorkPerInput * budget.spent());
    std::string prompt = jinja::render(variant.root, given.as_members(), options.now);
    return options.continue_final_message ? cut_at_continue_mark(prompt) : std::move(prompt);
  };
  // DeepSeek's templates join a call's arguments to other text, which fails on an object.
  const auto run_either_way = [&](const Json& chat, bool null_beside_calls) {
    try {
      return run(chat);
    } catch (const jinja::Refusal&) {
      const Json plainer = without_thinking_beside_text_and_calls(chat);
      if (plainer == chat) throw;
      return run(plainer);
    } catch (const Error&) {
      const Json with_text = normalize_chat(messages, {null_beside_calls, true});
      if (with_text == chat) throw;
      return run(with_text);
    }
  };
  // Some of them also write calls only beside content that is none. Other templates would fail on that, or print it.
  const auto better_with_null = [&](const std::string& prompt) -> std::optional<std::string> {
    if (options.continue_final_message || !tests_for_null_content(variant.source)) return {};
    const Json with_null = normalize_chat(messages, {true});
    if (with_null == usual) return {};
    try {
      std::string other = run_either_way(with_null, true);
      if (count_of("None", other) == count_of("None", prompt)) return other;
    } catch (const std::runtime_error&) {
      return {};
    }
    return {};
  };
  try {
    std::string prompt = run_either_way(usual, false);
    return better_with_null(prompt).value_or(std::move(prompt));
  } catch (const jinja::Refusal& refusal) {
    fail(ErrorKind::kInput, "the model's chat template refuses this chat: {}",
         repair_utf8(std::string_view(refusal.what()).substr(0, 500)));
  } catch (const Error& error) {
    fail(error.kind(), "the model's chat template failed on this chat: {}", error.what());
  }
}

const std::string& ChatTemplate::source(const ChatOptions& options) const {
  return state_->variant_for(options).source;
}

unsigned ChatTemplate::history_mends(const ChatOptions& options) const {
  const State::Variant& variant = state_->variant_for(options);
  std::call_once(*variant.probed, [&] { variant.history_mends = find_history_mends(*this, options); });
  return variant.history_mends;
}

}  // namespace bitsmith
