#include "corpus/record_layout.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "corpus/chat_turns.h"
#include "corpus/padding.h"

namespace bitsmith {

namespace {

bool is_filled(const Json* value) {
  return value != nullptr && (value->is_string() ? !value->get_ref<const std::string&>().empty() : !value->empty());
}

bool is_text(const Json* value) {
  if (value == nullptr) return false;
  return value->is_string() || (value->is_array() && !value->empty() &&
                                std::all_of(value->begin(), value->end(), [](const Json& v) { return v.is_string(); }));
}

bool is_quoted_list(const Json& value) {
  if (!value.is_string()) return false;
  const auto& text = value.get_ref<const std::string&>();
  const size_t second = text.find_first_not_of(" \n", 1);
  return text.starts_with('[') && second != std::string::npos && std::string_view("{[\"]").find(text[second]) < 4;
}

[[noreturn]] void refuse_record(const Json& record, std::string_view where) {
  std::string names;
  for (auto item = record.begin(); record.is_object() && item != record.end() && names.size() < 100; ++item) {
    names += fmt::format("{}\"{:.60}\"", names.empty() ? " in " : ", ", item.key());
  }
  fail(ErrorKind::kInput, R"({}: the record holds no text or chat{}; write {{"text": "..."}} or {{"messages": [...]}})",
       where, names);
}

// Reads one object, and knows which of its fields it has taken.
class RecordReader {
 public:
  RecordReader(const Json& record, std::string_view where, Omissions& omissions)
      : record_(record), where_(where), omissions_(omissions) {}

  Json read() {
    Json result = read_layout();
    // What an unanswered request leaves over is probably its answer.
    const bool unanswered = result.is_object() && result["messages"].back()["role"] != "assistant";
    for (const auto& [name, value] : record_.get_ref<const Json::object_t&>()) {
      if (std::ranges::count(taken_, &value) == 0) omissions_.add_field(name, value, result, where_, unanswered);
    }
    return result;
  }

 private:
  const Json* find(Field field) const { return find_field(record_, field); }
  bool has(Field field) const { return is_filled(find(field)); }
  const Json& take(Field field) { return *taken_.emplace_back(find(field)); }

  std::string take_text(Field field) {
    if (!is_text(find(field))) return {};
    const Json& value = take(field);
    if (value.is_string()) return value.get<std::string>();
    std::string lines;
    for (const Json& line : value) lines += line.get_ref<const std::string&>() + "\n";
    lines.pop_back();
    return lines;
  }

  Json read_layout() {
    const auto has_text = [&](Field field) { return has(field) && is_text(find(field)); };
    if (has(Field::kTurns) && (!find(Field::kTurns)->is_string() || is_quoted_list(*find(Field::kTurns)))) {
      return read_chat();
    }
    if (has_text(Field::kText)) return with_code(Field::kText);
    if (has_text(Field::kRequest) && has_text(Field::kSolution)) {
      return take_text(Field::kRequest) + take_text(Field::kSolution);
    }
    const bool asks = has(Field::kRequest) || has(Field::kInput) || has(Field::kInstances);
    const Json* reply = find(Field::kReply);
    if (is_filled(reply) && (asks || (reply->is_array() && role_of_turn(reply->front())))) return read_chat();
    for (const Field field : {Field::kBody, Field::kTurns}) {
      if (has_text(field)) return take_text(field);
    }
    if (has_text(Field::kCode)) return has_text(Field::kRequest) ? with_code(Field::kRequest) : take_text(Field::kCode);
    if (asks) return read_chat();
    if (has_text(Field::kReply)) return take_text(Field::kReply);
    if (is_text(find(Field::kText))) return "";

    bool is_empty_row = record_.empty();
    for (const auto& [name, value] : record_.get_ref<const Json::object_t&>()) {
      if (!names_text(name)) continue;
      if (is_filled(&value)) refuse_record(record_, where_);
      is_empty_row = true;
    }
    if (!is_empty_row) refuse_record(record_, where_);
    return nullptr;
  }

