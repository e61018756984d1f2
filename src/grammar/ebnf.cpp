#include "grammar/ebnf.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cctype>
#include <nlohmann/json.hpp>

#include "base/json.h"

namespace bitsmith {

namespace {

// As the start and end of a surrogate pair, after "\u".
constexpr std::string_view kAnyPair =
    R"([dD] [89abAB] [0-9a-fA-F] [0-9a-fA-F] "\\u" [dD] [c-fC-F] [0-9a-fA-F] [0-9a-fA-F])";
// It must be deterministic, for XGrammar to count it quickly.
constexpr std::string_view kJsonCharacter =
    R"([^\x00-\x1f"\\]|\\(["\\/bfnrt]|u([0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD]([0-7][0-9a-fA-F]{2}|)"
    R"([89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))))";

std::string spell_in_class(char32_t character) {
  const auto code = static_cast<uint32_t>(character);
  if (code < 0x80 && std::isalnum(static_cast<int>(code)) != 0) return {static_cast<char>(code)};
  return code > 0xFFFF ? fmt::format("\\U{:08x}", code) : fmt::format("\\u{:04x}", code);
}

// Empty if no character of the set can be written.
std::string spell_class(const CharacterSet& characters, const CharacterSet& unwritable) {
  std::string text;
  for (const auto& [first, last] : intersection(characters, complement(united(unwritable, {{0xD800, 0xDFFF}})))) {
    text += last > first ? spell_in_class(first) + "-" + spell_in_class(last) : spell_in_class(first);
  }
  return text.empty() ? text : "[" + text + "]";
}

// Adds the ways to write first…last in the hexadecimal digits from bit `shift` down.
void spell_hex_range(uint32_t first, uint32_t last, int shift, const std::string& start,
                     std::vector<std::string>& options) {
  if (shift < 0) return options.push_back(start);
  const uint32_t rest = (1U << shift) - 1;
  for (uint32_t low = first, high = 0; low <= last; low = high + 1) {
    // Either whole runs of the lower digits, or a part of one.
    const bool whole = (low & rest) == 0 && (low | rest) <= last;
    high = whole ? ((last + 1) & ~rest) - 1 : std::min(low | rest, last);
    std::string digits;
    for (uint32_t digit = low >> shift; digit <= high >> shift; ++digit) {
      digits += digit < 10 ? fmt::format("{}", digit) : fmt::format("{0:x}{0:X}", digit);
    }
    spell_hex_range(low & rest, high & rest, shift - 4, fmt::format("{} [{}]", start, digits), options);
  }
}

}  // namespace

std::string Ebnf::literal(std::string_view text) { return dump_json(text); }

std::string Ebnf::rule(const std::string& body, const std::string& attribute) {
  const auto [entry, is_new] = names_.emplace(attribute + body, fmt::format("r{}", names_.size()));
  if (is_new) define(entry->second + attribute, body);
  return entry->second;
}

std::string Ebnf::choice(const std::vector<std::string>& options) {
  return rule(fmt::format("{}", fmt::join(options, " | ")));
}

void Ebnf::define(const std::string& name, const std::string& body) { text_ += fmt::format("{} ::= {}\n", name, body); }

// What may follow a backslash; empty if nothing may. Printable ASCII that needs no escape gets none.
std::string Ebnf::escapes(const CharacterSet& characters) {
  if (const auto known = escapes_.find(characters); known != escapes_.end()) return known->second;
  constexpr std::string_view kMeanings = "\"\\\b\f\n\r\t", kLetters = "\"\\bfnrt";
  std::vector<std::string> options;
  for (size_t i = 0; i < kMeanings.size(); ++i) {
    if (!intersection(characters, only_character(kMeanings[i])).empty())
      options.push_back(literal(kLetters.substr(i, 1)));
  }
  for (const auto& [first, last] : intersection(characters, {{0, 0x1F}, {0x7F, 0xD7FF}, {0xE000, 0xFFFF}})) {
    spell_hex_range(first, last, 12, R"("u")", options);
  }
  if (const CharacterSet pairs = {{0x10000, kLastCharacter}}; intersection(characters, pairs) == pairs) {
    options.push_back(fmt::format(R"("u" {})", kAnyPair));
  }
  return escapes_[characters] = options.empty() ? "" : choice(options);
}

// A rule for each state. XGrammar can keep a state's mask only for the tokens that stay inside its rule, so the classes
// are written out, and a string's closing quote is inside too.
std::string Ebnf::states(const Automaton& automaton, bool as_json) {
  const CharacterSet escaped = as_json ? CharacterSet{{0, 0x1F}, {'"', '"'}, {'\\', '\\'}} : CharacterSet();
  const auto name = [number = automata_++](size_t state) { return fmt::format("a{}s{}", number, state); };
  for (size_t state = 0; state < automaton.states.size(); ++state) {
    std::vector<std::string> options;
    if (automaton.states[state].accepts) options.push_back(literal(as_json ? "\"" : ""));
    for (const auto& [characters, target] : automaton.states[state].edges) {
      const std::string plain = spell_class(characters, escaped), escape = as_json ? escapes(characters) : "";
      if (!plain.empty()) options.push_back(fmt::format("{} {}", plain, name(target)));
      if (!escape.empty()) options.push_back(fmt::format(R"("\\" {} {})", escape, name(target)));
    }
    define(name(state), fmt::format("{}", fmt::join(options, " | ")));
  }
  return name(0);
}

std::string Ebnf::plain_texts(const Automaton& automaton) { return states(automaton, false); }

std::string Ebnf::json_strings(const Automaton& automaton) { return rule(R"("\"" )" + states(automaton, true)); }

std::string Ebnf::counted_json_strings(std::string_view count) {
  return rule(fmt::format(R"("\"" {}{} "\"")", rule(fmt::format("Regex({})", literal(kJsonCharacter))), count));
}

std::string Ebnf::any_text_without(const std::vector<std::string>& parts) {
  std::vector<std::string> literals;
  literals.reserve(parts.size());
  for (const std::string& part : parts) literals.push_back(literal(part));
  return rule(fmt::format("TagDispatch(loop_after_dispatch=false, excludes=({}))", fmt::join(literals, ", ")));
}

std::string Ebnf::finish(const std::string& root) && {
  define("root", root);
  return std::move(text_);
}

}  // namespace bitsmith
