// /v1/chat/completions
#include <map>

#include "server/openai/common.h"
#include "server/shared_fields.h"

namespace bitsmith {

namespace {

class ChatWriter final : public ChoiceWriter {
 public:
  ChatWriter(Fields& fields, const ApiCall& call, const ServedModel& model)
      : ChoiceWriter(fields, call, model, "chatcmpl-", call.stream ? "chat.completion.chunk" : "chat.completion"),
        logprobs_(call.settings.top_logprobs.has_value()) {}

  void start(Exchange& exchange, int answers, int64_t) override {
    for (int index = 0; streams() && index < answers; ++index) {
      put(exchange, index, "delta", {{"role", "assistant"}, {"content", ""}});
    }
  }

  void write(Exchange& exchange, const ReplyPiece& piece) override {
    Unsent& unsent = unsent_[piece.index];
    add(piece, unsent);
    if (streams()) {
      if (!unsent.message.empty() || !unsent.logprobs.is_null()) {
        put(exchange, piece.index, "delta", std::exchange(unsent.message, Json::object()),
            std::exchange(unsent.logprobs, {}));
      }
      if (piece.stop) put(exchange, piece.index, "delta", Json::object(), {}, piece.stop);
    } else if (piece.stop) {
      Json message = {{"role", "assistant"}, {"content", unsent.calls > 0 ? Json() : Json("")}, {"refusal", nullptr}};
      message.update(unsent.message);
      put(exchange, piece.index, "message", std::move(message), std::move(unsent.logprobs), piece.stop);
    }
  }

 private:
  struct Unsent {
    Json message = Json::object(), logprobs;
    int64_t calls = 0;  // sent ones too
  };

  void add(const ReplyPiece& piece, Unsent& unsent) const {
    const auto append = [&](const char* key, const std::string& text) {
      if (!text.empty()) unsent.message.emplace(key, "").first->get_ref<std::string&>() += text;
    };
    append("content", piece.reply.content);
    // mlx-lm's name for it, and the one that most other clients read.
    append("reasoning", piece.reply.reasoning);
    append("reasoning_content", piece.reply.reasoning);
    for (size_t i = 0; i < piece.call_ids.size(); ++i, ++unsent.calls) {
      const ToolCall& call = piece.reply.tool_calls[i];
      Json entry = {{"id", piece.call_ids[i]},
                    {"type", "function"},
                    {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
      if (streams()) entry["index"] = unsent.calls;
      unsent.message["tool_calls"].push_back(std::move(entry));
    }
    if (!logprobs_ || piece.event.token == kNoToken || piece.event.is_stop_token) return;
    if (unsent.logprobs.is_null()) unsent.logprobs = {{"content", Json::array()}, {"refusal", nullptr}};
    unsent.logprobs["content"].push_back(logprob_entry(tokenizer(), piece.event));
  }

  const bool logprobs_;
  std::map<int, Unsent> unsent_;
};

// The model sees the tools as they were sent.
void read_chat_tools(Fields& fields, Chat& chat) {
  fields.for_each("tools", [](Fields& tool) {
    tool.allow_only("type", R"(["function"])");
    if (tool.find("function") == nullptr) tool.refuse("function", "is missing");
    Fields function = tool.nested("function");
    function.required_text("name");
    function.object("parameters");
    function.boolean("strict");
  });
  if (const Json* tools = fields.array("tools")) chat.tools = *tools;

  if (const Json* value = fields.find("tool_choice"); value == nullptr || value->is_string()) {
    chat.tool_choice = read_tool_mode(fields, "tool_choice");
    return;
  }
  Fields choice = fields.nested("tool_choice");
  if (choice.one_of("type", {"function", "allowed_tools"}) != "allowed_tools") {
    chat.tool_choice = ToolChoice::kRequired;
    chat.tool_name = choice.nested("function").required_text("name");
    return;
  }
  Fields allowed = choice.nested("allowed_tools");
  std::vector<std::string> names;
  allowed.for_each("tools", [&](Fields& tool) { names.push_back(tool.nested("function").required_text("name")); });
  keep_only_tools(chat, std::move(names));
  chat.tool_choice = read_tool_mode(allowed, "mode");
}

ApiCall read_chat_call(Fields& fields, const ServedModel& model) {
  ApiCall call = read_settings(fields, model);
  call.choices = read_choice_count(fields);
  call.settings.top_logprobs = read_top_logprobs(fields);
  fields.skip({"store"});
  fields.allow_only("modalities", R"([["text"]])");
  fields.allow_only("echo", "[false]");
  fields.forbid("audio", "the model writes only text");
  fields.forbid("functions", "give them as 'tools'");
  if (fields.find("web_search_options") != nullptr)
    fields.refuse("web_search_options", "is not supported; leave it out");

  Chat chat = read_chat_settings(fields);
  const Json* messages = fields.array("messages");
  if (messages == nullptr || messages->empty()) fields.refuse("messages", "must hold at least one message");
  chat.messages = *messages;
  read_chat_tools(fields, chat);
  Fields format = fields.nested("response_format"), holder = format.nested("json_schema");
  chat.schema = read_output_format(format, holder);

  call.input = std::move(chat);
  call.writer = std::make_unique<ChatWriter>(fields, call, model);
  return call;
}

}  // namespace

const Protocol kChatProtocol = {read_chat_call, openai_error,
                                [](const PromptTooLong& error) { return openai_too_long(error, "messages"); }};

}  // namespace bitsmith
