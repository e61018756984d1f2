#include "text/chat_template.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "base/file.h"
#include "base/utf8.h"
#include "support/errors.h"
#include "support/files.h"

namespace bitsmith {
namespace {

using ::testing::HasSubstr;

std::string render_text(std::string_view source, std::string_view messages = R"([{"role": "user", "content": "é "}])") {
  return ChatTemplate(source, "t.jinja").render(parse_json(messages, "test"));
}

std::string render_error(std::string_view source) {
  return testing::error_of([&] { render_text(source); });
}

std::string repeated(std::string_view text, int times) {
  std::string result;
  for (int i = 0; i < times; ++i) result += text;
  return result;
}

TEST(ChatTemplate, NormalizesWhatClientsSend) {
  EXPECT_EQ(render_text("{{ messages|tojson }}", R"([
      {"role": "developer", "content": "a"}, {"role": "system", "content": [{"text": "b"}, {"text": "c"}]},
      {"role": "user", "content": "<é/", "name": null, "tool_calls": []},
      {"role": "assistant", "content": null, "tool_calls": [{"name": "f", "arguments": "{\"z\": 2, \"a\": 1.0}"}]}])"),
            R"([{"role": "system", "content": "a\n\nbc"}, {"role": "user", "content": "<é/"}, )"
            R"({"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"z": 2, "a": 1.0}}]}])");
}

TEST(ChatTemplate, ThinkingBesideTextAndACallIsDroppedOnlyIfRefused) {
  const std::string chat = R"([
      {"role": "assistant", "content": "Looking.", "reasoning": "a", "tool_calls": [{"name": "f"}]},
      {"role": "assistant", "content": null, "reasoning": "b", "tool_calls": [{"name": "f"}]}])";
  const std::string prints = "{% for m in messages %}{{ m.reasoning_content }}{{ m.thinking }},{% endfor %}";
  EXPECT_EQ(render_text(prints, chat), "aa,bb,");
  EXPECT_EQ(render_text("{% if messages[0].thinking %}{{ raise_exception('both') }}{% endif %}" + prints, chat),
            "a,bb,");
}

TEST(ChatTemplate, NamesAMalformedMessage) {
  const auto error_in = [](std::string_view messages) { return testing::error_of([&] { render_text("", messages); }); };
  EXPECT_THAT(error_in("[]"), HasSubstr("at least one"));
  EXPECT_THAT(error_in("[3]"), HasSubstr("messages[0]"));
  EXPECT_THAT(error_in(R"([{"role": "user", "content": [{"type": "image_url"}]}])"), HasSubstr("image_url"));
  EXPECT_THAT(error_in(R"([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}])"),
              HasSubstr("messages[0].tool_calls[0]"));
}

TEST(ChatTemplate, TheJinjaFileWinsAndSeesNamedTokens) {
  const testing::TempFolder folder;
  const std::vector<ChatMessage> chat = {{"user", "hi "}};
  EXPECT_FALSE(ChatTemplate::load(folder.path()));
  write_file(folder / "tokenizer_config.json", R"({"bos_token": "<s>", "chat_template": "old"})");
  EXPECT_EQ(ChatTemplate::load(folder.path()).value().render(chat), "old");
  write_file(folder / "chat_template.jinja", "\xEF\xBB\xBF{{ bos_token }}\r\n{{ messages[0].content }}end\r\n");
  EXPECT_EQ(ChatTemplate::load(folder.path()).value().render(chat), "<s>\nhi end");
  EXPECT_EQ(ChatTemplate::load(folder.path()).value().render(chat, {.continue_final_message = true}), "<s>\nhi ");
}

TEST(ChatTemplate, NullContentStaysOnlyWhereTheTemplateHasAUseForIt) {
  const Json chat = parse_json(R"([{"role": "assistant", "content": null, "tool_calls": [{"name": "f"}]}])", "chat");
  const auto render = [&](const std::string& rest) {
    return ChatTemplate("{% set m = messages[0] %}{{ 'call' if m.content is none }}" + rest, "t.jinja").render(chat);
  };
  EXPECT_EQ(render("."), "call.");
  EXPECT_EQ(render("{{ m.content }}."), ".");
  EXPECT_EQ(render("{{ m.content + '.' }}"), ".");
}

