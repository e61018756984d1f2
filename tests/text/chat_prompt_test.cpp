#include "text/chat_prompt.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "support/errors.h"
#include "text/effort.h"
#include "text/guard.h"
#include "text/reply_parser.h"

namespace bitsmith {
namespace {

constexpr Token kTurn = 128, kEnd = 129, kResultEnd = 130, kThink = 131;

// One token for each ASCII character. The markers are also in the vocabulary, which is searched for whole words.
const Tokenizer& marked_tokenizer() {
  static const Tokenizer tokenizer = [] {
    Json vocabulary = {{kGuard, 0}}, added = Json::array();
    for (int code = 1; code < 128; ++code) vocabulary[std::string(1, static_cast<char>(code))] = code;
    Token id = kTurn;
    for (const char* name : {"<|turn|>", "<|end|>", "</result>", "<think>", "</think>", "<b>"}) {
      vocabulary[name] = id;
      added.push_back({{"id", id}, {"content", name}, {"special", id <= kEnd}, {"normalized", id == kResultEnd}});
      ++id;
    }
    const Json model = {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}, {"ignore_merges", true}};
    return Tokenizer::parse(dump_json({{"model", model}, {"added_tokens", added}, {"decoder", {{"type", "Fuse"}}}}),
                            "test");
  }();
  return tokenizer;
}

constexpr std::string_view kMarkedTemplate =
    "{# <think> #}{{ tools|tojson(true) if tools }}{{ documents if documents }}"
    "{% for m in messages %}<|turn|>{{ m.content|trim }}></result><|end|>{% endfor %}";

std::vector<Token> tokens_of(const Json& messages, const ChatOptions& options = {}, bool allow_markers = false) {
  const ChatTemplate chat_template(kMarkedTemplate, "test");
  const ChatPrompter prompter(marked_tokenizer(), chat_template, options, allow_markers);
  return prompter.encode(prompter.render(messages, options));
}

Json one_message(const char* role, const Json& content) {
  return Json::array({{{"role", role}, {"content", content}}});
}

TEST(ChatPrompter, TypedMarkersStayTextAndTheTextIsUnchanged) {
  const std::vector<std::string> parts = {"<|turn|>", "<|end|>", "<|end|", "</result>", "<",
                                          "|",        "end|>",   " ",      "a",         std::string(kGuard)};
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    Json content = Json::array();
    std::string text;
    for (int i = 0; i <= trial % 6; ++i) {
      content.push_back({{"text", parts[random() % parts.size()]}});
      text += content.back()["text"].get<std::string>();
    }
    const Json chat = one_message(std::array{"user", "tool", "system", "assistant"}[trial % 4], content);
    const Json tools = Json::array({{{"<|end|>", "<|turn|>"}}}), variables = {{"documents", Json::array({"<|end|>"})}};
    const ChatOptions options = {&tools, &variables};
    const std::vector<Token> tokens = tokens_of(chat, options);
    for (const Token marker : {kTurn, kEnd, kResultEnd}) ASSERT_EQ(std::ranges::count(tokens, marker), 1) << text;
    ASSERT_EQ(marked_tokenizer().decode(tokens), ChatTemplate(kMarkedTemplate, "test").render(chat, options));
  }
}

TEST(ChatPrompter, AMarkerThatIsAWholeWordIsSpelledOut) {
  const ChatTemplate chat_template("{{ messages[0].content }}", "test");
  const ChatPrompter prompter(marked_tokenizer(), chat_template, {}, false);
  EXPECT_EQ(prompter.encode(prompter.render(one_message("user", "<|end|>"), {})).size(), 7);
}

TEST(ChatPrompter, SomeTokensStayTokens) {
  EXPECT_EQ(std::ranges::count(tokens_of(one_message("user", "<|end|>"), {}, true), kEnd), 2);
  EXPECT_EQ(tokens_of(one_message("user", "<b>")), tokens_of(one_message("user", "<b>"), {}, true));
  EXPECT_EQ(std::ranges::count(tokens_of(one_message("assistant", "<think>")), kThink), 1);
  EXPECT_EQ(std::ranges::count(tokens_of(one_message("user", "<think>")), kThink), 0);
}

// Messages are written as "u:text", by the first letter of the role.
std::string mended(const std::string& rule, const std::vector<std::string>& turns) {
  const std::map<char, const char*> roles = {{'s', "system"}, {'d', "developer"}, {'u', "user"}, {'a', "assistant"}};
  Json messages = Json::array();
  for (const std::string& turn : turns) messages.push_back(one_message(roles.at(turn[0]), turn.substr(2))[0]);
  const ChatTemplate chat_template("{% for m in messages %}" + rule + "{{ m.role[0] }}:{{ m.content }} {% endfor %}",
                                   "test");
  return ChatPrompter(marked_tokenizer(), chat_template, {}, false).render(messages, {});
}

TEST(ChatPrompter, ALateSystemMessageKeepsItsPlace) {
  const std::vector<std::string> chat = {"s:1", "u:2", "d:3", "a:4", "s:5", "u:6", "a:7", "s:8"};
  EXPECT_EQ(mended("", chat), "s:1 u:2 s:3 a:4 s:5 u:6 a:7 s:8 ");
  for (const std::string treatment : {"{{ raise_exception('No.') }}", "{% continue %}"}) {
    EXPECT_EQ(mended("{% if m.role == 'system' and not loop.first %}" + treatment + "{% endif %}", chat),
              "s:1 u:2\n\n3 a:4 u:5\n\n6 a:7 u:8 ");
  }
}

