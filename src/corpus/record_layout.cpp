#include "corpus/record_layout.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "base/error.h"

namespace bitsmith {

namespace {

bool has_string(const Json& record, const char* key) { return record.contains(key) && record[key].is_string(); }
bool has_list(const Json& record, const char* key) {
  return record.contains(key) && record[key].is_array() && !record[key].empty();
}
std::string string_or_empty(const Json& record, const char* key) {
  return has_string(record, key) ? record[key].get<std::string>() : std::string();
}

Json text_record(const std::string& text) { return Json::object({{"text", text}}); }
Json turn(const std::string& role, const std::string& content) {
  return Json::object({{"role", role}, {"content", content}});
}

Json exchange(const std::string& request, const std::string& reply) {
  Json messages = Json::array({turn("user", request)});
  if (!reply.empty()) messages.push_back(turn("assistant", reply));
  return Json::object({{"messages", std::move(messages)}});
}

// Bare function schemas get OpenAI's wrapper, which templates expect.
Json chat_record(const Json& messages, const Json& record, const char* tools_key) {
  Json chat = Json::object({{"messages", messages}});
  if (!has_list(record, tools_key)) return chat;
  for (const Json& tool : record[tools_key]) {
    chat["tools"].push_back(tool.contains("function") ? tool
                                                      : Json::object({{"type", "function"}, {"function", tool}}));
  }
  return chat;
}

Json share_gpt_messages(const Json& conversations) {
  Json messages = Json::array();
  for (const Json& entry : conversations) {
    if (!has_string(entry, "from")) {
      messages.push_back(entry);
      continue;
    }
    const std::string from = entry["from"];
    messages.push_back(turn(from == "human" ? "user"
                            : from == "gpt" ? "assistant"
                                            : from,
                            string_or_empty(entry, "value")));
  }
  return messages;
}

Json instruction_record(const Json& record) {
  const Json& example = has_list(record, "instances") ? record["instances"][0] : record;
  const std::string input = string_or_empty(example, has_string(example, "input") ? "input" : "context");
  return exchange(string_or_empty(record, "instruction") + (input.empty() ? "" : "\n\n" + input),
                  string_or_empty(example, has_string(example, "output") ? "output" : "response"));
}

Json text_and_code(const Json& record) {
  std::string text = record["text"];
  if (!has_string(record, "code")) return text_record(text);
  text += "\n" + string_or_empty(record, "code");
  if (has_list(record, "test_list")) {
    for (const Json& test : record["test_list"]) {
      if (test.is_string()) text += "\n" + test.get<std::string>();
    }
  }
  return text_record(text);
}

}  // namespace

Json standard_record(const Json& record, std::string_view where) {
  if (record.is_string()) return text_record(record.get<std::string>());
  if (has_list(record, "messages")) return chat_record(record["messages"], record, "tools");
  if (has_list(record, "conversations"))
    return chat_record(share_gpt_messages(record["conversations"]), record, "tools");
  if (has_string(record, "text")) return text_and_code(record);
  if (has_list(record, "question") && record["question"][0].is_array() && !record["question"][0].empty()) {
    return chat_record(record["question"][0], record, "function");
  }
  if (has_string(record, "instruction")) return instruction_record(record);
  if (has_string(record, "prompt") && has_string(record, "canonical_solution")) {
    return text_record(string_or_empty(record, "prompt") + string_or_empty(record, "canonical_solution"));
  }
  constexpr std::pair<const char*, const char*> kExchanges[] = {
      {"question", "answer"}, {"prompt", "completion"}, {"prompt", "response"}};
  for (const auto& [request, reply] : kExchanges) {
    if (has_string(record, request) && has_string(record, reply)) {
      return exchange(string_or_empty(record, request), string_or_empty(record, reply));
    }
  }
  if (has_string(record, "content")) return text_record(string_or_empty(record, "content"));
  fail(ErrorKind::kInput, R"({}: the record holds no text or chat; write {{"text": "..."}} or {{"messages": [...]}})",
       where);
}

}  // namespace bitsmith
