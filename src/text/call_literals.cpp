#include "text/call_literals.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/utf8.h"
#include "text/tool_calls.h"

namespace bitsmith {

namespace {

constexpr int kMaxLiteralDepth = 100;

// After the first thing that it cannot read, it has no text left and `failed` is set.
class LiteralReader {
 public:
  enum class Style {
    kEscaped,    // a quote always ends its string
    kUnescaped,  // it does so only where a string can end, since some templates escape nothing
    kLoose,      // and, as Gemma 4 often writes, a member may have = for its colon, and its string may lack quotes
  };

  LiteralReader(std::string_view text, Style style)
      : rest_(trimmed(text)), escaped_(style == Style::kEscaped), loose_(style == Style::kLoose) {}

  bool failed() const { return failed_; }
  bool at_end() const { return rest_.empty(); }

  bool accept(std::string_view mark) {
    if (!rest_.starts_with(mark)) return false;
    skip(mark.size());
    return true;
  }

  // NAME(KEY=VALUE, ...). The loose style also has NAME{KEY:VALUE, ...}, and those braces inside the parentheses.
  ToolCall call() {
    const std::string name(take_until("({[]}),=<\n"));
    const bool in_parentheses = accept("("), in_braces = loose_ && accept("{");
    if (name.empty() || name.find(' ') != std::string::npos || (!in_parentheses && !in_braces)) stop();
    const Json arguments = members(loose_ ? ":" : "=", in_braces ? "}" : ")", 0);
    if (in_parentheses && in_braces && !accept(")")) stop();
    return {name, dump_json(arguments)};
  }

  Json container() { return rest_.find_first_of("[({") == 0 ? value(0) : stop(); }

 private:
  void skip(size_t count) { rest_ = trimmed(rest_.substr(std::min(count, rest_.size()))); }

  Json stop() {
    failed_ = true;
    rest_ = {};
    return {};
  }

  std::string_view take_until(std::string_view ends) {
    const std::string_view word = rest_.substr(0, rest_.find_first_of(ends));
    skip(word.size());
    return trimmed(word);
  }

  // Whether another item comes before `close`. Reads the comma or the closing mark.
  bool more_before(std::string_view close, bool is_first) {
    if (!is_first && !rest_.starts_with(close) && !accept(",")) stop();
    return !failed_ && !accept(close);
  }

  Json members(std::string_view equals, std::string_view close, int depth) {
    Json object = Json::object();
    while (more_before(close, object.empty())) {
      const std::optional<std::string> quoted = string();
      const std::string key = quoted ? *quoted : std::string(take_until("=:,(){}[]"));
      if (!(accept(equals) || (loose_ && accept("="))) || object.size() == kMaxJsonKeys) return stop();
      const std::optional<std::string> bare = loose_ ? bare_string(close[0]) : std::nullopt;
      object[key] = bare ? Json(*bare) : value(depth + 1);
    }
    return object;
  }

  Json value(int depth) {
    if (depth > kMaxLiteralDepth) return stop();
    if (const std::optional<std::string> text = string()) return *text;
    if (accept("{")) return members(":", "}", depth);
    for (const std::string_view brackets : {"[]", "()"}) {
      if (!accept(brackets.substr(0, 1))) continue;
      Json list = Json::array();
      while (more_before(brackets.substr(1), list.empty())) {
        list.push_back(value(depth + 1));
        // Without a comma it is no tuple.
        if (brackets == "()" && list.size() == 1 && accept(")")) return list[0];
      }
      return list;
    }
    std::string word(take_until(",)]}"));
    if (const size_t sign = word.starts_with('-') ? 1 : 0; word[sign] == '.') word.insert(sign, "0");
    const std::optional<Json> scalar = read_scalar(word);
    return scalar ? *scalar : stop();
  }

  // Text that is no other value. It runs to a lone closing quote, or else to the next member or `close`.
  std::optional<std::string> bare_string(char close) {
    size_t end = rest_.find_first_of(close == ')' ? ":=<{}[]()" : ":=<{}[]");
    if (end == 0 || end == std::string_view::npos || rest_[0] == '"' || rest_[0] == '\'') return {};
    const bool quoted = rest_.substr(end).starts_with(kGemmaQuote);
    if (rest_[end] == ':' || rest_[end] == '=') end = rest_.rfind(',', end);
    if (end == std::string_view::npos || (!quoted && rest_[end] != ',' && rest_[end] != close)) return {};
    const std::string_view text = trimmed(rest_.substr(0, end));
    if (text.empty() || (!quoted && (text.find(',') != std::string_view::npos || read_scalar(text)))) return {};
    skip(end + (quoted ? kGemmaQuote.size() : 0));
    return std::string(text);
  }

