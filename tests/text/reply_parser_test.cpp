#include "text/reply_parser.h"

#include <gmock/gmock.h>

#include <bit>
#include <nlohmann/json.hpp>
#include <random>

#include "base/utf8.h"
#include "support/tool_syntax.h"
#include "text/call_writer.h"

namespace bitsmith {
namespace {

constexpr ReplyFormat kThinkingXml = {testing::syntax_of("Qwen3.5"), true, true},
                      kPlainXml = {testing::syntax_of("Qwen3.5")};
constexpr ReplyFormat kQwen3Reply = {testing::syntax_of("Qwen3"), true}, kLlamaReply = {testing::syntax_of("Llama 3")};
constexpr ReplyFormat kGraniteReply = {testing::syntax_of("Granite 3")};

const Json& offered_tools() {
  static const Json tools = parse_json(R"([{"type": "function", "function": {"name": "f", "parameters": {"properties": {
      "int": {"type": "integer"}, "text": {"type": "string"}, "flag": {"type": "boolean"}, "list": {"type": "array"},
      "any": {"anyOf": [{"type": "integer"}, {"type": "null"}]}, "pick": {"enum": ["1", "2"]},
      "ref": {"$ref": "#/$defs/n"}, "cycle": {"$ref": "#/$defs/c"}},
      "$defs": {"n": {"type": "integer"}, "c": {"$ref": "#/$defs/c"}}}}},
      {"type": "function", "function": {"name": "exact", "strict": true}}])",
                                       "test");
  return tools;
}

// As reasoning|content|call|call...
std::string split_reply(const ReplyFormat& format, std::string_view text, size_t piece = 1 << 20,
                        Ending ending = Ending::kCut) {
  ReplyParser parser(format, &offered_tools());
  Reply reply;
  for (size_t start = 0; start < text.size(); start += piece) reply.append(parser.add(text.substr(start, piece)));
  reply.append(parser.finish(ending));
  std::string parts = reply.reasoning + "|" + reply.content;
  for (const ToolCall& call : reply.tool_calls) parts += "|" + call.name + call.arguments;
  return parts;
}

std::string whole_turn(const ReplyFormat& format, std::string_view text) {
  return split_reply(format, text, 1 << 20, Ending::kByModel);
}

std::string xml_call(const std::string& key, const std::string& value) {
  return "<tool_call>\n<function=f>\n<parameter=" + key + ">\n" + value + "\n</parameter>\n</function>\n</tool_call>";
}

TEST(ReplyParser, DetectsTheFormat) {
  const std::string_view source = "<think> <tool_call> <function=";
  EXPECT_TRUE(detect_reply_format(source, "a\n<think>\n").starts_in_reasoning);
  EXPECT_FALSE(detect_reply_format(source, "<think>\n\n</think>\n\n").has_reasoning);
  EXPECT_EQ(detect_reply_format(source, "").tool_syntax.name, "Qwen3.5");
  EXPECT_EQ(detect_reply_format("<tool_call>", "").tool_syntax.name, "Qwen3");
  EXPECT_EQ(detect_reply_format("<|start_header_id|> tool_calls", "").tool_syntax.name, "Llama 3");
}

TEST(ReplyParser, SplitsReasoningFromContent) {
  EXPECT_EQ(split_reply(kThinkingXml, "a < b\n</think>\n\n  c <think>\n"), "a < b|  c <think>\n");
  EXPECT_EQ(split_reply(kThinkingXml, "cut </thi"), "cut </thi|");
  EXPECT_EQ(split_reply(kQwen3Reply, "<think>\na\n</think>\n\nb"), "a|b");
  EXPECT_EQ(split_reply(kQwen3Reply, "\n<b>"), "|\n<b>");
}

