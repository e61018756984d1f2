#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "bindings.h"
#include "text/chat_template.h"
#include "text/detokenizer.h"
#include "text/reply_parser.h"

namespace bitsmith {

namespace {

// What chats are made of is read in place, which is several times as fast as JSON text. `dumps` spells out the rest.
Json json_of(nb::handle value, const nb::callable& dumps, int depth = 0) {
  if (depth > kMaxJsonDepth)
    fail(ErrorKind::kInput, "the conversation is nested more than {} levels deep", kMaxJsonDepth);
  if (value.is_none()) return {};
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  // A lone surrogate has no UTF-8.
  if (std::string_view text; nb::try_cast(value, text)) return text;
  if (PyList_CheckExact(value.ptr())) {
    Json items = Json::array();
    for (const nb::handle item : value) items.push_back(json_of(item, dumps, depth + 1));
    return items;
  }
  const auto is_name = [](nb::handle key) { return PyUnicode_CheckExact(key.ptr()) && PyUnicode_IS_ASCII(key.ptr()); };
  if (PyDict_CheckExact(value.ptr()) && nb::len(value) <= kMaxJsonKeys &&
      std::all_of(value.begin(), value.end(), is_name)) {
    Json::object_t members;
    members.reserve(nb::len(value));
    for (const auto& [key, item] : nb::borrow<nb::dict>(value))
      members.emplace_back(nb::cast<std::string_view>(key), json_of(item, dumps, depth + 1));
    return members;
  }
  return parse_python_json(nb::cast<std::string>(dumps(value)), "the conversation");
}

std::string render_chat(const ChatTemplate& chat_template, nb::handle messages, nb::handle tools, nb::handle variables,
                        const nb::callable& dumps, bool add_generation_prompt, bool continue_final_message) {
  const Json chat = json_of(messages, dumps), offered = json_of(tools, dumps), given = json_of(variables, dumps);
  const nb::gil_scoped_release no_gil;
  return chat_template.render(chat, {&offered, &given, add_generation_prompt, continue_final_message});
}

// The calls in a whole reply, as pairs of a name and JSON.
std::vector<std::pair<std::string, std::string>> read_calls(std::string_view template_source, std::string_view reply,
                                                            std::string_view tools_json) {
  const Json tools = parse_python_json(tools_json, "tools");
  ReplyParser parser({detect_reply_format(template_source, "").tool_syntax}, &tools);
  Reply parsed = parser.add(reply);
  parsed.append(parser.finish(Ending::kByModel));
  std::vector<std::pair<std::string, std::string>> calls;
  for (ToolCall& call : parsed.tool_calls) calls.emplace_back(std::move(call.name), std::move(call.arguments));
  return calls;
}

}  // namespace

void bind_text(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> no_gil;
  nb::class_<Tokenizer>(module, "Tokenizer")
      .def_static(
          "load", [](const std::string& folder) { return Tokenizer::load(folder); }, no_gil)
      .def(
          "encode",
          [](const Tokenizer& self, std::string_view text, bool add_special) {
            return self.encode(text, add_special ? AddSpecial::kAlways : AddSpecial::kNo);
          },
          no_gil)
      .def(
          "decode",
          [](const Tokenizer& self, const std::vector<Token>& tokens, bool skip_special) {
            return self.decode(tokens, skip_special ? SkipSpecial::kYes : SkipSpecial::kNo);
          },
          no_gil)
      .def("size", &Tokenizer::size)
      .def("token_name", &Tokenizer::token_name)
      .def("find_token", &Tokenizer::find_token)
      .def("is_special", &Tokenizer::is_special)
      .def("fingerprint", &Tokenizer::fingerprint, no_gil)
      .def("model_size", &Tokenizer::model_size)
      .def("named_token", &Tokenizer::named_token)
      .def(
          "encode_prompt",
          [](const Tokenizer& self, std::string_view text) { return self.encode(text, AddSpecial::kYes); }, no_gil)
      .def("stop_tokens",
           [](const Tokenizer& self) { return std::vector(self.stop_tokens().begin(), self.stop_tokens().end()); });
  nb::class_<ChatTemplate>(module, "ChatTemplate")
      .def_static(
          "load", [](const std::string& folder) { return ChatTemplate::load(folder); }, no_gil)
      .def_static("parse", [](std::string_view source) { return ChatTemplate(source, "chat_template"); })
      .def("source", [](const ChatTemplate& self) { return self.source(); })
      .def("source_for_tools",
           [](const ChatTemplate& self) {
             const Json tools = Json::array({Json::object()});
             return self.source({.tools = &tools});
           })
      .def("render", &render_chat, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  nb::class_<Detokenizer>(module, "Detokenizer")
      .def(nb::init<Tokenizer>())
      .def("add", &Detokenizer::add)
      .def("finish", &Detokenizer::finish);
  module.def("read_calls", &read_calls, no_gil);
  module.def("call_tags", [](std::string_view template_source) {
    const ToolSyntax syntax = detect_reply_format(template_source, "").tool_syntax;
    return std::pair(syntax.channels != nullptr ? "" : syntax.open, syntax.close);
  });
}

}  // namespace bitsmith
