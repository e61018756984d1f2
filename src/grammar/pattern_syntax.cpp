#include "grammar/pattern_syntax.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <cctype>
#include <charconv>

#include "base/utf8.h"

namespace bitsmith {

namespace {

constexpr int kMaxGroupDepth = 32;

// What a class matches in JavaScript, and in Python if that took all other characters past ASCII for letters. Each
// character is of the same kinds in the real Python as in one of the two.
struct CharacterClass {
  CharacterSet javascript, python;

  CharacterClass negated() const { return {complement(javascript), complement(python)}; }
};

CharacterClass exactly(char32_t first, char32_t last) { return {{{first, last}}, {{first, last}}}; }

const CharacterSet& unicode_digits() {
  static const CharacterSet digits = [] {
    CharacterSet all;
    for (char32_t character = 0; character < 0x20000; ++character) {
      if (utf8proc_category(static_cast<int32_t>(character)) == UTF8PROC_CATEGORY_ND)
        all.emplace_back(character, character);
    }
    return united(all, {});
  }();
  return digits;
}

CharacterClass shorthand_class(char32_t letter) {
  const CharacterSet spaces = {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
                               {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
  const CharacterClass space = {united(spaces, only_character(0xFEFF)), united(spaces, {{0x1C, 0x1F}, {0x85, 0x85}})};
  if (letter == 's') return space;
  if (letter == 'd') return {{{'0', '9'}}, unicode_digits()};
  const CharacterSet ascii = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  return {ascii, united(ascii, complement(united(united(space.javascript, space.python), {{0, 0x7F}})))};
}

class PatternReader {
 public:
  explicit PatternReader(std::string_view pattern) : rest_(pattern) {}

  // Lookaheads at the very start are patterns of their own for the same string.
  ParsedPattern read() {
    ParsedPattern parsed;
    const bool looks_ahead = (rest_.starts_with("^(?=") || rest_.starts_with("^(?!")) && take("^");
    while (looks_ahead && ((negative_ = take("(?!")) || take("(?="))) {
      (negative_ ? parsed.unwanted : parsed.wanted).push_back(from_start(group(0)));
    }
    PatternNode whole = alternatives(0);
    if (!rest_.empty()) throw Unenforceable("a ')' closes nothing");
    if (looks_ahead && whole.parts.size() > 1) throw Unenforceable("it has a lookaround in one of its alternatives");
    parsed.wanted.push_back(looks_ahead ? from_start(std::move(whole)) : std::move(whole));
    return parsed;
  }

 private:
  using Kind = PatternNode::Kind;

  static PatternNode from_start(PatternNode node) { return {Kind::kSequence, {{Kind::kStart}, std::move(node)}}; }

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

  PatternNode alternatives(int depth) {
    if (depth > kMaxGroupDepth) throw Unenforceable(fmt::format("groups are nested over {} deep", kMaxGroupDepth));
    PatternNode choice{Kind::kChoice};
    do {
      PatternNode sequence{Kind::kSequence};
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') sequence.parts.push_back(repeated(atom(depth)));
      choice.parts.push_back(std::move(sequence));
    } while (take("|"));
    return choice;
  }

  // After its opening.
  PatternNode group(int depth) {
    PatternNode inner = alternatives(depth + 1);
    if (!take(")")) throw Unenforceable("a '(' is not closed");
    return inner;
  }

  PatternNode atom(int depth) {
    if (take("(")) {
      if (take("?")) skip_group_name();
      return group(depth);
    }
    if (take("^")) return {Kind::kStart};
    if (take("$")) return {Kind::kEnd};
    if (rest_[0] == '*' || rest_[0] == '+' || rest_[0] == '?')
      throw Unenforceable("a quantifier has nothing to repeat");
    const CharacterClass line_end = {{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}, only_character('\n')};
    const CharacterClass one = take("[") ? bracketed() : take(".") ? line_end.negated() : member();
    return {Kind::kCharacter,
            {},
            negative_ ? united(one.javascript, one.python) : intersection(one.javascript, one.python)};
  }

  void skip_group_name() {
    if (take(":")) return;
    const bool named = (take("P<") || take("<")) && !rest_.starts_with('=') && !rest_.starts_with('!');
    if (!named || rest_.find('>') == std::string_view::npos)
      throw Unenforceable("it has a flag, or a lookaround that is not at its start");
    rest_.remove_prefix(rest_.find('>') + 1);
  }

  PatternNode repeated(PatternNode part) {
    std::optional<uint32_t> least = 0, most;
    if (take("+")) {
      least = 1;
    } else if (take("?")) {
      most = 1;
    } else if (take("{")) {
      least = take_number(10, 9);
      most = take(",") ? take_number(10, 9) : least;
      if (!least || !take("}") || most.value_or(*least) < *least) throw Unenforceable("a '{' starts no count");
    } else if (!take("*")) {
      return part;
    }
    take("?");  // a lazy quantifier matches the same strings
    return {Kind::kRepeat, {std::move(part)}, {}, *least, most};
  }

  CharacterClass bracketed() {
    const bool negated = take("^");
    if (rest_.starts_with(']')) throw Unenforceable("it has an empty class");
    CharacterClass all;
    const auto is_one = [](const CharacterClass& one) {
      return one.python.size() == 1 && one.python[0].first == one.python[0].second;
    };
    while (!take("]")) {
      CharacterClass part = member();
      if (is_one(part) && !rest_.starts_with("-]") && take("-")) {
        const CharacterClass end = member();
        if (!is_one(end) || end.javascript < part.javascript) throw Unenforceable("a class has a bad range");
        part = exactly(part.javascript[0].first, end.javascript[0].first);
      }
      all = {united(all.javascript, part.javascript), united(all.python, part.python)};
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
  bool negative_ = false;  // inside a negative lookahead
};

}  // namespace

ParsedPattern parse_pattern(std::string_view pattern) {
  if (std::ssize(pattern) > kMaxPatternBytes) throw Unenforceable(fmt::format("it is over {} bytes", kMaxPatternBytes));
  return PatternReader(pattern).read();
}

}  // namespace bitsmith