TEST(ReplyParser, TypesValuesByTheSchema) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"int", "10", "10"},
      {"any", "10", "10"},
      {"ref", "10.0", "10"},
      {"text", "10", "\"10\""},
      {"pick", "1", "\"1\""},
      {"int", "3.1-beta", "\"3.1-beta\""},
      {"flag", "True", "true"},
      {"any", "None", "null"},
      {"list", "[1, \"a\"]", "[1,\"a\"]"},
      {"list", "['a', (True, None), {'k': \"it's\"}]", R"(["a",[true,null],{"k":"it's"}])"},
      {"list", "['a, 'b']", R"("['a, 'b']")"},
      {"text", "['a']", R"("['a']")"},
      {"cycle", "1", "1"},
      {"unknown", "1", "\"1\""},
      {"text", "    a\n", R"("    a\n")"},
      {"text", "null", "\"null\""},
      {"text", "</parameter>x</tool_call>", "\"</parameter>x</tool_call>\""}};
  for (const auto& [key, text, json] : cases) {
    EXPECT_EQ(split_reply(kPlainXml, xml_call(key, text)), "||f{\"" + key + "\":" + json + "}");
  }
}

TEST(ReplyParser, ACutCallIsNeverOffered) {
  const std::string call = xml_call("int", "1");
  for (size_t size = 0; size < call.size(); ++size) {
    EXPECT_EQ(split_reply(kPlainXml, call.substr(0, size)), "|" + call.substr(0, size));
  }
}

TEST(ReplyParser, ACallInAThinkBlockCountsOnlyIfTheTurnEndsThere) {
  const std::string call = xml_call("int", "1");
  EXPECT_EQ(split_reply(kThinkingXml, "a\n" + call + "\n" + call + "\n"), R"(a||f{"int":1}|f{"int":1})");
  EXPECT_EQ(split_reply(kThinkingXml, "a " + call + "\n</think>b"), "a " + call + "|b");
  EXPECT_EQ(split_reply(kThinkingXml, "a</think>\n\nb\n\n" + call), R"(a|b|f{"int":1})");
}

TEST(ReplyParser, ReadsJsonCalls) {
  const auto tagged = [](const std::string& json) {
    return split_reply(kQwen3Reply, "<tool_call>" + json + "</tool_call>");
  };
  EXPECT_EQ(tagged(R"( {"name": "f", "arguments": {"a": "\"</tool_call>"}} )"), R"(||f{"a":"\"</tool_call>"})");
  EXPECT_EQ(tagged("{x}"), "|<tool_call>{x}</tool_call>");
  EXPECT_EQ(split_reply(kLlamaReply, R"(<|python_tag|>{"name": "f", "parameters": {"a": "}"}}; {"name": "f"})"),
            R"(||f{"a":"}"}|f{})");
  EXPECT_EQ(split_reply(kLlamaReply, R"({"name": "Ada"})"), R"(|{"name": "Ada"})");
}

TEST(ReplyParser, ReadsAListOfCalls) {
  EXPECT_EQ(detect_reply_format("answer with <|tool_call|> and a list", "").tool_syntax.name, "Granite 3");
  const std::string list = R"([{"arguments": {"list": [1], "text": "}]"}, "name": "f"}, {"name": "f"}])";
  for (const std::string tag : {"<|tool_call|>", "<tool_call> "}) {
    const std::string reply = tag + list;
    EXPECT_EQ(split_reply(kGraniteReply, "Sure. " + reply + "\n", 3), R"(|Sure.|f{"list":[1],"text":"}]"}|f{})");
    for (size_t size = 0; size < reply.size(); ++size) {
      EXPECT_EQ(split_reply(kGraniteReply, reply.substr(0, size)), "|" + reply.substr(0, size));
    }
  }
  for (const std::string text : {"<|tool_call|>[]", R"(<|tool_call|>[{"name": "f"}, 1])", "<|tool_call|> no"}) {
    EXPECT_EQ(split_reply(kGraniteReply, text), "|" + text);
  }
}

