#include "text/tool_history.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "base/sha256.h"
#include "base/strings.h"
#include "text/call_writer.h"
#include "text/tool_calls.h"

namespace bitsmith {

namespace {

constexpr size_t kShortIdLength = 9;

const ToolSyntax& commonest_syntax() { return *std::ranges::find(kToolSyntaxes, CallBody::kJson, &ToolSyntax::body); }

bool has_calls(const Json& message) { return !member_or_null(message, "tool_calls").empty(); }
bool is_result(const Json& message) { return message.at("role") == "tool"; }
Json text_message(std::string_view role, std::string text) { return {{"role", role}, {"content", std::move(text)}}; }

// Templates look for a turn's results right after it. Clients may put each call in a message of its own, or the user's
// text between two results.
Json results_follow_calls(Json messages) {
  Json turns = Json::array(), waiting = Json::array();  // what came after the last calls or result
  bool after_calls = false;
  for (Json& message : messages) {
    const bool from_assistant = message["role"] == "assistant";
    if (!from_assistant && !is_result(message) && after_calls) {
      waiting.push_back(std::move(message));
      continue;
    }
    if (from_assistant) {
      for (Json& held : std::exchange(waiting, Json::array())) turns.push_back(std::move(held));
      after_calls = has_calls(message);
    }
    if (from_assistant && after_calls && !turns.empty() && has_calls(turns.back()) && message_text(message).empty()) {
      for (Json& call : message["tool_calls"]) turns.back()["tool_calls"].push_back(std::move(call));
    } else {
      turns.push_back(std::move(message));
    }
  }
  for (Json& held : waiting) turns.push_back(std::move(held));
  return turns;
}

Json text_before_calls(Json messages) {
  Json turns = Json::array();
  for (Json& message : messages) {
    if (has_calls(message)) {
      if (std::string text = message_text(message); !text.empty())
        turns.push_back(text_message("assistant", std::move(text)));
      message["content"] = nullptr;
    }
    turns.push_back(std::move(message));
  }
  return turns;
}

// Each call is followed by its own result: the one with its id, or else the next.
Json one_call_in_a_turn(Json messages) {
  Json turns = Json::array();
  for (size_t next = 0; next < messages.size();) {
    Json turn = std::move(messages[next++]);
    if (member_or_null(turn, "tool_calls").size() < 2) {
      turns.push_back(std::move(turn));
      continue;
    }
    Json calls = std::move(turn["tool_calls"]);
    std::map<Json, size_t> places;
    for (size_t place = 0; place < calls.size(); ++place) places.emplace(member_or_null(calls[place], "id"), place);
    places.erase(Json());
    std::vector<Json> results(calls.size());
    for (size_t count = 0; next < messages.size() && is_result(messages[next]); ++next, ++count) {
      const auto known = places.find(member_or_null(messages[next], "tool_call_id"));
      results[known != places.end() ? known->second : std::min(count, calls.size() - 1)].push_back(
          std::move(messages[next]));
    }
    for (size_t place = 0; place < calls.size(); ++place) {
      turn["tool_calls"] = Json::array({std::move(calls[place])});
      turns.push_back(std::exchange(turn, {{"role", "assistant"}, {"content", nullptr}}));
      for (Json& result : results[place]) turns.push_back(std::move(result));
    }
  }
  return turns;
}

Json text_joins_result(Json messages) {
  Json turns = Json::array();
  for (Json& message : messages) {
    if (!turns.empty() && is_result(turns.back()) && (message["role"] == "user" || is_system(message))) {
      append_text(turns.back(), message);
    } else {
      turns.push_back(std::move(message));
    }
  }
  return turns;
}

Json results_as_user(Json messages) {
  Json turns = Json::array();
  bool after_result = false;
  for (Json& message : messages) {
    const bool result = is_result(message);
    if (result)
      message = text_message("user", fmt::format("<tool_response>\n{}\n</tool_response>", message_text(message)));
    if (after_result && message["role"] == "user") {
      append_text(turns.back(), message);
    } else {
      turns.push_back(std::move(message));
    }
    after_result = result;
  }
  return turns;
}

void shorten_id(Json& holder, const char* key) {
  if (!holder.contains(key) || !holder[key].is_string()) return;
  auto& id = holder[key].get_ref<std::string&>();
  if (id.size() != kShortIdLength) id = Sha256().add(id).finish().substr(0, kShortIdLength);
}

}  // namespace

bool is_system(const Json& message) { return message.at("role") == "system" || message.at("role") == "developer"; }

void append_text(Json& message, const Json& more) {
  if (!message["content"].is_string()) message["content"] = message_text(message);
  auto& text = message["content"].get_ref<std::string&>();
  const std::string added = message_text(more);
  text += (text.empty() || added.empty() ? "" : "\n\n") + added;
}

Json system_as_user(const Json& messages, size_t first) {
  Json folded = Json::array();
  bool after_system = false;
  for (size_t i = 0; i < messages.size(); ++i) {
    const bool folds = i >= first && is_system(messages[i]);
    const bool joins = folds || (after_system && messages[i].at("role") == "user");
    if (joins && !folded.empty() && folded.back()["role"] == "user") {
      append_text(folded.back(), messages[i]);
    } else {
      folded.push_back(messages[i]);
      if (folds) folded.back()["role"] = "user";
    }
    after_system = folds;
  }
  return folded;
}

HistoryMender::HistoryMender(unsigned mends, std::string_view template_source)
    : mends_(mends), source_(template_source) {}

const ToolSyntax& HistoryMender::own_syntax() const {
  if (!own_syntax_) own_syntax_ = detect_reply_format(source_, "").tool_syntax;
  return *own_syntax_;
}

ToolSyntax HistoryMender::taught_syntax() const {
  const ToolSyntax& own = own_syntax();
  return own.exists() || (mends_ & kToolsInSystemMessage) == 0 ? own : commonest_syntax();
}

std::string HistoryMender::calls_text(const Json& calls) {
  std::vector<ToolCall> list;
  for (const Json& call : calls) {
    const Json& function = function_of(call);
    const Json& arguments = member_or_null(function, "arguments");
    list.push_back({function["name"].get<std::string>(), arguments.is_string() ? arguments.get<std::string>()
                                                         : arguments.is_null() ? "{}"
                                                                               : dump_json(arguments)});
  }
  if (std::random_device random; stand_in_.empty())
    stand_in_ = fmt::format("TAG{:08x}{:08x}{:08x}", random(), random(), random());
  const ToolSyntax& own = own_syntax();
  const bool is_text = own.exists() && own.channels == nullptr;
  return write_calls(list, is_text ? own : commonest_syntax(), source_, [&](std::string_view tag) {
    if (tag.empty()) return std::string();
    if (std::ranges::count(tags_, tag) == 0) tags_.push_back(tag);
    return fmt::format("{}{}x", stand_in_, std::ranges::find(tags_, tag) - tags_.begin());
  });
}

void HistoryMender::list_tools(Json& messages, const Json& tools) {
  std::string text = "You may call these tools:\n";
  for (const Json& tool : tools) text += "\n" + dump_json(function_of(tool));
  const Json example = {{"name", "tool_name"}, {"arguments", {{"parameter", "value"}}}};
  text +=
      "\n\nWrite a call in exactly this form, with the tool's own name and parameters, and then wait for its result:\n";
  text += calls_text(Json::array({example}));
  const auto first_turn = std::find_if_not(messages.begin(), messages.end(), is_system);
  messages.insert(first_turn, text_message("system", std::move(text)));
}

Json HistoryMender::mend(Json messages, const Json* tools) {
  const auto needs = [&](HistoryMend mend) { return (mends_ & mend) != 0; };
  const bool lists_tools = needs(kToolsInSystemMessage) && tools != nullptr && !tools->empty();
  if (lists_tools) list_tools(messages, *tools);
  if (lists_tools && needs(kSystemAsUser)) messages = system_as_user(messages, 0);
  messages = results_follow_calls(std::move(messages));
  if (needs(kTextBeforeCalls)) messages = text_before_calls(std::move(messages));
  if (needs(kOneCallInATurn)) messages = one_call_in_a_turn(std::move(messages));
  if (needs(kTextJoinsResult)) messages = text_joins_result(std::move(messages));
  if (needs(kResultsAsUser)) messages = results_as_user(std::move(messages));
  for (Json& message : messages) {
    if (needs(kShortCallIds)) shorten_id(message, "tool_call_id");
    if (!has_calls(message)) continue;
    for (Json& call : message["tool_calls"]) {
      if (needs(kShortCallIds)) shorten_id(call, "id");
    }
    if (!needs(kCallsAsText)) continue;
    append_text(message, text_message("assistant", calls_text(message["tool_calls"])));
    message.erase("tool_calls");
  }
  return messages;
}

std::string HistoryMender::with_tags(std::string prompt) const {
  for (size_t i = 0; i < tags_.size(); ++i) prompt = replaced(prompt, fmt::format("{}{}x", stand_in_, i), tags_[i]);
  return prompt;
}

}  // namespace bitsmith
