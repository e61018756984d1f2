#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "grammar/vocabulary.h"
#include "support/errors.h"
#include "support/tool_syntax.h"
#include "text/call_writer.h"

namespace bitsmith {
namespace {

using testing::allowed_tokens;
using testing::allows;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::Not;

const GrammarCompiler& reply_compiler() {
  static const GrammarCompiler compiler(testing::byte_tokenizer());
  return compiler;
}

const Json& two_tools() {
  static const Json tools = Json::parse(R"([
    {"type": "function", "function": {"name": "move", "strict": true, "parameters": {"type": "object",
      "properties": {"fast": {"type": "boolean"}, "way": {"enum": ["up", "down"]}, "code": {"pattern": "^[a-c]{2}$"},
                     "mark": {"type": ["string", "null"], "minLength": 1, "maxLength": 2},
                     "steps": {"type": "array", "items": {"$ref": "#/$defs/step"}, "maxItems": 2}},
      "required": ["way", "steps"], "$defs": {"step": {"type": "integer", "minimum": 1, "maximum": 9}}}}},
    {"type": "function", "function": {"name": "rest", "strict": true}}])");
  return tools;
}

// Any allowed token, with few spaces.
std::string random_reply(const std::shared_ptr<const Grammar>& grammar, std::mt19937& random) {
  GrammarMatcher matcher = testing::matcher_of(grammar);
  std::vector<Token> tokens;
  while (true) {
    const std::vector<Token> allowed = allowed_tokens(matcher);
    Token token = allowed[random() % allowed.size()];
    for (int retry = 0; retry < 4 && token <= ' '; ++retry) token = allowed[random() % allowed.size()];
    if (token == testing::kGrammarStop) return testing::byte_tokenizer().decode(tokens);
    EXPECT_TRUE(matcher.accept(token));
    tokens.push_back(token);
  }
}

void expect_valid_call(const ToolCall& call) {
  Json arguments = Json::parse(call.arguments);
  if (call.name == "rest") {
    EXPECT_EQ(call.arguments, "{}");
    return;
  }
  EXPECT_EQ(call.name, "move");
  EXPECT_TRUE(arguments["way"] == "up" || arguments["way"] == "down");
  EXPECT_TRUE(arguments.value("fast", Json(true)).is_boolean());
  EXPECT_THAT(arguments.value("code", "ab"), ::testing::MatchesRegex("[a-c]{2}"));
  if (arguments["mark"].is_string()) {
    EXPECT_THAT(arguments["mark"].get<std::string>().size(), ::testing::AllOf(::testing::Ge(1), ::testing::Le(12)));
  }
  EXPECT_THAT(dump_json(arguments["steps"]), ::testing::MatchesRegex(R"(\[([1-9](, ?[1-9])?)?\])"));
}

TEST(ReplyGrammar, AForcedCallInEachSyntaxIsReadBackWithValidArguments) {
  std::mt19937 random(1);
  for (const ToolSyntax& syntax : kToolSyntaxes) {
    ReplyFormat format{syntax};
    const OutputRules rules{.tools = &two_tools(), .tool_choice = ToolChoice::kRequired};
    const auto grammar = reply_compiler().compile(rules, format);
    format.has_reasoning = syntax.channels != nullptr;  // its parser then expects a header
    for (int trial = 0; trial < 6; ++trial) {
      const std::string text = random_reply(grammar, random);
      SCOPED_TRACE(fmt::format("{}: {}", syntax.name, text));
      ReplyParser parser(format, &two_tools());
      Reply reply = parser.add(text);
      reply.append(parser.finish());
      EXPECT_EQ(reply.content, "");
      EXPECT_FALSE(reply.tool_calls.empty());
      for (const ToolCall& call : reply.tool_calls) expect_valid_call(call);
    }
  }
}

constexpr std::string_view kXmlRest = "<tool_call>\n<function=rest>\n</function>\n</tool_call>";
constexpr std::string_view kXmlMove =
    "<tool_call>\n<function=move>\n<parameter=way>\nup\n</parameter>\n<parameter=steps>\n[1, "
    "2]\n</parameter>\n</function>\n</tool_call>";

TEST(ReplyGrammar, ToolChoiceDecidesWhatMayBeWritten) {
  const ReplyFormat xml{testing::syntax_of("Qwen3.5")};
  const std::string both = fmt::format("{}\n{}", kXmlMove, kXmlRest);
  const auto automatic = reply_compiler().compile({.tools = &two_tools()}, xml);
  EXPECT_TRUE(allows(automatic, "Just text."));
  EXPECT_TRUE(allows(automatic, "Going.\n\n" + both));
  EXPECT_FALSE(allows(automatic, "<tool_call>\n<function=move>\n</function>\n</tool_call>"));

  const auto required = reply_compiler().compile({.tools = &two_tools(), .tool_choice = ToolChoice::kRequired}, xml);
  EXPECT_TRUE(allows(required, both));
  EXPECT_FALSE(allows(required, "Just text."));
  const auto named =
      reply_compiler().compile({.tools = &two_tools(), .tool_choice = ToolChoice::kRequired, .tool_name = "rest"}, xml);
  EXPECT_TRUE(allows(named, kXmlRest));
  EXPECT_FALSE(allows(named, kXmlMove));
  EXPECT_FALSE(allows(reply_compiler().compile({.tools = &two_tools(), .parallel_calls = false}, xml), both));

  const auto either = reply_compiler().compile({.schema = &any_json_object(), .tools = &two_tools()}, xml);
  EXPECT_TRUE(allows(either, "{}") && allows(either, kXmlRest));
  EXPECT_FALSE(allows(either, "Just text."));
  EXPECT_EQ(reply_compiler().compile({.tools = &two_tools(), .tool_choice = ToolChoice::kNone}, xml), nullptr);
}

TEST(ReplyGrammar, OnlyAStrictToolIsRefusedForItsSchema) {
  Json tools = Json::parse(R"([{"name": "tag", "parameters": {"properties": {"text": {"type": "string", "minLength": 1},
      "tags": {"type": "array", "items": {"type": "integer"}, "uniqueItems": true}}, "required": ["tags"]}}])");
  const ReplyFormat xml{testing::syntax_of("Qwen3.5")};
  const OutputRules forced{.tools = &tools, .tool_choice = ToolChoice::kRequired};
  const auto call = [](std::string_view tags) {
    return fmt::format(
        "<tool_call>\n<function=tag>\n<parameter=text>\n<b>\n\"x\"\n</parameter>\n<parameter=tags>\n{}\n</"
        "parameter>\n</function>\n</tool_call>",
        tags);
  };
  EXPECT_EQ(reply_compiler().compile({.tools = &tools}, xml), nullptr);
  EXPECT_TRUE(allows(reply_compiler().compile(forced, xml), call("[1, 1]")));
  EXPECT_FALSE(allows(reply_compiler().compile(forced, xml), call("[true]")));
  EXPECT_THAT(testing::error_of([&] { reply_compiler().compile(forced); }), HasSubstr("known syntax"));
  tools[0]["strict"] = true;
  EXPECT_THAT(testing::error_of([&] { reply_compiler().compile(forced, xml); }),
              ::testing::AllOf(HasSubstr("\"tag\""), HasSubstr("uniqueItems")));
}