// A template's marks, and a reply that thinks "hm", says "ok" and calls f twice.
struct Dialect {
  std::string_view marks, reply;
};
constexpr Dialect kDialects[] = {
    {"<think> <tool_call> <arg_key>",
     "<think>hm</think>ok\n<tool_call>f\n<arg_key>text</arg_key>\n<arg_value>1 "
     "</tool_call>é</arg_value><arg_key>list</arg_key>"
     "<arg_value>[1.5, {\"k\": null}]</arg_value>\n</tool_call><tool_call>f</tool_call>"},
    {"<|channel> <channel|> <|tool_call>",
     R"(<|channel>thought
hm
<channel|>ok<|tool_call>call:f{text:<|"|>1 </tool_call>é<|"|>,list:[1.5,{k:null}]}<tool_call|><|tool_call>call:f{}<tool_call|>)"},
    {"[THINK] [TOOL_CALLS]",
     R"([THINK]hm[/THINK]ok[TOOL_CALLS]f[ARGS]{"text": "1 </tool_call>é", "list": [1.5, {"k": null}]}[TOOL_CALLS]f[CALL_ID]a1[ARGS]{})"},
    {"[THINK] [TOOL_CALLS]",
     R"([THINK]hm[/THINK]ok[TOOL_CALLS] [{"name": "f", "arguments": {"text": "1 </tool_call>é", "list": [1.5, {"k": null}]}}, {"name": "f"}])"},
    {"</think> <｜tool▁calls▁begin｜>",
     R"(<think>hm</think>ok<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f
```json
{"text": "1 </tool_call>é", "list": [1.5, {"k": null}]}
```<｜tool▁call▁end｜>
<｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>)"},
    {"</think> List of tools: ",
     R"(<think>hm</think>ok<|tool_call_start|>[f(text='1 </tool_call>\xe9', list=(1.5, {'k': None})), f()]<|tool_call_end|>)"},
    {"<think> <function_calls>",
     R"(<think>hm</think>ok<function_calls>f(text="1 </tool_call>\u00e9", list=[1.5, {"k": null}])
f()</function_calls>)"},
    {"<think> <minimax:tool_call>",
     R"(<think>hm</think>ok
<minimax:tool_call>
<invoke name="f">
<parameter name="text">1 </tool_call>é</parameter>
<parameter name="list">[1.5, {"k": null}]</parameter>
</invoke>
<invoke name="f"></invoke>
</minimax:tool_call>)"},
    {" to= <atem:function_calls>",
     R"( to=self<|message|>hm<|eom|><|start|>assistant to=user<|message|>ok<|eom|><|start|>assistant to=f<|message|>)"
     R"(<atem:function_calls><atem:invoke name="f"><atem:parameter name="text">1 </tool_call>é</atem:parameter>)"
     R"(<atem:parameter name="list">[1.5, {"k": null}]</atem:parameter></atem:invoke></atem:function_calls><|eom|>)"
     R"(<|start|>assistant to=f<|message|><atem:function_calls><atem:invoke name="f"></atem:invoke></atem:function_calls>)"},
    {"<|channel|> <|message|>",
     R"(<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary<|message|>ok<|end|>)"
     R"(<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>)"
     R"({"text": "1 </tool_call>é", "list": [1.5, {"k": null}]}<|call|>)"
     R"(<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{})"},
};

ReplyFormat format_of(const Dialect& dialect) { return detect_reply_format(dialect.marks, "<|start|>assistant"); }

TEST(ReplyParser, ReadsEachFamilysCallsAndThinking) {
  for (const Dialect& dialect : kDialects) {
    for (const size_t piece : {1, 7, 1000}) {
      EXPECT_EQ(split_reply(format_of(dialect), dialect.reply, piece),
                R"(hm|ok|f{"text":"1 </tool_call>é","list":[1.5,{"k":null}]}|f{})");
    }
  }
}

TEST(ReplyParser, NoFamilyOffersACutCallOrLosesItsText) {
  for (const Dialect& dialect : kDialects) {
    const size_t start = dialect.reply.find("1.5");
    for (size_t end = start + 3; end < dialect.reply.find('k', start); ++end) {
      const std::string parts = split_reply(format_of(dialect), dialect.reply.substr(0, end));
      EXPECT_THAT(parts, ::testing::StartsWith("hm|ok"));
      EXPECT_THAT(parts, ::testing::EndsWith(std::string(dialect.reply.substr(start - 9, end - start + 9))));
    }
  }
}

TEST(ReplyParser, DamagedCallsGiveJsonOrText) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 800; ++trial) {
    const Dialect& dialect = kDialects[trial % std::size(kDialects)];
    std::string text(dialect.reply);
    text.replace(random() % text.size(), random() % 4, text.substr(random() % text.size(), random() % 9));
    text = repair_utf8(text);
    ASSERT_EQ(split_reply(format_of(dialect), text, 3), split_reply(format_of(dialect), text)) << text;
    ReplyParser parser(format_of(dialect), &offered_tools());
    for (const ToolCall& call : parser.add(text).tool_calls) EXPECT_TRUE(Json::parse(call.arguments).is_object());
  }
}

