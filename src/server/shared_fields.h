#pragma once

#include "server/api_call.h"
#include "server/fields.h"

// The fields that every protocol takes, as its own or as extensions that other local servers have made common.
namespace bitsmith {

// The fields that a request and generation_config.json both have. One that is absent keeps its value.
void read_common_sampling(Fields& fields, Sampling& sampling);
// The model's name, sampling, stop strings, the answer's length and `stream`.
ApiCall read_settings(Fields& fields, const ServedModel& model);
// Thinking and the template's variables.
Chat read_chat_settings(Fields& fields);

std::optional<Effort> read_effort(Fields& fields, std::string_view name);
// From `type`, and for "json_schema" from `holder`'s `schema`. Nothing for plain text.
std::optional<Json> read_output_format(Fields& format, Fields& holder);

// A tool as chat templates take it, from a flat definition whose schema is under `schema_name`.
Json read_function(Fields& definition, std::string_view schema_name);
// "auto", "none" or "required".
// Any of `modes` but "auto" and "none" asks for a call.
ToolChoice read_tool_mode(Fields& fields, std::string_view name,
                          std::initializer_list<std::string_view> modes = {"auto", "none", "required", "any"});
void keep_only_tools(Chat& chat, std::vector<std::string> names);

// Builds a chat's messages from a protocol's items. What the assistant does in a row is one turn.
class ChatBuilder {
 public:
  explicit ChatBuilder(Json& messages) : messages_(messages) {}

  void add_text(std::string_view role, std::string text);
  void add_thinking(std::string_view text);
  // The arguments are an object, or its text.
  void add_call(std::string id, std::string name, Json arguments);
  void add_result(std::string call_id, std::string text);

 private:
  Json& assistant_turn();

  Json& messages_;
};

// On a line of its own.
void append_block(std::string& text, std::string_view block);
// The text in a block of a message. One that has none, such as an image, gives a line that says so: clients send the
// whole history each time, so an error would end the conversation for good.
std::string read_block_text(Fields& block, ApiCall& call);
// A string, or a list of blocks. Those of an answer `run_on`, since citations cut its sentences.
std::string read_text_blocks(Fields& fields, std::string_view name, ApiCall& call, bool run_on = false);

}  // namespace bitsmith
