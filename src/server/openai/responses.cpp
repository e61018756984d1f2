// /v1/responses. Nothing is stored, so a client sends the whole history each time.
#include <algorithm>

#include "server/openai/responses_writer.h"
#include "server/shared_fields.h"

namespace bitsmith {

namespace {

std::string flat_tool_name(std::string_view name_space, std::string_view name) {
  return fmt::format("{}{}{}", name_space, name_space.empty() || name_space.ends_with('_') ? "" : "__", name);
}

std::string read_flat_tool_name(Fields& fields) {
  return flat_tool_name(fields.text("namespace").value_or(""), fields.required_text("name"));
}

// A grammar for its input is shown to the model, but not enforced.
Json custom_tool_as_function(Fields& tool) {
  std::string description = "The tool's whole input, as plain text.";
  if (const auto grammar = tool.nested("format").text("definition")) description += " Its grammar:\n" + *grammar;
  Json function = read_function(tool, "parameters");
  function["function"]["parameters"] = {
      {"type", "object"},
      {"properties", {{kCustomInput, {{"type", "string"}, {"description", description}}}}},
      {"required", Json::array({kCustomInput})}};
  return function;
}

void read_response_tools(Fields& holder, const std::string& name_space, ApiCall& call, ClientTools& known) {
  holder.for_each("tools", [&](Fields& tool) {
    const std::string type = tool.text("type").value_or("function");
    if (type == "namespace" && name_space.empty())
      return read_response_tools(tool, tool.required_text("name"), call, known);
    // The rest are run by OpenAI, or taught only to its models.
    if (type != "function" && type != "custom") return call.ignored.push_back(fmt::format("tools of type '{}'", type));
    Json function = type == "custom" ? custom_tool_as_function(tool) : read_function(tool, "parameters");
    const std::string name = tool.required_text("name"), flat = flat_tool_name(name_space, name);
    function["function"]["name"] = flat;
    // An item of the history may offer a tool again.
    if (known.emplace(flat, ClientTools::mapped_type{name, name_space, type == "custom"}).second) {
      std::get<Chat>(call.input).tools.push_back(std::move(function));
    }
  });
}

void read_response_tool_choice(Fields& fields, Chat& chat) {
  if (const Json* value = fields.find("tool_choice"); value == nullptr || value->is_string()) {
    chat.tool_choice = read_tool_mode(fields, "tool_choice");
    return;
  }
  Fields choice = fields.nested("tool_choice");
  if (choice.one_of("type", {"function", "custom", "allowed_tools"}) != "allowed_tools") {
    chat.tool_choice = ToolChoice::kRequired;
    chat.tool_name = read_flat_tool_name(choice);
    return;
  }
  std::vector<std::string> names;
  choice.for_each("tools", [&](Fields& tool) {
    if (tool.find("name") != nullptr) names.push_back(read_flat_tool_name(tool));
  });
  keep_only_tools(chat, std::move(names));
  chat.tool_choice = read_tool_mode(choice, "mode");
}

// A call to one of OpenAI's own kinds of tool that the client ran, such as local_shell_call, or its output.
void read_built_in_call(Fields& item, const std::string& type, ChatBuilder& builder) {
  const Json* details = nullptr;
  for (const char* name : {"arguments", "action", "operation", "output"}) {
    if (details == nullptr) details = item.find(name);
  }
  const std::string text = details == nullptr     ? ""
                           : details->is_string() ? details->get<std::string>()
                                                  : dump_json(*details);
  const std::string id = item.text("call_id").value_or(item.text("id").value_or(""));
  if (type.ends_with("_call")) return builder.add_call(id, type.substr(0, type.rfind('_')), text);
  builder.add_result(id, type == "computer_call_output" ? unreadable_block("computer_screenshot") : text);
}

void read_input_item(Fields& item, ChatBuilder& builder, ApiCall& call, ClientTools& tools) {
  const auto text_of = [&](std::string_view name) { return read_text_blocks(item, name, call); };
  // An item with an id alone is a reference.
  const std::string type =
      item.text("type").value_or(item.find("id") && !item.find("role") ? "item_reference" : "message");
  if (type == "message") {
    item.one_of("role", {"user", "assistant", "system", "developer"});
    const std::string role = item.required_text("role");
    builder.add_text(role, read_text_blocks(item, "content", call, role == "assistant"));
  } else if (type == "agent_message") {
    builder.add_text("user", fmt::format("[A message from the agent {}.]\n{}",
                                         dump_json(item.text("author").value_or("")), text_of("content")));
  } else if (type == "additional_tools") {
    read_response_tools(item, "", call, tools);
  } else if (type == "tool_search_output") {
    read_response_tools(item, "", call, tools);
    if (const auto id = item.text("call_id")) builder.add_result(*id, "[The tools that were found can be called.]");
  } else if (type == "reasoning") {
    const std::string thinking = text_of("content");
    builder.add_thinking(thinking.empty() ? text_of("summary") : thinking);
  } else if (type == "function_call") {
    builder.add_call(item.required_text("call_id"), read_flat_tool_name(item), item.text("arguments").value_or(""));
  } else if (type == "custom_tool_call") {
    builder.add_call(item.required_text("call_id"), read_flat_tool_name(item),
                     dump_json({{kCustomInput, item.text("input").value_or("")}}));
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    builder.add_result(item.required_text("call_id"), text_of("output"));
  } else if ((type.ends_with("_call") && item.find("call_id") != nullptr) || type.ends_with("_call_output")) {
    read_built_in_call(item, type, builder);
  } else if (type == "item_reference" || type == "compaction_trigger") {
    item.refuse("type", fmt::format("is {}, which is not supported; nothing is stored, so send whole messages, calls "
                                    "and results",
                                    dump_json(type)));
  } else {
    call.ignored.push_back(fmt::format("input items of type '{}'", type.substr(0, 40)));
    // These hold nothing for the model to read.
    if (type == "web_search_call" || type == "tool_search_call" || type == "configuration_update") return;
    builder.add_text("user", unreadable_block(type));
  }
}

void read_input(Fields& fields, ApiCall& call, ClientTools& tools) {
  Json& messages = std::get<Chat>(call.input).messages;
  ChatBuilder builder(messages);
  if (std::string text = fields.text("instructions").value_or(""); !text.empty())
    builder.add_text("system", std::move(text));
  if (const Json* input = fields.find("input"); input != nullptr && input->is_string()) {
    builder.add_text("user", input->get<std::string>());
  } else {
    fields.for_each("input", [&](Fields& item) { read_input_item(item, builder, call, tools); });
  }
  if (messages.empty()) fields.refuse("input", "must be a text, or hold at least one message");
}

std::optional<int> read_response_logprobs(Fields& fields) {
  const auto count = static_cast<int>(fields.integer("top_logprobs", 0, kMaxTopLogprobs).value_or(0));
  const Json* include = fields.array("include");
  const bool asked =
      include != nullptr && std::count(include->begin(), include->end(), "message.output_text.logprobs") > 0;
  return asked || count > 0 ? std::optional(count) : std::nullopt;
}

Json echoed_fields(Fields& fields, const ApiCall& call) {
  Json echoed = {{"instructions", nullptr},
                 {"max_output_tokens", nullptr},
                 {"metadata", Json::object()},
                 {"parallel_tool_calls", true},
                 {"text", {{"format", {{"type", "text"}}}}},
                 {"tool_choice", "auto"},
                 {"tools", Json::array()},
                 {"reasoning", nullptr}};
  for (auto& [name, value] : echoed.get_ref<Json::object_t&>()) {
    if (const Json* given = fields.find(name)) value = *given;
  }
  echoed["temperature"] = call.settings.sampling.temperature;
  echoed["top_p"] = call.settings.sampling.top_p;
  return echoed;
}

ApiCall read_responses_call(Fields& fields, const ServedModel& model) {
  ApiCall call = read_settings(fields, model);
  call.settings.top_logprobs = read_response_logprobs(fields);
  fields.skip({"store", "stream_options", "client_metadata"});
  fields.allow_only("background", "[false]");
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    fields.forbid(name, "nothing is stored, so send the whole history in 'input'");
  }
  Chat& chat = call.input.emplace<Chat>(read_chat_settings(fields));
  ClientTools tools;
  read_response_tools(fields, "", call, tools);
  read_input(fields, call, tools);
  read_response_tool_choice(fields, chat);
  Fields format = fields.nested("text").nested("format");
  chat.schema = read_output_format(format, format);
  call.writer = make_responses_writer(call, model, echoed_fields(fields, call), std::move(tools));
  return call;
}

}  // namespace

const Protocol kResponsesProtocol = {read_responses_call, responses_error,
                                     [](const PromptTooLong& error) { return openai_too_long(error, "input"); }};

}  // namespace bitsmith
