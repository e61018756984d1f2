#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "text/tool_history.h"

namespace bitsmith {

namespace {

constexpr std::string_view kProbeTool =
    R"([{"type": "function", "function": {"name": "look", "description": "ProbeTool",
    "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}, "required": ["word"]}}}])";

struct Probe {
  // A letter for each message: u user, a answer, r result, and c a call. Calls in a row are one turn, with any
  // answer before them.
  std::string_view turns;
  std::vector<unsigned> remedies;  // tried in this order
  std::string_view id_start = "call0000";
};

// Every text is a word of its own, so that its absence shows.
Json probe_chat(const Probe& probe, std::vector<std::string>& words) {
  Json chat = Json::array();
  int calls = 0, results = 0;
  for (const char letter : probe.turns) {
    const std::string& word = words.emplace_back(fmt::format("Probe{}x", words.size()));
    const char* role = letter == 'u' ? "user" : letter == 'r' ? "tool" : "assistant";
    if (letter != 'c' || chat.back()["role"] != role)
      chat.push_back({{"role", role}, {"content", letter == 'c' ? Json() : Json(word)}});
    if (letter == 'r') chat.back()["tool_call_id"] = fmt::format("{}{}", probe.id_start, results++);
    if (letter != 'c') continue;
    chat.back()["tool_calls"].push_back({{"id", fmt::format("{}{}", probe.id_start, calls++)},
                                         {"type", "function"},
                                         {"function", {{"name", "look"}, {"arguments", dump_json({{"word", word}})}}}});
  }
  return chat;
}

}  // namespace

unsigned find_history_mends(const ChatTemplate& chat_template, const ChatOptions& options) {
  const Json tools = Json::parse(kProbeTool);
  const std::string& source = chat_template.source(options);
  // A model may have a second template for chats with tools.
  const Json* offered = &chat_template.source({&tools}) == &source ? &tools : nullptr;
  const auto shows_all = [&](const Probe& probe, unsigned mends) {
    std::vector<std::string> words;
    if (offered != nullptr && probe.turns == "u") words.emplace_back("ProbeTool");
    try {
      const Json chat = HistoryMender(mends, source).mend(probe_chat(probe, words), offered);
      const std::string prompt = chat_template.render(chat, {offered});
      return std::ranges::all_of(words, [&](const std::string& word) { return contains(prompt, word); });
    } catch (const Error&) {
      return false;
    }
  };
  const unsigned all_text = kCallsAsText | kResultsAsUser;
  const Probe probes[] = {
      {"u", {kToolsInSystemMessage, kToolsInSystemMessage | kSystemAsUser}},
      {"ucrcrau", {kCallsAsText, kResultsAsUser, all_text}},
      {"uccrrccrrau", {kOneCallInATurn, kCallsAsText, all_text}},
      {"uacracr", {kTextBeforeCalls, kCallsAsText, all_text}},
      {"ucru", {kTextJoinsResult}},
      {"ucr", {kShortCallIds}, "a_longer_call_id_"},
  };
  unsigned mends = 0;
  for (const Probe& probe : probes) {
    if (shows_all(probe, mends)) continue;
    const auto remedy =
        std::ranges::find_if(probe.remedies, [&](unsigned more) { return shows_all(probe, mends | more); });
    if (remedy != probe.remedies.end()) mends |= *remedy;
  }
  return mends;
}

}  // namespace bitsmith