TEST(ReplyGrammar, ABoundedArgumentHoldsCodeInEverySyntax) {
  const std::string code = "<p>\"a\\\"</p>\n  é";
  for (const char* rule :
       {R"("maxLength": 15)", R"("minLength": 15, "maxLength": 15)", R"("pattern": "^<p>", "maxLength": 15)"}) {
    const Json tools = Json::parse(fmt::format(R"([{{"name": "save", "strict": true,
        "parameters": {{"properties": {{"code": {{"type": "string", {}}}}}}}}}])",
                                               rule));
    for (const ToolSyntax& syntax : kToolSyntaxes) {
      if (syntax.channels != nullptr) continue;
      const auto grammar = reply_compiler().compile({.tools = &tools, .tool_choice = ToolChoice::kRequired}, {syntax});
      const auto call = [&](const std::string& text) {
        const std::vector<ToolCall> calls = {{"save", dump_json({{"code", text}})}};
        return write_calls(calls, syntax, "", [](std::string_view tag) { return std::string(tag); });
      };
      EXPECT_TRUE(allows(grammar, call(code))) << call(code) << " for " << rule;
      EXPECT_FALSE(allows(grammar, call(code + "!"))) << syntax.name << " for " << rule;
    }
  }
}

TEST(ReplyGrammar, AnArgumentIsNeverReadBackAsAnInvalidValue) {
  const auto allows_value = [](const char* schema, std::string_view text) {
    const Json tools = Json::parse(
        fmt::format(R"([{{"name": "f", "strict": true, "parameters": {{"properties": {{"p": {}}}}}}}])", schema));
    return allows(
        reply_compiler().compile({.tools = &tools}, {testing::syntax_of("Qwen3.5")}),
        fmt::format("<tool_call>\n<function=f>\n<parameter=p>\n{}\n</parameter>\n</function>\n</tool_call>", text));
  };
  const char* mixed = R"({"type": ["string", "integer", "array"], "minimum": 1, "items": {"type": "string"}})";
  for (const char* text : {"1", "0 apples", R"(["a"])", "[1] a"}) EXPECT_TRUE(allows_value(mixed, text)) << text;
  for (const char* text : {"0", " 0", "[1]"}) EXPECT_FALSE(allows_value(mixed, text)) << text;
  for (const char* schema : {R"({"type": "integer"})", R"({"multipleOf": 7})", R"({"multipleOf": 1000})"}) {
    EXPECT_TRUE(allows_value(schema, "7000")) << schema;
    EXPECT_FALSE(allows_value(schema, "70000000000000000000000")) << schema;
  }
  EXPECT_THAT(testing::error_of([&] { allows_value(R"({"enum": ["1", 2]})", "1"); }), HasSubstr("another type"));
}