TEST(ChatTemplate, ErrorsGiveTheReasonAndLine) {
  EXPECT_THAT(render_error("{{ raise_exception('No query.') }}"), HasSubstr("refuses this chat: No query."));
  EXPECT_THAT(render_error("\n{% include 'x' %}"), HasSubstr("t.jinja: chat template: line 2: the tag 'include'"));
  EXPECT_THAT(render_error("\n\n{{ 1|wordwrap }}"), HasSubstr("line 3: the filter 'wordwrap'"));
  EXPECT_THAT(render_error("{{ ''.zfill(3) }}"), HasSubstr("'zfill'"));
  EXPECT_THAT(render_error("{{ '{:>3}'.format(1) }}"), HasSubstr("the field '>3'"));
  EXPECT_THAT(render_error("{{ nothing.x }}"), HasSubstr("'nothing' is undefined"));
  EXPECT_THAT(render_error("{% if 1 %}"), HasSubstr("expected 'endif'"));
}

TEST(ChatTemplate, RunawayTemplatesAreStopped) {
  const std::string loop = "{% set n = namespace(v='a') %}{% for i in range(1000) %}";
  EXPECT_THAT(render_error(loop + "{% set n.v = n.v ~ n.v %}{% endfor %}"), HasSubstr("limit of work"));
  EXPECT_THAT(render_error(loop + "{% set n.v = [n.v] %}{% endfor %}"), HasSubstr("nested more than"));
  EXPECT_THAT(render_error(loop + "{% for j in range(99999) %}{% endfor %}{% endfor %}"), HasSubstr("limit of work"));
  EXPECT_THAT(render_error("{{ range(9999999999) }}"), HasSubstr("more than 100000"));
  EXPECT_THAT(render_error("{{ 9 ** 99 }}"), HasSubstr("64 bits"));
  EXPECT_THAT(render_error("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), HasSubstr("nested more than"));
  for (const char* opening : {"(", "[", "not ", "-", "1 if 1 else "}) {
    EXPECT_THAT(render_error("{{ " + repeated(opening, 2000) + "1 }}"), HasSubstr("nested more than"));
  }
  EXPECT_THAT(render_error("{{ 1" + repeated("+1", 2000) + " }}"), HasSubstr("operations deep"));
  EXPECT_THAT(render_error(repeated("{% if 1 %}", 2000)), HasSubstr("nested more than"));
}

TEST(ChatTemplate, RandomExpressionsGiveTextOrAnError) {
  const std::vector<std::string> operands = {"messages", "'é b'", "0",        "-3",        "2.5",
                                             "none",     "x",     "[1, 'a']", "{'a': ()}", "'{0}%s%(é'"};
  const std::vector<std::string> suffixes = {"",        "[-1]",    "[::-1]",     "[1:]",        "|length",
                                             "|tojson", "|string", "|sort",      "|items",      ".split()",
                                             "|join",   "|int",    ".format(1)", ".rsplit('b')"};
  const std::vector<std::string> operators = {"+", "-", "*", "//", "%", "~", "<", "==", " in ", " or "};
  std::mt19937 random(3);
  int rendered = 0;
  for (int trial = 0; trial < 1500; ++trial) {
    std::string source = "{{ ";
    for (const auto* part : {&operands, &suffixes, &operators, &operands, &suffixes})
      source += (*part)[random() % part->size()];
    try {
      EXPECT_TRUE(is_valid_utf8(render_text(source + " }}"))) << source;
      ++rendered;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("line 1")) << source;
    }
  }
  EXPECT_GT(rendered, 100);
}

TEST(ChatTemplate, TheFormOfCallsComesFromTheTemplateForTools) {
  const testing::TempFolder folder;
  fs::create_directory(folder / "additional_chat_templates");
  write_file(folder / "tokenizer_config.json", R"({"chat_template": "plain"})");
  write_file(folder / "additional_chat_templates/tool_use.jinja", "<tool_call>");
  const Json tools = parse_json(R"([{"name": "f"}])", "tools");
  EXPECT_EQ(ChatTemplate::load(folder.path())->source(), "plain");
  EXPECT_EQ(ChatTemplate::load(folder.path())->source({.tools = &tools}), "<tool_call>");
}

}  // namespace
}  // namespace bitsmith
