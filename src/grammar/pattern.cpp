#include "grammar/pattern.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <vector>

#include "base/utf8.h"

namespace bitsmith {

namespace {

constexpr char32_t kLastCharacter = 0x10FFFF;
constexpr int kMaxGroupDepth = 32, kMaxEmptyRepeats = 16;

// Inclusive ranges, in any order.
using CharacterSet = std::vector<std::pair<char32_t, char32_t>>;

CharacterSet united(CharacterSet a, const CharacterSet& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

// Sorted, and without overlaps.
CharacterSet complement(CharacterSet set) {
  std::ranges::sort(set);
  CharacterSet rest;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) rest.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastCharacter) rest.emplace_back(next, kLastCharacter);
  return rest;
}

// What a class matches in every dialect, and in any: \w takes "é" in Python, and not in JavaScript.
struct CharacterClass {
  CharacterSet surely, possibly;

  CharacterClass negated() const { return {complement(possibly), complement(surely)}; }
};

CharacterClass exactly(char32_t first, char32_t last) { return {{{first, last}}, {{first, last}}}; }

CharacterClass shorthand_class(char32_t letter) {
  if (letter == 's') {
    const CharacterSet ascii = {{'\t', '\r'}, {' ', ' '}};
    return {ascii, united(ascii, {{0x1C, 0x1F},
                                  {0x85, 0x85},
                                  {0xA0, 0xA0},
                                  {0x1680, 0x1680},
                                  {0x2000, 0x200A},
                                  {0x2028, 0x2029},
                                  {0x202F, 0x202F},
                                  {0x205F, 0x205F},
                                  {0x3000, 0x3000},
                                  {0xFEFF, 0xFEFF}})};
  }
  const CharacterSet ascii =
      letter == 'd' ? CharacterSet{{'0', '9'}} : CharacterSet{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  return {ascii, united(ascii, {{0x80, kLastCharacter}})};
}

std::string spell_in_class(char32_t character) {
  const auto code = static_cast<uint32_t>(character);
  if (code < 0x80 && std::isalnum(static_cast<int>(code)) != 0) return {static_cast<char>(code)};
  return code > 0xFFFF ? fmt::format("\\u{{{:x}}}", code) : fmt::format("\\u{:04x}", code);
}

std::string spell_class(const CharacterSet& wanted, Spelling spelling) {
  const CharacterSet unwritable = spelling == Spelling::kJson ? CharacterSet{{0, 0x1F}, {'"', '"'}, {'\\', '\\'}}
                                                              : CharacterSet{{0, 0x1F}, {'<', '<'}};
  const CharacterSet allowed = complement(united(complement(wanted), unwritable));
  if (allowed.empty()) {
    throw Unenforceable(fmt::format("it asks for a control character or {}",
                                    spelling == Spelling::kJson ? "one that JSON escapes" : "'<'"));
  }
  const bool broad = allowed.back().second == kLastCharacter;
  std::string text = broad ? "[^" : "[";
  for (const auto& [first, last] : broad ? complement(allowed) : allowed) {
    text += spell_in_class(first);
    if (last > first) text += "-" + spell_in_class(last);
  }
  return text + "]";
}

class PatternReader {
 public:
  using Piece = NarrowPattern;

  PatternReader(std::string_view pattern, Spelling spelling) : rest_(pattern), spelling_(spelling) {}

  NarrowPattern read() {
    const Piece whole = alternatives(0);
    if (!rest_.empty()) throw Unenforceable("a ')' closes nothing");
    return {"(" + whole.text + ")", whole.size, whole.may_be_empty};
  }

 private:
  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t take_character() {
    if (rest_.empty()) throw Unenforceable("it ends too soon");
    size_t length = 0;
    const char32_t character = next_character(rest_, length);
    rest_.remove_prefix(length);
    return character;
  }

  std::optional<uint32_t> take_number(int base, size_t most_digits) {
    const std::string_view digits = rest_.substr(0, most_digits);
    uint32_t number = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
    if (error != std::errc() || (base == 16 && end != rest_.data() + most_digits)) return std::nullopt;
    rest_.remove_prefix(end - digits.data());
    return number;
  }

  // XGrammar matches whole strings, so an anchor at either end says nothing more.
  Piece alternatives(int depth) {
    if (depth > kMaxGroupDepth) throw Unenforceable(fmt::format("groups are nested over {} deep", kMaxGroupDepth));
    Piece all;
    for (bool first = true; first || take("|"); first = false) {
      if (!first) all.text += "|";
      bool may_be_empty = true;
      for (bool starts = depth == 0; !rest_.empty() && rest_[0] != '|' && rest_[0] != ')'; starts = false) {
        if ((starts && take("^")) || take_final_anchor(depth)) continue;
        const Piece piece = repeated(atom(depth));
        all.text += piece.text;
        all.size += piece.size;
        may_be_empty = may_be_empty && piece.may_be_empty;
        if (all.size > kMaxPatternSize) {
          throw Unenforceable(fmt::format("its repeats come to over {} characters", kMaxPatternSize));
        }
      }
      all.may_be_empty = all.may_be_empty || may_be_empty;
    }
    return all;
  }

  bool take_final_anchor(int depth) { return depth == 0 && (rest_ == "$" || rest_.starts_with("$|")) && take("$"); }

  Piece atom(int depth) {
    if (take("(")) {
      if (take("?")) skip_group_name();
      const Piece inner = alternatives(depth + 1);
      if (!take(")")) throw Unenforceable("a '(' is not closed");
      return {"(" + inner.text + ")", inner.size, inner.may_be_empty};
    }
    if (rest_[0] == '^' || rest_[0] == '$') throw Unenforceable("it has an anchor in the middle or in a group");
    if (rest_[0] == '*' || rest_[0] == '+' || rest_[0] == '?')
      throw Unenforceable("a quantifier has nothing to repeat");
    const CharacterSet set = take("[")   ? bracketed().surely
                             : take(".") ? complement({{0x2028, 0x2029}})
                                         : member().surely;
    return {spell_class(set, spelling_), 1};
  }

  void skip_group_name() {
    if (take(":")) return;
    const bool named = (take("P<") || take("<")) && !rest_.starts_with('=') && !rest_.starts_with('!');
    if (!named || rest_.find('>') == std::string_view::npos) throw Unenforceable("it has a lookaround or a flag");
    rest_.remove_prefix(rest_.find('>') + 1);
  }

  // XGrammar 0.2.9 gets ? and {n,} wrong after a group that can end in several ways: (a{1,2}b*)? takes "b".
  Piece repeated(Piece piece) {
    std::optional<uint32_t> least = 0, most;
    if (take("+")) {
      least = 1;
      piece.text += "+";
    } else if (take("*")) {
      piece.text += "*";
    } else if (take("?")) {
      piece.text += "{0,1}";
    } else if (take("{")) {
      least = take_number(10, 9);
      most = take(",") ? take_number(10, 9) : least;
      if (!least || !take("}") || most.value_or(*least) < *least) throw Unenforceable("a '{' starts no count");
      // All the copies would be tried at once.
      if (piece.may_be_empty && most.value_or(*least) > kMaxEmptyRepeats) {
        throw Unenforceable(fmt::format("a group that may be empty is repeated over {} times", kMaxEmptyRepeats));
      }
      piece.text = most ? fmt::format("{}{{{},{}}}", piece.text, *least, *most)
                        : fmt::format("{0}{{{1}}}{0}*", piece.text, *least);
      piece.size = std::max<int64_t>(piece.size, 1) * std::max(most.value_or(std::max(*least, 1U) + 1), 1U);
    } else {
      return piece;
    }
    piece.may_be_empty = piece.may_be_empty || least == 0U;
    take("?");  // a lazy quantifier matches the same strings
    return piece;
  }

  CharacterClass bracketed() {
    const bool negated = take("^");
    if (rest_.starts_with(']')) throw Unenforceable("it has an empty class");
    CharacterClass all;
    const auto is_one = [](const CharacterClass& one) {
      return one.possibly.size() == 1 && one.possibly[0].first == one.possibly[0].second;
    };
    while (!take("]")) {
      CharacterClass part = member();
      if (is_one(part) && !rest_.starts_with("-]") && take("-")) {
        const CharacterClass end = member();
        if (!is_one(end) || end.surely < part.surely) throw Unenforceable("a class has a bad range");
        part = exactly(part.surely[0].first, end.surely[0].first);
      }
      all = {united(all.surely, part.surely), united(all.possibly, part.possibly)};
    }
    return negated ? all.negated() : all;
  }

  // A character, or an escape.
  CharacterClass member() {
    const bool escaped = take("\\");
    char32_t character = take_character();
    if (!escaped || character >= 0x80 || std::isalnum(static_cast<int>(character)) == 0)
      return exactly(character, character);
    const char letter = static_cast<char>(character);
    if (letter == 'd' || letter == 'w' || letter == 's') return shorthand_class(letter);
    if (letter == 'D' || letter == 'W' || letter == 'S') return shorthand_class(letter - 'A' + 'a').negated();
    const size_t control = std::string_view("tnvfr").find(letter);
    const std::optional<uint32_t> code = control != std::string_view::npos ? std::optional<uint32_t>('\t' + control)
                                         : letter == 'x'                   ? take_number(16, 2)
                                         : letter == 'u'                   ? take_number(16, 4)
                                                                           : std::nullopt;
    if (!code || *code >> 11 == 0x1B) throw Unenforceable(fmt::format("it has the escape \\{}", letter));
    return exactly(*code, *code);
  }

  std::string_view rest_;
  Spelling spelling_;
};

}  // namespace

NarrowPattern narrow_pattern(std::string_view pattern, Spelling spelling) {
  if (std::ssize(pattern) > kMaxPatternBytes) throw Unenforceable(fmt::format("it is over {} bytes", kMaxPatternBytes));
  return PatternReader(pattern, spelling).read();
}

}  // namespace bitsmith