  std::optional<std::string> string() {
    if (rest_.starts_with(kGemmaQuote)) {
      const size_t end = rest_.find(kGemmaQuote, kGemmaQuote.size());
      std::string text(rest_.substr(0, end).substr(kGemmaQuote.size()));
      if (end == std::string_view::npos) stop();
      skip(end + kGemmaQuote.size());
      return text;
    }
    if (!rest_.starts_with('"') && !rest_.starts_with('\'')) return {};
    const bool triple = rest_.starts_with(std::string(3, rest_[0]));
    const std::string_view quote = rest_.substr(0, triple ? 3 : 1);
    std::string text;
    for (size_t at = quote.size(); at < rest_.size();) {
      if (rest_.substr(at).starts_with(quote) && (escaped_ || can_follow_string(at + quote.size()))) {
        skip(at + quote.size());
        return text;
      }
      // Two strings that Python would join, or quotes inside one.
      if (!triple && rest_.substr(at).starts_with(std::string{quote[0], ' ', quote[0]})) break;
      if (rest_[at] == '\\' && at + 1 < rest_.size()) {
        at = read_escape(at + 1, text);
      } else {
        text += rest_[at++];
      }
    }
    stop();
    return "";
  }

  bool can_follow_string(size_t at) const {
    at = rest_.find_first_not_of(kSpaces, at);
    return at != std::string_view::npos && std::string_view(",:)]}").find(rest_[at]) != std::string_view::npos;
  }

  std::optional<uint32_t> hex_at(size_t at, size_t digits) const {
    const std::string_view text = rest_.substr(std::min(at, rest_.size()), digits);
    return text.size() == digits ? parse_integer<uint32_t>(text, 16) : std::nullopt;
  }

  // `at` is past the backslash. Returns where the escape ends.
  size_t read_escape(size_t at, std::string& text) const {
    constexpr std::string_view kLetters = "\\'\"/bfnrt", kMeanings = "\\'\"/\b\f\n\r\t";
    const char letter = rest_[at];
    if (letter >= '0' && letter <= '7') {
      uint32_t number = 0;
      const std::string_view octal = rest_.substr(at, 3);
      at += std::from_chars(octal.data(), octal.data() + octal.size(), number, 8).ptr - octal.data();
      append_utf8(text, number);
      return at;
    }
    // Only JSON escapes a slash, and it has no single quotes.
    if (const size_t known = kLetters.find(letter);
        known != std::string_view::npos && (letter != '/' || rest_[0] == '"')) {
      text += kMeanings[known];
      return at + 1;
    }
    const size_t digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    const std::optional<char32_t> first = digits > 0 ? hex_at(at + 1, digits) : std::nullopt;
    if (!first) {
      text += '\\';
      return at;
    }
    at += 1 + digits;
    char32_t character = *first;
    const char32_t second = rest_.substr(at).starts_with("\\u") ? hex_at(at + 2, 4).value_or(0) : 0;
    if (character >> 10 == 0x36 && second >> 10 == 0x37) {
      character = 0x10000 + ((character & 0x3FF) << 10 | (second & 0x3FF));
      at += 6;
    }
    append_utf8(text, character > 0x10FFFF || character >> 11 == 0x1B ? 0xFFFD : character);
    return at;
  }

  std::string_view rest_;
  bool escaped_, loose_, failed_ = false;
};

}  // namespace

std::vector<ToolCall> read_python_calls(std::string_view text) {
  LiteralReader reader(text, LiteralReader::Style::kUnescaped);
  const bool listed = reader.accept("[");
  std::vector<ToolCall> calls;
  while (!reader.failed() && !(listed ? reader.accept("]") : reader.at_end())) {
    calls.push_back(reader.call());
    reader.accept(",");
  }
  return reader.failed() || !reader.at_end() ? std::vector<ToolCall>() : calls;
}

std::vector<ToolCall> read_gemma_call(std::string_view text) {
  LiteralReader reader(text, LiteralReader::Style::kLoose);
  if (!reader.accept(kGemmaCall)) return {};
  ToolCall call = reader.call();
  if (reader.failed() || !reader.at_end()) return {};
  return {std::move(call)};
}

std::optional<Json> read_python_container(std::string_view text) {
  LiteralReader reader(text, LiteralReader::Style::kEscaped);
  Json value = reader.container();
  if (reader.failed() || !reader.at_end() || !value.is_structured()) return std::nullopt;
  return value;
}

}  // namespace bitsmith
