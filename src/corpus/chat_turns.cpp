#include "corpus/chat_turns.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "base/error.h"

namespace bitsmith {

namespace {

constexpr size_t kMostTurns = 65'536;

bool is_empty_string(const Json& value) { return value.is_string() && value.get_ref<const std::string&>().empty(); }

Json unquoted(const Json& value, std::string_view where, std::string_view what) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  return text.empty() ? Json() : parse_python_json(text, fmt::format("{}: {}", where, what));
}

// A list or one item, of functions or of calls, each in the wrapper that templates expect.
void append_functions(const Json& value, Json& list, std::string_view where, std::string_view what) {
  Json items = unquoted(value, where, what);
  if (!items.is_array()) items = Json::array({std::move(items)});
  for (const Json& entry : items) {
    Json item = unquoted(entry, where, what);
    if (item.is_null()) continue;
    if (!item.is_object()) fail(ErrorKind::kInput, "{}: {} must be JSON objects, each with a name", where, what);
    if (item.contains("function") && item["function"].is_null()) item.erase("function");
    list.push_back(item.contains("function") ? std::move(item)
                                             : Json::object({{"type", "function"}, {"function", std::move(item)}}));
  }
}

class TurnReader {
 public:
  TurnReader(Json& messages, std::string_view where, Omissions& omissions)
      : messages_(messages), where_(where), omissions_(omissions) {}

  void read(const Json& value, std::string_view role) {
    if (value.is_null()) return;
    if (messages_.size() >= kMostTurns) {
      fail(ErrorKind::kInput, "{}: a chat has more than {} turns; split it into several records", where_, kMostTurns);
    }
    // A list of turns may lack their roles, and must not then be joined as parts.
    if (value.is_array() && !(is_parts(value) && value[0].contains("type"))) return read_list(value, role);
    if (const Json* named = find_field(value, Field::kRole)) return read_turn(value, *named);
    if (const Json* reply = find_field(value, Field::kReply)) return read_exchange(value, *reply);
    const Json* content = find_field(value, Field::kContent);
    if (value.is_object() && (content == nullptr || role.empty())) refuse_turn("role");
    Json message = Json::object({{"role", role}, {"content", ""}});
    add_content(content != nullptr ? *content : value, message);
    if (content != nullptr) name_unread_fields(value, message["content"], content);
    messages_.push_back(std::move(message));
  }

 private:
  static bool is_text_part(const Json& value) {
    if (!value.contains("text")) return false;
    const auto filled = std::count_if(value.begin(), value.end(), [](const Json& member) { return !member.is_null(); });
    return filled <= (value.contains("type") ? 2 : 1);
  }
  static bool is_parts(const Json& list) { return !list.empty() && is_text_part(list[0]); }

  [[noreturn]] void refuse_turn(std::string_view missing) const {
    fail(ErrorKind::kInput, R"({}: turn {} has no {}; write {{"role": "user", "content": "..."}})", where_,
         messages_.size() + 1, missing);
  }

  void read_list(const Json& list, std::string_view role) {
    if (role == "assistant" && list.size() > 1 && list[0].is_string()) {
      omissions_.add("every reply but the first", where_);
      return read(list[0], role);
    }
    bool users_turn = role != "assistant";
    for (const Json& item : list) {
      if (item.is_number() || item.is_boolean()) refuse_turn("role");
      read(item, item.is_object()                ? ""
                 : role == "system"              ? role
                 : users_turn || item.is_array() ? "user"
                                                 : "assistant");
      users_turn = !users_turn;
    }
  }

  void read_exchange(const Json& pair, const Json& reply) {
    const Json* system = find_field(pair, Field::kSystem);
    const Json* request = find_field(pair, Field::kRequest);
    if (request == nullptr) request = find_field(pair, Field::kInput);
    if (request == nullptr) refuse_turn("role");
    if (system != nullptr && !is_empty_string(*system)) read(*system, "system");
    read(*request, "user");
    read(reply, "assistant");
    for (const auto& [name, value] : pair.get_ref<const Json::object_t&>()) {
      if (&value != system && &value != request && &value != &reply) omissions_.add_field(name, value, {}, where_);
    }
  }