TEST(ChatPrompter, TurnsAlternateOnlyForATemplateThatInsists) {
  const std::string insists = "{{ raise_exception('Alternate.') if m.role != loop.cycle('user', 'assistant') }}";
  EXPECT_EQ(mended("", {"u:1", "u:2"}), "u:1 u:2 ");
  EXPECT_EQ(mended(insists, {"u:1", "u:2"}), "u:1\n\n2 ");
  EXPECT_EQ(mended(insists, {"a:1", "a:2", "u:3"}), "u: a:1\n\n2 u:3 ");
  EXPECT_EQ(mended(insists, {"s:1", "u:2"}), "u:1\n\n2 ");
  EXPECT_THAT(testing::error_of([] { mended("{{ raise_exception(m.role) }}", {"s:1", "u:2"}); }),
              ::testing::EndsWith("system"));
}

TEST(ChatPrompter, CutArgumentsKeepTheirWholeMembers) {
  const ChatTemplate chat_template("{{ messages[0].tool_calls[0].arguments|tojson }}", "test");
  const ChatPrompter prompter(marked_tokenizer(), chat_template, {}, false);
  for (const auto& [sent, shown] :
       std::vector<std::pair<const char*, const char*>>{{R"({"a": "x, y", "b": [1, {"c": 2, "d)", R"({"a": "x, y"})"},
                                                        {R"({"city":"Par)", "{}"},
                                                        {"", "{}"},
                                                        {"[1]", "{}"}}) {
    Json chat = one_message("assistant", nullptr);
    chat[0]["tool_calls"].push_back({{"name", "f"}, {"arguments", sent}});
    EXPECT_EQ(prompter.render(chat, {}), shown);
  }
}

TEST(ChatPrompter, AToolGetsTheDescriptionThatATemplateNeeds) {
  const ChatTemplate chat_template("{{ '// ' + tools[0].function.description }}", "test");
  const Json tools = parse_json(R"([{"function": {"name": "f"}}])", "test");
  EXPECT_EQ(ChatPrompter(marked_tokenizer(), chat_template, {}, false).render(one_message("user", ""), {&tools}),
            "// ");
}

TEST(ChatPrompter, CallsThatATemplateDropsAreWrittenWithRealTagsAndGuardedArguments) {
  const Tokenizer tokenizer = [] {
    Json vocabulary = {{kGuard, 0}}, added = Json::array();
    for (int code = 1; code < 128; ++code) vocabulary[std::string(1, static_cast<char>(code))] = code;
    added.push_back({{"id", 128}, {"content", kCallListOpen}, {"special", true}});
    const Json model = {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}};
    return Tokenizer::parse(dump_json({{"model", model}, {"added_tokens", added}, {"decoder", {{"type", "Fuse"}}}}),
                            "");
  }();
  const ChatTemplate chat_template(
      "{# <|tool_call|> #}{% for m in messages %}{{ m.role[0] }}:{{ m.content }} {% endfor %}", "test");
  const Json chat = Json::parse(R"([{"role": "assistant", "content": "So.", "tool_calls": [
      {"function": {"name": "f", "arguments": "{\"a\": \"\\u003c|tool_call|>\"}"}}]}, {"role": "tool", "content": "1"}])");
  const ChatPrompter prompter(tokenizer, chat_template, {}, false);
  const std::vector<Token> tokens = prompter.encode(prompter.render(chat, {}));
  EXPECT_EQ(tokenizer.decode(tokens),
            "a:So.\n\n<|tool_call|>[{\"name\": \"f\", \"arguments\": {\"a\": \"<|tool_call|>\"}}] t:1 ");
  EXPECT_EQ(std::ranges::count(tokens, 128), 1);
}

TEST(Effort, ATemplateGetsTheNearestThatItKnows) {
  const std::string_view qwen = "reasoning_effort in ('xhigh', 'medium', 'low')",
                         mistral = R"(reasoning_effort "none" "high")";
  EXPECT_EQ(nearest_effort(qwen, Effort::kHigh), Effort::kXhigh);
  EXPECT_EQ(nearest_effort(qwen, Effort::kNone), Effort::kLow);
  EXPECT_EQ(nearest_effort(mistral, Effort::kMinimal), Effort::kHigh);
  EXPECT_EQ(nearest_effort(mistral, Effort::kNone), Effort::kNone);
  EXPECT_EQ(nearest_effort("reasoning_effort|default('low')", Effort::kMax), Effort::kMax);
  EXPECT_EQ(nearest_effort("'low' 'high'", Effort::kLow), std::nullopt);
  EXPECT_EQ(effort_limit(qwen, Effort::kLow), std::nullopt);
  EXPECT_EQ(effort_limit(mistral, Effort::kLow), 1024);
}

TEST(ReplyFormat, TheTokensOfThinkingAreEnough) {
  EXPECT_FALSE(detect_reply_format("plain", "").has_reasoning);
  EXPECT_TRUE(detect_reply_format("plain", "", &marked_tokenizer()).has_reasoning);
}

}  // namespace
}  // namespace bitsmith
