#include "grammar/schema.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "grammar/vocabulary.h"
#include "support/errors.h"

namespace bitsmith {
namespace {

using ::testing::HasSubstr;

std::shared_ptr<const Grammar> grammar_of(const std::string& schema_text) {
  static const GrammarCompiler compiler(testing::byte_tokenizer());
  const Json schema = parse_json(schema_text, "the test's schema");
  return compiler.compile({.schema = &schema});
}

struct SchemaCase {
  const char* schema;
  std::vector<std::string> allowed, forbidden;
};

TEST(Schema, EachKeywordMeansWhatJsonSchemaSays) {
  const std::vector<SchemaCase> cases = {
      {R"({"type":"object"})", {"{}", R"({"a": [1, null]})"}, {"[]", "{} ", R"({"a": 1,})"}},
      {R"({"type":"string","minLength":2,"maxLength":3})",
       {R"("ab")", R"("é€😀")"},
       {R"("a")", R"("abcd")", "\"a\tb\""}},
      {R"({"minLength":1})", {R"("a\n\"b\"")"}, {R"("")", "\"a\x01\""}},
      {R"({"type":"integer","exclusiveMinimum":0.5,"maximum":3.5})", {"1", "3"}, {"0", "4"}},
      {R"({"type":"integer","minimum":1,"exclusiveMinimum":true})", {"2"}, {"1"}},
      {R"({"type":"string","enum":["a",1]})", {R"("a")"}, {"1"}},
      {R"({"required":["a"]})", {R"({"a":1})"}, {"{}"}},
      {R"({"allOf":[{"properties":{"a":{"type":"integer"}}},{"properties":{"a":{"minimum":5}},"required":["a"]}]})",
       {R"({"a":5})"},
       {R"({"a":4})", "{}", R"({"a":5.5})"}},
      {R"({"$ref":"#/$defs/n","maximum":3,"$defs":{"n":{"type":"integer"}}})", {"3"}, {"4"}},
      {R"({"type":"object","properties":{"a":{"const":1},"b":{"const":2}},"anyOf":[{"required":["a"]},{"required":["b"]}]})",
       {R"({"a":1})", R"({"b":2})"},
       {"{}", R"({"a":2})"}},
      {R"({"oneOf":[{"properties":{"k":{"const":1}}},{"properties":{"k":{"const":2}}}]})", {R"({"k":2})"}, {"{}"}},
      {R"({"type":"array","items":[{"type":"null"}],"additionalItems":false})", {"[null]"}, {"[1]", "[null,null]"}},
      {R"({"pattern":"^(a{1,2}b*)?c$"})", {R"("c")", R"("aabc")"}, {R"("bc")"}},
      {R"({"type":"string","pattern":"^https://"})", {R"("https://")", R"("https://a\n\"é")"}, {R"(" https://")"}},
      {R"({"type":"string","pattern":"\\S"})", {R"(" a b\n")"}, {R"("")", R"(" \n")", R"("\u00a0")"}},
      {R"({"type":"string","pattern":"^[\\w\\W]{2}\\D$"})", {R"("é€é")", R"("\u00E9\ud83d\ude00\\")"}, {R"("aa٣")"}},
      {R"({"type":"string","pattern":"^(?!.*\\.\\.)(?=.*\\d)[a.\\d]+$","maxLength":4})",
       {R"("a.1")"},
       {R"("a..1")", R"("a.a")", R"("a.1a1")"}},
      {R"({"type":"string","pattern":"^(a|b)*a(a|b){20}$"})",
       {"\"ba" + std::string(20, 'b') + "\""},
       {"\"a" + std::string(21, 'b') + "\""}},
      {R"({"type":"string","allOf":[{"pattern":"a"},{"pattern":"b"}]})", {R"("ba")"}, {R"("a")", R"("b")"}},
      {R"({"type":"string","format":"date","pattern":"^20"})",
       {R"("2024-02-29")"},
       {R"("2023-02-29")", R"("1999-01-01")"}},
      {R"({"type":"string","minLength":2,"maxLength":10000})",
       {R"("\n\"")", R"("\ud83d\ude00\u0000")"},
       {R"("\n")", R"("\ud83d\ude00")", R"("a\ud83d")", R"("a\x")"}},
      {R"({"type":"string","maxLength":2})", {R"("\n\"")"}, {R"("\n\"a")"}},
      {R"({"type":"number","minimum":1e-8,"maximum":1e-7})",
       {"0.00000001", "0.0000000123456789012"},
       {"", "0", "0.00000011"}},
      {R"({"type":"number","exclusiveMaximum":0.1})",
       {"-5", "0.09999999999999999"},
       {"0.1", "0.09999999999999999999999"}},
      {R"({"const":18446744073709551615})", {"18446744073709551615"}, {"1.8446744073709552e+19"}},
      {R"({"type":"integer","minimum":9007199254740993,"multipleOf":3})",
       {"9007199254740993"},
       {"9007199254740990", "9007199254740994"}},
      {R"({"type":"object","properties":{"a":{"const":1}},"additionalProperties":true})",
       {R"({"a":1,"ab":2})"},
       {R"({"a":2})", R"({"b":1,"a":2})"}},
      {R"({"type":"object","properties":{"a":{},"b":{},"c":{}},"minProperties":2,"maxProperties":2})",
       {R"({"a":1,"c":1})"},
       {R"({"b":1})", R"({"a":1,"b":1,"c":1})"}},
      {R"({"maxLength":1})", {R"("")", R"("a")"}, {"\"\t\""}},
      {R"({"type":"array"})", {"[]", "[1,{}]"}, {"1"}},
      {R"({"properties":{"next":{"$ref":"#"},"no":false}})",
       {R"({"next":{"next":{}}})"},
       {R"({"next":{"no":1}})", R"({"no":1})"}},
      {R"({"patternProperties":{"^x\\d$":{"type":"null"}}})", {R"({"x1":null})"}, {R"({"x1":1})"}},
      {R"({"type":"string","format":"date"})",
       {R"("2024-02-29")", R"("1999-12-31")"},
       {R"("2023-02-29")", R"("2024-04-31")"}},
      {R"({"pattern":"^[^é]+$"})", {R"("aü")"}, {R"("aé")", R"("a"b")", R"("a\")"}},
      {R"({"pattern":"^\\S\\W(?<n>a|b){2}?$|^-$"})", {R"("é-ab")", R"("-")"}, {R"("aéab")", "\"\u00a0-ab\""}},
  };
  for (const auto& [schema, allowed, forbidden] : cases) {
    const auto grammar = grammar_of(schema);
    for (const std::string& text : allowed) EXPECT_TRUE(testing::allows(grammar, text)) << schema << " " << text;
    for (const std::string& text : forbidden) EXPECT_FALSE(testing::allows(grammar, text)) << schema << " " << text;
  }
}

TEST(Schema, WhatCannotBeEnforcedIsRefusedByNameAndPlace) {
  for (const auto& [schema, words] : std::vector<std::pair<std::string, std::string>>{
           {R"({"properties":{"a":{"type":"array","uniqueItems":true}}})",
            "#/properties/a: a grammar cannot express uniqueItems"},
           {R"({"items":{"not":{}}})", "#/items: a grammar cannot express not"},
           {R"({"if":{},"then":{}})", "express if"},
           {R"({"oneOf":[{"type":"integer"},{"type":"number"}]})", "oneOf may overlap"},
           {R"({"type":"number","multipleOf":0.1})", "multipleOf"},
           {R"({"pattern":"a","maxLength":30000})", "maxLength"},
           {R"({"pattern":"^a$","minLength":2})", "minLength"},
           {R"({"const":123456789012345678901234567890})", "64 bits"},
           {R"({"allOf":[{"prefixItems":[true]},{"unevaluatedItems":false}]})", "prefixItems"},
           {R"({"pattern":"^.(?!a)$"})", "lookaround"},
           {R"({"pattern":"(a)\\1"})", "escape \\1"},
           {R"({"pattern":"((a{99}){99}){99}"})", "repeats"},

           {dump_json({{"const", std::string(300, 'a')}}), "256 bytes"},
           {dump_json({{"anyOf", std::vector(2, Json{{"anyOf", std::vector(100, Json::object())}})}}), "128 options"},
           {R"({"$ref":"other.json"})", "other.json"},
           {R"({"$ref":"#"})", "$ref"},
           {R"({"type":"text"})", "\"text\" is not a type"},
           {R"({"type":"integer","minimum":3,"maximum":2})", "no integer"},
           {R"({"allOf":[{"additionalProperties":false},{"properties":{"a":{}}}]})", "additionalProperties"},
           {"[]", "must be an object"}}) {
    EXPECT_THAT(testing::error_of([&schema = schema] { grammar_of(schema); }), HasSubstr(words)) << schema;
  }
}

TEST(Schema, ValuesThatItsWriterHardlyMeantAreAllowedButUnlikely) {
  GrammarMatcher matcher = testing::matcher_of(grammar_of(R"({"properties":{"a":{"type":"null"}}})"));
  std::vector<float> logits(testing::byte_tokenizer().size());
  matcher.mask(logits);
  EXPECT_EQ(logits['{'], 0);
  EXPECT_EQ(logits['1'], -40);
  EXPECT_TRUE(std::isinf(logits['a']));
}

TEST(Schema, SizeAndDepthAreBounded) {
  Json deep = Json::object(), doubling = {{"$ref", "#/d/0"}}, wide = {{"enum", Json::array()}};
  for (int level = 0; level < 70; ++level) deep = {{"items", deep}};
  for (int level = 0; level < 40; ++level) {
    const Json next = {{"$ref", fmt::format("#/d/{}", level + 1)}};
    doubling["d"].push_back({{"allOf", Json::array({next, next})}});
  }
  doubling["d"].push_back(true);
  for (int value = 0; value < 20'000; ++value) wide["enum"].push_back(value);
  EXPECT_THAT(testing::error_of([&] { grammar_of(dump_json(deep)); }), HasSubstr("64 deep"));
  EXPECT_THAT(testing::error_of([&] { grammar_of(dump_json(doubling)); }),
              ::testing::AnyOf(HasSubstr("too large"), HasSubstr("64 deep")));
  EXPECT_THAT(testing::error_of([&] { grammar_of(dump_json(wide)); }), HasSubstr("too large"));
}

TEST(Schema, AStringIsAlwaysUtf8) {
  const auto next_bytes = [](Token lead) {
    GrammarMatcher matcher = testing::matcher_of(grammar_of(R"({"type":"string","maxLength":2})"));
    EXPECT_TRUE(matcher.accept('"') && (lead == 0 || matcher.accept(lead)));
    const std::vector<Token> allowed = testing::allowed_tokens(matcher);
    return std::pair(*std::ranges::lower_bound(allowed, 0x80), allowed.back());
  };
  EXPECT_EQ(next_bytes(0), std::pair(0xC2, 0xF4));
  EXPECT_EQ(next_bytes(0xE0), std::pair(0xA0, 0xBF));
  EXPECT_EQ(next_bytes(0xED), std::pair(0x80, 0x9F));
  EXPECT_EQ(next_bytes(0xF0), std::pair(0x90, 0xBF));
  EXPECT_EQ(next_bytes(0xF4), std::pair(0x80, 0x8F));
}

TEST(Schema, AnyPatternIsRefusedOrGivesOneThatCompiles) {
  const std::vector<std::string> pieces = {"a", "é",   ".",  "\\d",   "\\S", "[",  "[^",  "]",   "-",
                                           "(", "(?:", ")",  "|",     "*",   "?",  "{2}", "{1,", "}",
                                           "^", "$",   "\\", "\\u00", "41",  "\"", "😀"};
  std::mt19937 random(1);
  int compiled = 0;
  for (int trial = 0; trial < 2000 && compiled < 60; ++trial) {
    std::string pattern;
    for (size_t count = 1 + random() % 6; count > 0; --count) pattern += pieces[random() % pieces.size()];
    const std::string error =
        testing::error_of([&] { compiled += grammar_of(dump_json({{"pattern", pattern}})) ? 1 : 0; });
    EXPECT_THAT(error, ::testing::AnyOf(HasSubstr("no error"), HasSubstr("at #: pattern: "))) << pattern;
  }
  EXPECT_EQ(compiled, 60);
}

}  // namespace
}  // namespace bitsmith