TEST(ReplyParser, ReadsPythonsLiterals) {
  const auto read = [](const std::string& calls) {
    return split_reply({testing::syntax_of("OLMo 3")}, "<function_calls>" + calls + "</function_calls>");
  };
  EXPECT_EQ(read(R"(a.b(x='it's', y=True, z=-2e3, u="\ud83d\ude00\q",))"),
            R"(||a.b{"x":"it's","y":true,"z":-2000.0,"u":"😀\\q"})");
  EXPECT_EQ(read(R"py(f(a="""x, "y")""", b=(1), c=(1,), d=-.5, e='\101\/', g=""))py"),
            R"py(||f{"a":"x, \"y\")","b":1,"c":[1],"d":-0.5,"e":"A\\/","g":""})py");
  for (const std::string& unreadable :
       {std::string(R"(f(a="x" "y"))"), std::string("f(1)"), std::string("f(x=y)"), "f(x=" + std::string(5000, '[')}) {
    EXPECT_EQ(read(unreadable), "|<function_calls>" + unreadable + "</function_calls>");
  }
}

TEST(ReplyParser, ReadsGemmasLooseStringsOnlyWhereTheyAreClear) {
  const auto reply = [](const std::string& members) { return "<|tool_call>call:f{" + members + "}<tool_call|>"; };
  const auto read = [&](const std::string& members) {
    return split_reply({testing::syntax_of("Gemma 4")}, reply(members));
  };
  EXPECT_EQ(read(R"(n:1,a:Tokyo, Japan<|"|>,b:celsius,c="x",d:true,e:kelvin)"),
            R"(||f{"n":1,"a":"Tokyo, Japan","b":"celsius","c":"x","d":true,"e":"kelvin"})");
  for (const std::string unclear : {"a:x,y", "a:x,y,b:1", "a:x:y"}) EXPECT_EQ(read(unclear), "|" + reply(unclear));
}

TEST(ReplyParser, AnUnclosedArgumentDoesNotSwallowTheNextCall) {
  const std::string text =
      "<tool_call>f<arg_key>a</arg_key><arg_value>1</tool_call>"
      "<tool_call>f<arg_key>b</arg_key><arg_value>2</arg_value></tool_call>";
  EXPECT_EQ(split_reply({testing::syntax_of("GLM")}, text), "|" + text);
}

constexpr const char* kFunction = "<function=f>\n<parameter=int>\n1\n</parameter>\n</function>";
constexpr const char* kJsonCall = R"({"name": "f", "arguments": {"int": 1}})";

TEST(ReplyParser, RecoversCallsWhoseMeaningIsClear) {
  const std::string function = kFunction, json = kJsonCall, open = "<tool_call>\n", close = "\n</tool_call>";
  const std::string python = "{'name': 'f', 'arguments': {'int': 1,}}", call = R"(|f{"int":1})";
  for (const ReplyFormat& format : {kPlainXml, kQwen3Reply, ReplyFormat{testing::syntax_of("GLM")}}) {
    for (const std::string& body : {function, json}) {
      EXPECT_EQ(whole_turn(format, body), "|" + call);
      for (const std::string& text : {open + body + close, body + close, open + body}) {
        EXPECT_EQ(whole_turn(format, "Sure.\n\n" + text), "|Sure." + call) << text;
      }
      EXPECT_EQ(whole_turn(format, open + body + "\n" + open + body + close), "|" + call + call);
      EXPECT_EQ(whole_turn(format, body + close + "\nDone"),
                format.tool_syntax.name == "GLM" ? "|" + body + close + "\nDone" : "|\nDone" + call);
    }
    EXPECT_EQ(whole_turn(format, open + python + close), "|" + call);
  }
  for (const auto& [syntax, text] : std::vector<std::pair<ToolSyntax, std::string>>{
           {testing::syntax_of("Qwen3.5"), "<tool_call><function=f><parameter=int>1</function></tool_call>"},
           {testing::syntax_of("Llama 3"), R"(<function=f>{"int": 1}</function>)"},
           {testing::syntax_of("Granite 3"), "<|tool_call|>" + json},
           {testing::syntax_of("Granite 3"), "[" + json + "]"},
           {testing::syntax_of("GLM"), "f\n<arg_key>int</arg_key><arg_value>1</arg_value></tool_call>"},
           {testing::syntax_of("Gemma 4"), "<|tool_call>call:f{int:1}"},
           {testing::syntax_of("Gemma 4"), "call:f{int:1}<tool_call|>"},
           {testing::syntax_of("Mistral"), R"(f[ARGS]{"int": 1})"},
           {testing::syntax_of("DeepSeek"), R"(<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"int": 1}<｜tool▁call▁end｜>)"},
           {testing::syntax_of("LFM2"), "[f(int=1)]"},
           {testing::syntax_of("OLMo 3"), "<function_calls>f(int=1)"}}) {
    EXPECT_EQ(whole_turn({syntax}, text), "|" + call) << text;
    EXPECT_EQ(split_reply({syntax}, text), "|" + text);
  }
  EXPECT_EQ(whole_turn(kThinkingXml, "hm\n" + open + function), "hm|" + call);
}

TEST(ReplyParser, LeavesAsTextWhatOnlyLooksLikeACall) {
  const std::string function = kFunction, json = kJsonCall;
  for (const std::string& text :
       {"Write\n```\n" + function + "\n```", "For example:\n" + json, function + " is the form.",
        std::string("<function=unknown></function>"), std::string("<function=exact></function>"),
        std::string(R"(<tool_call>{"name": "f", "int": 1}</tool_call>)"), std::string("<function=f><parameter=int>1"),
        std::string("<tool_call><function=f><parameter=int>1</parameter><parameter=int>2</parameter></tool_call>"),
        std::string("<tool_call><function=f><parameter=text>a\n<parameter=other>b</parameter></function></tool_call>"),
        "<tool_call><function=f><parameter=text>a</tool_call><tool_call>" + function + "</tool_call>"}) {
    EXPECT_EQ(whole_turn(kPlainXml, text), "|" + text);
  }
  EXPECT_EQ(whole_turn(kThinkingXml, function + "</think>No."), function + "|No.");
  EXPECT_EQ(whole_turn(kQwen3Reply, "<tool_call>{x}</tool_call><tool_call>" + json + "</tool_call>"),
            R"(|<tool_call>{x}</tool_call>|f{"int":1})");
}

TEST(ReplyParser, AValueMayQuoteCalls) {
  for (const std::string& value : {"Like so:\n" + xml_call("int", "1") + "\nor\n" + xml_call("flag", "true"),
                                   std::string("the <tool_call> tag"), std::string("a <parameter=x> tag")}) {
    const std::string call = xml_call("text", value);
    EXPECT_EQ(whole_turn(kPlainXml, call), "||f" + dump_json({{"text", value}}));
    EXPECT_EQ(split_reply(kPlainXml, call.substr(0, call.size() - 20)), "|" + call.substr(0, call.size() - 20));
  }
}

TEST(ReplyParser, DroppingTagsNeverChangesACallsArguments) {
  const std::vector<std::string> parts = {
      "<tool_call>\n",  "<function=f>\n", "<parameter=text>\na b\n", "</parameter>\n", "<parameter=list>\n['c']\n",
      "</parameter>\n", "</function>\n",  "</tool_call>\n"};
  const std::vector<size_t> droppable = {0, 3, 5, 6, 7, 8, 11, 13, 14, 15};
  int recovered = 0;
  for (unsigned dropped = 0; dropped < 1U << droppable.size(); ++dropped) {
    std::string text;
    for (size_t i = 0; i < 2 * parts.size(); ++i) {
      const size_t bit = std::ranges::find(droppable, i) - droppable.begin();
      if ((dropped >> bit & 1) == 0) text += parts[i % parts.size()];
    }
    ReplyParser parser(kPlainXml, &offered_tools());
    Reply reply = parser.add(text);
    reply.append(parser.finish(Ending::kByModel));
    for (const ToolCall& call : reply.tool_calls) ASSERT_EQ(call.arguments, R"({"text":"a b","list":["c"]})") << text;
    ASSERT_EQ(reply.tool_calls.size() == 2, reply.content.empty()) << text;
    recovered += reply.tool_calls.size() == 2 ? 1 : 0;
    if (std::popcount(dropped) == 1) {
      EXPECT_EQ(reply.tool_calls.size(), 2) << text;
    }
  }
  EXPECT_GT(recovered, 400);
}

TEST(ReplyParser, ReadsBackTheCallsThatAreWrittenIntoAHistory) {
  const std::vector<ToolCall> calls = {{"f", R"({"text":"a \"b\"\n<c>","flag":true,"list":[1,null,{"k":"v"}]})"},
                                       {"f", "{}"}};
  for (const ToolSyntax& syntax : kToolSyntaxes) {
    if (syntax.channels != nullptr) continue;
    for (const char* source : {"", "```json <|tool_call|>"}) {
      const std::string text =
          write_calls(calls, syntax, source, [](std::string_view tag) { return std::string(tag); });
      EXPECT_EQ(whole_turn({syntax}, text), "||f" + calls[0].arguments + "|f{}") << text;
    }
  }
}

TEST(ReplyParser, ReadsSlipsThatModelsAreKnownFor) {
  for (const std::string arguments :
       {R"x((text=<|"|>a (b)<|"|>, int=2))x", R"x(({text:<|"|>a (b)<|"|>,int:2}))x", R"x((text: "a (b)", int: 2))x"}) {
    EXPECT_EQ(whole_turn({testing::syntax_of("Gemma 4")}, "<|tool_call>call:f" + arguments + "<tool_call|>"),
              R"x(||f{"text":"a (b)","int":2})x")
        << arguments;
  }
  EXPECT_EQ(
      whole_turn(
          kPlainXml,
          "<tool_call>\n<function=f\n<parameter=text\n\na\n</parameter>\n<parameter=int\n2\n</function>\n</tool_call>"),
      R"(||f{"text":"\na","int":2})");
  const ReplyFormat harmony = detect_reply_format("<|channel|><|message|>", "<|start|>assistant");
  for (const std::string start :
       {"<|channel|>commentary?!<|end|><|start|>assistant", "<|channel|>final<|start|>assistant",
        " to=functions.f<|end|><|start|>assistant", "<|channel|>commentary"}) {
    for (const std::string between : {"<|end|><|start|>assistant", "<|start|>assistant", ""}) {
      const std::string text =
          start + "<|channel|>analysis<|message|>Hm." + between + "<|channel|>final<|message|>Yes.";
      EXPECT_EQ(split_reply(harmony, text, 1), "Hm.|Yes.") << text;
    }
  }
  EXPECT_EQ(whole_turn(harmony, R"(<|channel|>final<|message|>["<|start|> <|end|>"]<|end|>)"),
            R"(|["<|start|> <|end|>"])");
  EXPECT_EQ(whole_turn(harmony, R"(<|channel|>commentary to=functions.f<|message|>{"text":"<|channel|>"})"),
            R"(||f{"text":"<|channel|>"})");
  EXPECT_THAT(whole_turn(harmony, "<|channel|>analysis " + std::string(300, 'a')), ::testing::EndsWith("a|"));
}

TEST(ReplyParser, HarmonyStreamsItsBodies) {
  const ReplyFormat format = format_of(kDialects[std::size(kDialects) - 1]);
  ReplyParser parser(format);
  EXPECT_EQ(parser.add("<|channel|>analysis<|message|>a < b <|e").reasoning, "a < b ");
  EXPECT_EQ(parser.add("nd|><|start|>assistant<|channel|>final<|message|>Yes").content, "Yes");
  EXPECT_EQ(split_reply(detect_reply_format("<|channel|> <|message|>", "<|message|>Well,"), " yes"), "| yes");
  EXPECT_EQ(split_reply(format, "No marks."), "|No marks.");
  EXPECT_EQ(split_reply(format, "<|channel|>analysis to=browser.search code<|message|>{}<|call|>"), "{}|");
}

TEST(ReplyParser, TextIsNotHeldLongerThanNeeded) {
  EXPECT_EQ(ReplyParser(kThinkingXml, &offered_tools()).add("use <tool_call> here <").reasoning,
            "use <tool_call> here");
  EXPECT_EQ(ReplyParser(kLlamaReply, &offered_tools()).add(R"({"age": 3)").content, R"({"age": 3)");
  EXPECT_EQ(ReplyParser(kPlainXml).add(xml_call("int", "1")).content, xml_call("int", "1"));
}

TEST(ReplyParser, CutsDoNotMatterAndNoTextIsLost) {
  const std::vector<std::string> parts = {
      "<think>", "</think>", "<tool_call>", "</tool_call>",    "<function=f>",   "</function>",    "<",
      "\n",      " ",        "Z",           R"({"name":"f"})", "<|python_tag|>", "<|tool_call|>[", "]"};
  std::mt19937 random(4);
  for (int trial = 0; trial < 500; ++trial) {
    std::string text;
    for (int i = 0; i < trial % 12; ++i) text += parts[random() % parts.size()];
    for (const ReplyFormat& format : {kThinkingXml, kPlainXml, kQwen3Reply, kLlamaReply, kGraniteReply}) {
      const std::string whole = split_reply(format, text);
      ASSERT_EQ(split_reply(format, text, 1 + trial % 5), whole) << text;
      ASSERT_EQ(split_reply(format, text, 1 + trial % 5, Ending::kByModel), whole_turn(format, text)) << text;
      ASSERT_EQ(std::ranges::count(whole_turn(format, text), 'Z'), std::ranges::count(text, 'Z')) << text;
      ASSERT_EQ(std::ranges::count(whole, 'Z'), std::ranges::count(text, 'Z')) << text;
    }
  }
}

}  // namespace
}  // namespace bitsmith
