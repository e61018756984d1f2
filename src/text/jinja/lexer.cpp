#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/jinja/strings.h"

namespace bitsmith::jinja {

namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kNameCharacters = "0123456789_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

// Jinja reads any line ending as \n, and drops one at the end.
std::string with_plain_line_ends(std::string_view source) {
  std::string plain = replaced(replaced(without_bom(source), "\r\n", "\n"), "\r", "\n");
  if (plain.ends_with('\n')) plain.pop_back();
  return plain;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      const char opener = read_text();
      if (opener == '#') skip_comment();
      if (opener == '%' && accept_lone_word("raw")) {
        read_raw();
        continue;
      }
      if (opener == '{' || opener == '%') read_tag(opener == '%');
    }
    add(Kind::kEnd, "the end of the template");
    return std::move(lexemes_);
  }

 private:
  using Kind = Lexeme::Kind;

  void add(Kind kind, std::string_view text) { lexemes_.push_back({kind, std::string(text), line_}); }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    return taken;
  }

  bool accept(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }
  void skip_spaces() { take(rest_.size() - strip(rest_, Ends::kLeft).size()); }

  // Reads up to and over the next opening mark. Gives its second character, or 0 at the end.
  char read_text() {
    size_t end = 0;
    while (end < rest_.size() && !is_opening(rest_.substr(end, 2))) ++end;
    return read_text_up_to(end);
  }

  char read_text_up_to(size_t end) {
    const bool began_line = at_line_start_;
    std::string_view text = take(end);
    const char opener = rest_.empty() ? '\0' : take(2)[1];
    if (accept("-")) {
      text = strip(text, Ends::kRight);
    } else if (!accept("+") && (opener == '%' || opener == '#')) {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || began_line) && strip(text.substr(last_line), Ends::kLeft).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) add(Kind::kText, text);
    return opener;
  }

  // Whether `text`, the inside of a statement's tag and all after it, has only this word before the tag closes.
  static bool is_lone_word(std::string_view text, std::string_view word) {
    text = strip(text, Ends::kLeft);
    if (!text.starts_with(word)) return false;
    text = strip(text.substr(word.size()), Ends::kLeft);
    return text.starts_with("%}") || text.starts_with("-%}");
  }

  bool accept_lone_word(std::string_view word) {
    if (!is_lone_word(rest_, word)) return false;
    skip_spaces();
    take(word.size());
    skip_spaces();
    // The line break after the opening tag stays.
    return (word == "raw" && accept("%}")) || accept_closing("%}");
  }

  void read_raw() {
    for (size_t end = rest_.find("{%"); end != std::string_view::npos; end = rest_.find("{%", end + 1)) {
      const std::string_view inside = rest_.substr(end + 2);
      if (!is_lone_word(inside.substr(inside.starts_with('-') || inside.starts_with('+') ? 1 : 0), "endraw")) continue;
      read_text_up_to(end);
      accept_lone_word("endraw");
      return;
    }
    refuse_syntax(line_, "expected 'endraw'");
  }

  static bool is_opening(std::string_view pair) { return pair == "{{" || pair == "{%" || pair == "{#"; }

  bool accept_closing(const std::string& mark) {
    if (accept("-" + mark)) {
      skip_spaces();
      return true;
    }
    if (mark != "}}" && accept("+" + mark)) return true;
    if (!accept(mark)) return false;
    if (mark != "}}") accept("\n");
    return true;
  }

  void skip_comment() {
    const int line = line_;
    while (!accept_closing("#}")) {
      if (take(1).empty()) refuse_syntax(line, "a comment is not closed");
    }
  }

  void read_tag(bool is_statement) {
    add(is_statement ? Kind::kOpenStatement : Kind::kOpenPrint, is_statement ? "{%" : "{{");
    const std::string closing = is_statement ? "%}" : "}}";
    int open_braces = 0;
    for (skip_spaces(); open_braces > 0 || !accept_closing(closing); skip_spaces()) {
      if (rest_.empty()) refuse_syntax(line_, "a tag is not closed");
      const char first = rest_[0];
      open_braces += first == '{' ? 1 : first == '}' ? -1 : 0;
      if (first == '"' || first == '\'') {
        read_string();
      } else if (kDigits.find(first) != std::string_view::npos) {
        read_number();
      } else if (kNameCharacters.find(first) != std::string_view::npos) {
        add(Kind::kName, take(rest_.find_first_not_of(kNameCharacters)));
      } else {
        read_symbol();
      }
    }
    add(Kind::kClose, closing);
  }

  void read_symbol() {
    for (const char* pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (accept(pair)) return add(Kind::kSymbol, pair);
    }
    size_t length = 0;
    next_character(rest_, length);
    add(Kind::kSymbol, take(length));
  }

  void read_number() {
    size_t end = 0;
    // Takes `lead` and the digits after it, if there are any.
    const auto extend = [&](std::string_view lead) {
      if (!rest_.substr(end).starts_with(lead)) return false;
      const size_t after = std::min(rest_.find_first_not_of(kDigits, end + lead.size()), rest_.size());
      if (after == end + lead.size()) return false;
      end = after;
      return true;
    };
    extend("");
    while (extend("_")) {
    }
    if (lexemes_.back().kind != Kind::kSymbol || lexemes_.back().text != ".") {
      extend(".");
      if (!extend("e") && !extend("e-")) extend("e+");
    }
    std::string number(take(end));
    std::erase(number, '_');
    add(Kind::kNumber, number);
  }

  void read_string() {
    const int line = line_;
    const std::string_view quote = take(1);
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty()) refuse_syntax(line, "a string is not closed");
      if (accept("\\")) {
        read_escape(text);
      } else {
        text += take(1);
      }
    }
    add(Kind::kString, text);
  }

  void read_escape(std::string& text) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv", kMeanings = "\\'\"\a\b\f\n\r\t\v";
    if (rest_.empty() || accept("\n")) return;
    const char letter = rest_[0];
    if (kLetters.find(letter) != std::string_view::npos) {
      text += kMeanings[kLetters.find(take(1))];
      return;
    }
    const size_t hex_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    const std::string_view digits = hex_digits > 0 ? rest_.substr(1, hex_digits) : rest_.substr(0, 3);
    uint32_t character = 0;
    const size_t read =
        std::from_chars(digits.data(), digits.data() + digits.size(), character, hex_digits > 0 ? 16 : 8).ptr -
        digits.data();
    if (read < hex_digits || character > 0x10FFFF || (character >= 0xD800 && character <= 0xDFFF)) {
      refuse_syntax(line_, "a string has a bad escape");
    }
    take(hex_digits > 0 ? read + 1 : read);
    append_utf8(text, read > 0 ? character : '\\');
  }

  std::string_view rest_;
  int line_ = 1;
  bool at_line_start_ = true;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> split_template(std::string_view source) { return Lexer(with_plain_line_ends(source)).run(); }

void refuse_syntax(int line, std::string_view reason) { fail(ErrorKind::kInput, "line {}: {}", line, reason); }

}  // namespace bitsmith::jinja