  std::string with_code(Field description) {
    std::string text = take_text(description);
    if (!is_text(find(Field::kCode))) return text;
    text += "\n" + take_text(Field::kCode);
    return is_text(find(Field::kTests)) ? text + "\n" + take_text(Field::kTests) : text;
  }

  void append(const Json& value, std::string_view role) { append_turns(value, role, messages_, where_, omissions_); }

  void append_list(Field field) {
    const Json& value = take(field);
    if (!is_quoted_list(value)) return append(value, "user");
    append(parse_python_json(value.get_ref<const std::string&>(), where_), "user");
  }

  void append_request(const Json* input) {
    if (!has(Field::kRequest)) return is_filled(input) ? append(*taken_.emplace_back(input), "user") : void();
    const Json& request = take(Field::kRequest);
    if (!request.is_string() || !is_filled(input) || !input->is_string()) return append(request, "user");
    taken_.push_back(input);
    append(request.get<std::string>() + "\n\n" + input->get<std::string>(), "user");
  }

  void append_exchanges() {
    if (has(Field::kInstances) && find(Field::kInstances)->is_array()) {
      for (const Json& instance : take(Field::kInstances)) {
        const Json *input = find_field(instance, Field::kInput), *reply = find_field(instance, Field::kReply);
        if (input == nullptr && reply == nullptr) refuse_record(instance, where_);
        append_request(input);
        if (is_filled(reply)) append(*reply, "assistant");
        for (const auto& [name, value] : instance.get_ref<const Json::object_t&>()) {
          if (&value != input && &value != reply) omissions_.add_field(name, value, {}, where_);
        }
      }
      return;
    }
    // A preference pair may repeat the whole chat in its reply.
    const Json* reply = has(Field::kReply) ? find(Field::kReply) : nullptr;
    const auto opener = reply != nullptr && reply->is_array() ? role_of_turn(reply->front()) : std::nullopt;
    if (opener != "user" && opener != "system") append_request(find(Field::kInput));
    if (reply != nullptr) append(take(Field::kReply), "assistant");
  }

  Json read_chat() {
    if (has(Field::kSystem)) append(take(Field::kSystem), "system");
    if (has(Field::kHistory)) append_list(Field::kHistory);
    if (has(Field::kTurns)) {
      append_list(Field::kTurns);
      const bool answered = !messages_.empty() && messages_.back()["role"] == "assistant";
      if (!answered && has(Field::kReply)) append(take(Field::kReply), "assistant");
    } else {
      append_exchanges();
    }
    if (messages_.empty()) return nullptr;
    // Some sets keep the system prompt both beside the turns and among them.
    if (has(Field::kSystem) && messages_.size() > 1 && messages_[0] == messages_[1]) messages_.erase(0);
    Json chat = Json::object();
    chat["messages"] = std::move(messages_);
    const Json* tools = has(Field::kTools) ? &take(Field::kTools) : nullptr;
    if (tools != nullptr) chat["tools"] = standard_tools(*tools, where_);
    if (!is_padded(record_)) return chat;
    remove_padding(chat);
    // Arrow does not look inside a string.
    if (tools != nullptr && (tools->is_string() || tools->front().is_string()))
      chat["tools"] = standard_tools(*tools, where_);
    return chat;
  }

  const Json& record_;
  std::string_view where_;
  Omissions& omissions_;
  std::vector<const Json*> taken_;
  Json messages_ = Json::array();
};

}  // namespace

Json standard_record(const Json& record, std::string_view where, Omissions& omissions) {
  if (record.is_string() || record.is_null()) return record;
  if (record.is_object()) return RecordReader(record, where, omissions).read();
  if (!record.is_array() || (!record.empty() && !record[0].is_object())) refuse_record(record, where);
  return RecordReader(Json::object({{"messages", record}}), where, omissions).read();
}

}  // namespace bitsmith
