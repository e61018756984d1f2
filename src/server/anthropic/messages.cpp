// /v1/messages
#include "server/anthropic/messages_writer.h"
#include "server/shared_fields.h"

namespace bitsmith {

namespace {

void read_system(Fields& fields, ChatBuilder& builder) {
  const auto add = [&](std::string text) {
    // Claude Code's first line differs from one request to the next, so nothing after it could be cached.
    if (text.starts_with("x-anthropic-billing-header:")) text.erase(0, std::min(text.find('\n'), text.size() - 1) + 1);
    if (!text.empty()) builder.add_text("system", std::move(text));
  };
  if (const Json* system = fields.find("system"); system != nullptr && system->is_string()) {
    return add(system->get<std::string>());
  }
  fields.for_each("system", [&](Fields& block) {
    block.one_of("type", {"text"});
    add(block.text("text").value_or(""));
  });
}

// Results come before the text beside them, so that they follow their calls.
void read_message(Fields& message, ChatBuilder& builder, ApiCall& call) {
  message.one_of("role", {"user", "assistant", "system"});
  const std::string role = message.required_text("role");
  const Json* content = message.find("content");
  if (content == nullptr) message.refuse("content", "is missing");
  if (content->is_string() || content->empty())
    return builder.add_text(role, read_text_blocks(message, "content", call));

  std::optional<std::string> text;
  message.for_each("content", [&](Fields& block) {
    const std::string type = block.text("type").value_or("text");
    const bool is_assistants = type == "thinking" || type == "tool_use";
    if ((is_assistants || type == "tool_result") && is_assistants != (role == "assistant")) {
      block.refuse("type", fmt::format("is '{}', which a message of the role '{}' cannot hold", type, role));
    }
    if (type == "thinking") {
      builder.add_thinking(block.text("thinking").value_or(""));
    } else if (type == "tool_use") {
      const Json* input = block.object("input");
      builder.add_call(block.required_text("id"), block.required_text("name"),
                       input != nullptr ? dump_json(*input) : "{}");
    } else if (type == "tool_result") {
      std::string result = block.boolean("is_error").value_or(false) ? "[The tool failed.]" : "";
      append_block(result, read_text_blocks(block, "content", call));
      builder.add_result(block.required_text("tool_use_id"), std::move(result));
    } else if (type != "redacted_thinking") {
      if (!text) text.emplace();
      const std::string more = read_block_text(block, call);
      role == "assistant" && type == "text" ? void(*text += more) : append_block(*text, more);
    }
  });
  if (text) builder.add_text(role, std::move(*text));
}

void read_message_tools(Fields& fields, ApiCall& call, Chat& chat) {
  fields.for_each("tools", [&](Fields& tool) {
    // The rest are run by Anthropic, or taught only to its models.
    const std::string type = tool.text("type").value_or("custom");
    if (type != "custom") return call.ignored.push_back(fmt::format("tools of type '{}'", type));
    chat.tools.push_back(read_function(tool, "input_schema"));
  });
  Fields choice = fields.nested("tool_choice");
  chat.tool_choice = read_tool_mode(choice, "type", {"auto", "none", "any", "tool"});
  if (choice.text("type") == "tool") chat.tool_name = choice.required_text("name");
  if (choice.boolean("disable_parallel_tool_use").value_or(false)) chat.parallel_calls = false;
}

ApiCall read_messages_call(Fields& fields, const ServedModel& model) {
  ApiCall call = read_settings(fields, model);
  fields.skip({"cache_control"});
  fields.forbid("mcp_servers", "run the tools in the client");
  fields.forbid("container", "run the tools in the client");

  Chat& chat = call.input.emplace<Chat>(read_chat_settings(fields));
  ChatBuilder builder(chat.messages);
  read_system(fields, builder);
  const size_t system_messages = chat.messages.size();
  fields.for_each("messages", [&](Fields& message) { read_message(message, builder, call); });
  if (chat.messages.size() == system_messages) fields.refuse("messages", "must hold at least one message");
  // In this API, an assistant's text at the end is the start of the answer.
  const Json& last = chat.messages.back();
  if (last.at("role") == "assistant" && !last.contains("tool_calls")) chat.continue_final_message = true;

  read_message_tools(fields, call, chat);
  Fields format = fields.find("output_format") != nullptr ? fields.nested("output_format")
                                                          : fields.nested("output_config").nested("format");
  chat.schema = read_output_format(format, format);
  call.writer = make_messages_writer(call, model);
  return call;
}

ApiError anthropic_too_long(const PromptTooLong& error) {
  return {400, fmt::format("prompt is too long: {} tokens > {} maximum", error.tokens, error.context - 1), "messages"};
}

}  // namespace

const Protocol kMessagesProtocol = {read_messages_call, anthropic_error, anthropic_too_long};

}  // namespace bitsmith