TEST(ReplyGrammar, ThinkingIsFreeAndComesFirst) {
  const OutputRules rules{.schema = &any_json_object()};
  const auto opened = reply_compiler().compile(rules, {.has_reasoning = true, .starts_in_reasoning = true});
  EXPECT_TRUE(allows(opened, "Not {JSON.\n</think>\n\n{}"));
  EXPECT_FALSE(allows(opened, "{}"));
  EXPECT_FALSE(allows(opened, "Hm.</think>Text"));
  const auto optional = reply_compiler().compile(rules, {.has_reasoning = true});
  EXPECT_TRUE(allows(optional, "{}") && allows(optional, "<think>\nHm.\n</think>\n\n{}"));
  const auto harmony =
      reply_compiler().compile(rules, detect_reply_format("<|channel|><|message|>", "<|start|>assistant"));
  EXPECT_FALSE(allows(harmony,
                      "<|channel|>analysis<|message|><|channel|>final<|message|>No.<|end|><|start|>assistant<|channel|>"
                      "final<|message|>{}"));
  EXPECT_TRUE(
      allows(harmony, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{}"));
}

TEST(ReplyGrammar, SpecialTokensComeOnlyWhereTheSyntaxHasThem) {
  const Json schema = {{"type", "string"}};
  GrammarMatcher text = testing::matcher_of(reply_compiler().compile({.schema = &schema}));
  ASSERT_TRUE(text.accept('"'));
  EXPECT_LT(allowed_tokens(text).back(), testing::kGrammarStop);
  ASSERT_TRUE(text.accept('"'));
  EXPECT_THAT(allowed_tokens(text), ::testing::ElementsAre(testing::kGrammarStop));

  GrammarMatcher call =
      testing::matcher_of(reply_compiler().compile({.tools = &two_tools()}, {testing::syntax_of("Mistral")}));
  EXPECT_THAT(allowed_tokens(call),
              ::testing::AllOf(Contains(testing::kGrammarCallMark), Not(Contains(testing::kGrammarTurnStart))));
}

}  // namespace
}  // namespace bitsmith
