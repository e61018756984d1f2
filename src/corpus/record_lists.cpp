#include "corpus/record_lists.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "corpus/field_names.h"

namespace bitsmith {

namespace {

bool is_list_of_turns(const Json& value) { return value.is_array() && !value.empty() && role_of_turn(value.front()); }

bool are_columns(const Json& object) {
  const size_t length = object.front().size();
  const auto is_column = [&](const Json& value) {
    return value.is_array() && value.size() == length && !is_list_of_turns(value);
  };
  if (length < 2 || !std::all_of(object.begin(), object.end(), is_column)) return false;
  const auto has = [&](Field field) { return find_field(object, field) != nullptr; };
  const bool is_exchange = (has(Field::kRequest) || has(Field::kInput)) && (has(Field::kReply) || has(Field::kUnread));
  // A category may be called "text" too, but none is a list of numbers or ids.
  const auto& members = object.get_ref<const Json::object_t&>();
  const bool has_labels = std::ranges::any_of(members, [](const auto& member) {
    return !may_list_records(member.first) || !holds_records(member.first, member.second);
  });
  return is_exchange ||
         (has_labels && std::ranges::any_of(members, [](const auto& member) { return names_text(member.first); }));
}

}  // namespace

bool is_text_or_record(const Json& value) {
  if (value.is_string()) return is_prose(value.get_ref<const std::string&>());
  return value.is_object() && std::ranges::any_of(value.get_ref<const Json::object_t&>(),
                                                  [](const auto& member) { return names_text(member.first); });
}

bool may_list_records(std::string_view name) {
  constexpr Field kAside[] = {Field::kMetadata, Field::kUnread,  Field::kTests,
                              Field::kSystem,   Field::kHistory, Field::kInstances};
  return std::ranges::none_of(kAside, [&](Field field) { return names_field(name, field); });
}

bool holds_records(std::string_view name, const Json& value) {
  if (!value.is_structured() || value.empty()) return false;
  // A category may be called "history" or "language" too.
  if (!may_list_records(name) && !(value.is_array() && is_text_or_record(value.front()))) return false;
  if (value.is_array()) {
    const Json& first = value.front();
    const bool defines_tool =
        names_field(name, Field::kTools) && (first.contains("function") || first.contains("name"));
    return !defines_tool && !role_of_turn(first) && (first.is_string() || first.is_structured());
  }
  return std::ranges::any_of(value.get_ref<const Json::object_t&>(),
                             [](const auto& member) { return holds_records(member.first, member.second); });
}

LoneObject classify_lone_object(const Json& object) {
  if (!object.is_object() || object.empty()) return LoneObject::kRecord;
  if (are_columns(object)) return LoneObject::kColumns;
  int lists = 0, known = 0, aside = 0;
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
    if (holds_records(name, value)) {
      ++(may_list_records(name) ? lists : aside);
      known += names_text(name) ? 1 : 0;
    } else if (names_text(name) && !value.empty()) {
      return LoneObject::kRecord;
    }
  }
  if (lists == 0) return aside > 0 ? LoneObject::kLists : LoneObject::kRecord;
  // One record may have its text as a list of lines, or its request and reply each as a list.
  const bool is_exchange = lists == known && find_field(object, Field::kReply) != nullptr;
  return (lists == 1 && known == 1) || is_exchange ? LoneObject::kRecord : LoneObject::kLists;
}

}  // namespace bitsmith
