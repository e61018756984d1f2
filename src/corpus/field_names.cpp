#include "corpus/field_names.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/log.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace bitsmith {

namespace {

using Names = std::vector<std::string_view>;

// Earlier names are preferred. docs/data.md lists the same.
const Names& names_of(Field field) {
  static const std::map<Field, Names> table = {
      {Field::kText, {"text"}},
      {Field::kBody, {"content", "document", "article", "body", "story", "passage", "sentence"}},
      {Field::kCode, {"code"}},
      {Field::kSolution, {"canonical_solution"}},
      {Field::kTests, {"test_list"}},
      {Field::kTurns, {"messages", "conversations", "conversation", "dialog", "dialogue", "chat", "turns", "contents"}},
      {Field::kSystem, {"system", "system_prompt", "system_message", "system_instruction", "systeminstruction"}},
      {Field::kHistory, {"history", "chat_history"}},
      {Field::kTools, {"tools", "functions", "function"}},
      {Field::kRequest, {"instruction", "question", "prompt", "query", "problem", "inputs", "human", "user"}},
      {Field::kInput, {"input", "context"}},
      {Field::kReply,
       {"output", "completion", "response", "chosen", "solution", "answer", "target", "targets", "assistant", "gpt",
        "bot"}},
      {Field::kInstances, {"instances"}},
      {Field::kRole, {"role", "from", "speaker"}},
      {Field::kContent, {"content", "value", "text", "parts", "message"}},
      {Field::kForTemplate, {"name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning", "thinking"}},
      {Field::kRecords, {"data", "records", "rows", "examples", "items", "train"}},
      {Field::kUnread, {"rejected", "choices", "options", "answers", "outputs", "responses"}},
      {Field::kMetadata,
       {"id", "name", "source", "url", "meta", "metadata", "license", "category", "lang", "language", "date",
        "timestamp", "model", "dataset", "split", "type", "tags"}},
  };
  return table.at(field);
}

bool same_name(std::string_view name, std::string_view lower) {
  return name.size() == lower.size() && std::ranges::equal(name, lower, {}, lower_letter);
}

bool names_any(std::string_view name, std::initializer_list<Field> fields) {
  return std::ranges::any_of(fields, [&](Field field) { return names_field(name, field); });
}

template <class Test>
bool any_string_in(const Json& value, const Test& test) {
  if (value.is_string()) return test(value.get_ref<const std::string&>());
  if (!value.is_structured()) return false;
  return std::any_of(value.begin(), value.end(), [&](const Json& item) { return any_string_in(item, test); });
}

}  // namespace

bool is_prose(std::string_view text) {
  const auto ascii =
      std::ranges::count_if(text, [](char c) { return lower_letter(c) >= 'a' && lower_letter(c) <= 'z'; });
  const auto other = std::ranges::count_if(text, is_utf8_continuation);
  return other >= 8 || (ascii >= 8 && text.find_first_of(" \n") != std::string_view::npos);
}

bool names_field(std::string_view name, Field field) {
  return std::ranges::any_of(names_of(field), [&](std::string_view known) { return same_name(name, known); });
}

bool names_text(std::string_view name) {
  return names_any(
      name, {Field::kText, Field::kBody, Field::kCode, Field::kTurns, Field::kRequest, Field::kInput, Field::kReply});
}

const Json* find_field(const Json& object, Field field) {
  if (!object.is_object()) return nullptr;
  const Json* blank = nullptr;
  for (const std::string_view known : names_of(field)) {
    for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
      if (!same_name(name, known)) continue;
      if (value.is_string() ? !value.get_ref<const std::string&>().empty() : !value.empty()) return &value;
      if (blank == nullptr) blank = &value;
    }
  }
  return blank;
}

std::optional<std::string_view> standard_role(std::string_view role) {
  static const std::pair<std::string_view, Names> roles[] = {
      {"user", {"user", "human", "prompter"}},
      {"assistant", {"assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bard", "bing"}},
      {"system", {"system", "developer"}},
      {"tool", {"tool", "observation", "function", "function_response", "tool_response", "ipython"}},
      {"tool_call", {"function_call", "tool_call"}},
  };
  for (const auto& [standard, names] : roles) {
    if (std::ranges::any_of(names, [&](std::string_view known) { return same_name(role, known); })) return standard;
  }
  return std::nullopt;
}

std::optional<std::string_view> role_of_turn(const Json& value) {
  const Json* role = find_field(value, Field::kRole);
  return role != nullptr && role->is_string() ? standard_role(role->get_ref<const std::string&>()) : std::nullopt;
}

void Omissions::warn_once(const std::string& message, std::string_view where) {
  constexpr size_t kMostWarnings = 20;
  if (said_.size() < kMostWarnings && said_.insert(message).second) warn("{}: {}", where, message);
}

void Omissions::add(const std::string& what, std::string_view where) {
  warn_once(what + " is left out, here and in later records; to have it read, move it into the text or the messages",
            where);
}

void Omissions::add_field(std::string_view name, const Json& value, const Json& kept, std::string_view where,
                          bool any_string) {
  if (names_field(name, Field::kMetadata) || name.ends_with("_id")) {
    // In a set of translations, "source" is half of the text.
    constexpr int kWordsOfALabel = 6;
    const bool is_sentence =
        value.is_string() && std::ranges::count(value.get_ref<const std::string&>(), ' ') >= kWordsOfALabel;
    if (!is_sentence || same_name(name, "license")) return;
  }
  any_string = any_string || names_text(name) ||
               names_any(name, {Field::kSystem, Field::kHistory, Field::kTools, Field::kRole, Field::kUnread});
  const auto is_lost = [&](const std::string& text) {
    if (text.empty() || !(any_string || is_prose(text))) return false;
    return !any_string_in(kept, [&](const std::string& has) { return has.find(text) != std::string::npos; });
  };
  if (any_string_in(value, is_lost)) add(fmt::format("the field \"{:.60}\"", name), where);
}

}  // namespace bitsmith
