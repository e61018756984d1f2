#include "corpus/padding.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>

#include "corpus/field_names.h"

namespace bitsmith {

namespace {

bool is_or_lists(const Json& value, const std::string& text) {
  return std::any_of(value.begin(), value.end(), [&](const Json& item) { return item == text; });
}

bool is_nullable(const Json& schema) {
  const Json& choices = member_or_null(schema, schema.contains("anyOf") ? "anyOf" : "oneOf");
  return is_or_lists(member_or_null(schema, "type"), "null") || member_or_null(schema, "nullable") == true ||
         (choices.is_array() && std::any_of(choices.begin(), choices.end(), is_nullable));
}

bool has_odd_null(const Json& value) {
  if (!value.is_object()) return value.is_array() && std::any_of(value.begin(), value.end(), has_odd_null);
  return std::ranges::any_of(value.get_ref<const Json::object_t&>(), [](const auto& member) {
    const auto& [key, inner] = member;
    if (key == "properties" && std::any_of(inner.begin(), inner.end(), std::mem_fn(&Json::is_null))) return true;
    const bool may_hold_null =
        key == "default" || key == "const" || key == "arguments" || key == "args" || key == "input";
    return !may_hold_null && (inner.is_null() ? !names_field(key, Field::kContent) : has_odd_null(inner));
  });
}

template <class Keep>
void erase_nulls(Json& object, const Keep& keep) {
  for (auto member = object.begin(); member != object.end();) {
    member = member->is_null() && !keep(member.key()) ? object.erase(member) : std::next(member);
  }
}

void clean_definition(Json& value) {
  if (!value.is_structured()) return;
  if (value.is_object())
    erase_nulls(value, [&](const std::string& key) { return key == "default" && is_nullable(value); });
  for (Json& inner : value) clean_definition(inner);
}

void clean_arguments(Json& value, const Json& schema) {
  if (value.is_array()) {
    for (Json& item : value) clean_arguments(item, member_or_null(schema, "items"));
  } else if (value.is_object()) {
    erase_nulls(value, [&](const std::string& key) { return is_or_lists(member_or_null(schema, "required"), key); });
    for (auto& [key, inner] : value.get_ref<Json::object_t&>())
      clean_arguments(inner, member_or_null(member_or_null(schema, "properties"), key));
  }
}

void clean_call(Json& call, const Json& tools) {
  Json& function = call["function"];
  const auto named = std::find_if(tools.begin(), tools.end(), [&](const Json& tool) {
    return member_or_null(member_or_null(tool, "function"), "name") == member_or_null(function, "name");
  });
  const Json definition = named != tools.end() ? member_or_null(*named, "function") : Json();
  if (function.contains("arguments")) clean_arguments(function["arguments"], member_or_null(definition, "parameters"));
  for (Json* object : {&function, &call}) {
    if (object->is_object()) erase_nulls(*object, [](const std::string&) { return false; });
  }
}

}  // namespace

bool is_padded(const Json& record) { return std::any_of(record.begin(), record.end(), has_odd_null); }

void remove_padding(Json& chat) {
  if (chat.contains("tools")) clean_definition(chat["tools"]);
  for (Json& message : chat["messages"]) {
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) clean_call(call, member_or_null(chat, "tools"));
  }
}

}  // namespace bitsmith
