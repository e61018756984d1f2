#include <fmt/format.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>
#include <regex>
#include <set>

#include "grammar/pattern.h"
#include "grammar/schema_numbers.h"

namespace bitsmith {
namespace {

bool accepts(const Automaton& automaton, std::string_view text) {
  if (automaton.states.empty()) return false;
  std::set<int> states = {0};
  for (const char character : text) {
    std::set<int> next;
    for (const int state : states) {
      for (const auto& [characters, target] : automaton.states[state].edges) {
        if (!intersection(characters, only_character(character)).empty()) next.insert(target);
      }
    }
    states = next;
  }
  return std::ranges::any_of(states, [&](int state) { return automaton.states[state].accepts; });
}

std::vector<std::string> all_texts(std::string_view letters, size_t longest) {
  std::vector<std::string> texts = {""};
  for (size_t i = 0; texts[i].size() < longest; ++i) {
    for (const char letter : letters) texts.push_back(texts[i] + letter);
  }
  return texts;
}

std::string random_pattern(std::mt19937& random, int depth) {
  const std::vector<std::string> atoms = {"a", "b", ".", "[^a]", "\\d", "[ab]"};
  const std::vector<std::string> counts = {"", "", "", "*", "+", "?", "{2}", "{0,2}", "{1,3}", "{2,}"};
  std::string pattern;
  for (size_t count = 1 + random() % 3; count > 0; --count) {
    if (random() % 8 == 0) pattern += random() % 2 == 0 ? "^" : "$";
    pattern +=
        depth > 0 && random() % 3 == 0 ? "(" + random_pattern(random, depth - 1) + ")" : atoms[random() % atoms.size()];
    pattern += counts[random() % counts.size()];
    if (count > 1 && random() % 4 == 0) pattern += "|";
  }
  return pattern;
}

TEST(Automaton, APatternMatchesWhatTheStandardLibraryFinds) {
  std::mt19937 random(1);
  const std::vector<std::string> texts = all_texts("ab1", 5);
  for (int trial = 0; trial < 120; ++trial) {
    const std::string body = random_pattern(random, 1);
    const std::string pattern = trial % 3 == 0   ? body
                                : trial % 3 == 1 ? "^(" + body + ")$"
                                                 : fmt::format("^(?{}{})({})", trial % 2 == 0 ? '=' : '!',
                                                               trial % 4 < 2 ? ".*ab" : "a+$", body);
    const Automaton automaton = pattern_automaton(pattern);
    const std::regex reference(pattern);
    for (const std::string& text : texts) {
      ASSERT_EQ(accepts(automaton, text), std::regex_search(text, reference)) << pattern << " on " << text;
    }
  }
}

TEST(Automaton, NestedCountsTakeAboutOneStateForEachPlace) {
  EXPECT_LT(pattern_automaton(R"(^(\w+\s?){1,200}$)").states.size(), 1000);
  EXPECT_LT(pattern_automaton("^(.{0,30}){0,16}$").states.size(), 1000);
}

TEST(Automaton, TextsAreLeftOutWholeOrAsParts) {
  const Automaton without = texts_without({"aab", "ba1", "abaa"}), others = texts_other_than({"", "ab", "ab1"});
  for (const std::string& text : all_texts("ab1", 6)) {
    ASSERT_EQ(accepts(without, text), !std::regex_search(text, std::regex("aab|ba1|abaa"))) << text;
    ASSERT_EQ(accepts(others, text), !text.empty() && text != "ab" && text != "ab1") << text;
  }
}

TEST(Automaton, ANumberIsAllowedJustIfItKeepsToTheBounds) {
  std::mt19937 random(1);
  std::vector<Json> bounds;
  std::vector<std::string> texts;
  for (const char* text :
       {"0", "1", "9", "10", "11", "100", "109", "0.5", "0.05", "0.15", "1.05", "9.99", "10.5", "0.00001"}) {
    for (const std::string sign : {"", "-"}) {
      if (sign + text == "-0") continue;
      bounds.push_back(Json::parse(sign + text));
      texts.push_back(sign + text);
      texts.push_back(texts.back() + (bounds.back().is_number_float() ? "0" : ".0"));
      texts.push_back(texts.back() + "1");
    }
  }
  for (int trial = 0; trial < 150; ++trial) {
    const Json &low = bounds[random() % bounds.size()], &high = bounds[random() % bounds.size()];
    const bool whole = trial % 3 == 0, open_low = random() % 2 == 0, open_high = random() % 2 == 0;
    Json schema = {{open_low ? "exclusiveMinimum" : "minimum", low},
                   {open_high ? "exclusiveMaximum" : "maximum", high}};
    if (trial % 6 == 0) schema["multipleOf"] = 5;
    Automaton automaton;
    try {
      automaton = number_automaton(schema, whole);
    } catch (const Unenforceable&) {
      automaton = {};
    }
    for (const std::string& text : texts) {
      const Json value = Json::parse(text);
      const bool fits = (open_low ? value > low : value >= low) && (open_high ? value < high : value <= high) &&
                        (!whole || value.is_number_integer()) && (trial % 6 != 0 || value.get<int>() % 5 == 0);
      ASSERT_EQ(accepts(automaton, text), fits) << schema << " on " << text;
    }
  }
}

}  // namespace
}  // namespace bitsmith