  void read_turn(const Json& turn, const Json& named) {
    if (!named.is_string()) refuse_turn("role");
    const auto& given = named.get_ref<const std::string&>();
    const auto role = standard_role(given);
    if (!role) {
      omissions_.warn_once(fmt::format("the role \"{:.60}\" is unknown, so the chat template gets it as it is; "
                                       "the usual ones are system, user, assistant and tool",
                                       given),
                           where_);
    }
    const Json* content = find_field(turn, Field::kContent);
    Json message = Json::object({{"role", role.value_or(given)}, {"content", ""}});
    for (const auto& [name, value] : turn.get_ref<const Json::object_t&>()) {
      if (&value == &named || &value == content || value.is_null()) continue;
      if (name == "tool_calls" || name == "function_call") {
        add_calls(value, message);
      } else {
        message.emplace(name, Json(value));
        if (!names_field(name, Field::kForTemplate)) omissions_.add_field(name, value, {}, where_);
      }
    }
    if (content == nullptr && !message.contains("tool_calls")) refuse_turn("content");
    if (role == "tool_call") message["role"] = "assistant";
    if (content != nullptr) role == "tool_call" ? add_calls(*content, message) : add_content(*content, message);
    // Anthropic and Gemini put results in a user's turn, which may hold nothing else.
    if (!std::exchange(found_result_, false) || !is_empty_string(message["content"]))
      messages_.push_back(std::move(message));
  }

  void name_unread_fields(const Json& object, const Json& kept, const Json* taken) {
    for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
      if (&value != taken) omissions_.add_field(name, value, kept, where_);
    }
  }

  void add_calls(const Json& calls, Json& message) const {
    append_functions(calls, message["tool_calls"], where_, "the tool calls");
  }

  void add_content(const Json& content, Json& message) {
    if (content.is_null()) return;
    if (content.is_array() && (message["role"] != "tool" || is_parts(content))) {
      for (const Json& part : content) add_content(part, message);
    } else if (content.is_object() && (message["role"] != "tool" || is_text_part(content))) {
      add_part(content, message);
    } else {
      message["content"].get_ref<std::string&>() +=
          content.is_string() ? content.get<std::string>() : dump_json(content);
    }
  }

  void add_part(const Json& part, Json& message) {
    const Json& type = member_or_null(part, "type");
    if (type == "tool_use") {
      add_calls({{"name", member_or_null(part, "name")}, {"arguments", member_or_null(part, "input")}}, message);
    } else if (const Json& call = member_or_null(part, "functionCall"); !call.is_null()) {
      add_calls({{"name", member_or_null(call, "name")}, {"arguments", member_or_null(call, "args")}}, message);
    } else if (type == "tool_result") {
      add_result(member_or_null(part, "content"));
    } else if (!member_or_null(part, "functionResponse").is_null()) {
      add_result(member_or_null(part["functionResponse"], "response"));
    } else if (type == "thinking") {
      message["reasoning_content"] = member_or_null(part, "thinking");
    } else if (const Json* text = find_field(part, Field::kContent); text != nullptr && !text->is_null()) {
      add_content(*text, message);
      name_unread_fields(part, message["content"], text);
    } else {
      omissions_.add(fmt::format("content of type {:.60}", type.is_null() ? "unknown" : dump_json(type)), where_);
    }
  }

  void add_result(const Json& content) {
    Json result = Json::object({{"role", "tool"}, {"content", ""}});
    add_content(content, result);
    messages_.push_back(std::move(result));
    found_result_ = true;
  }

  Json& messages_;
  std::string_view where_;
  Omissions& omissions_;
  bool found_result_ = false;
};

}  // namespace

void append_turns(const Json& value, std::string_view role, Json& messages, std::string_view where,
                  Omissions& omissions) {
  TurnReader(messages, where, omissions).read(value, role);
}

Json standard_tools(const Json& value, std::string_view where) {
  Json tools = Json::array();
  append_functions(value, tools, where, "the tools");
  return tools;
}

}  // namespace bitsmith
