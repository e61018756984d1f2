#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bitsmith::jinja {

struct Lexeme {
  enum class Kind { kText, kOpenPrint, kOpenStatement, kClose, kName, kString, kNumber, kSymbol, kEnd };
  Kind kind;
  std::string text;
  int line;
};

// Applies trim_blocks, lstrip_blocks and the marks - and +, and drops comments. The last lexeme is kEnd.
std::vector<Lexeme> split_template(std::string_view source);

[[noreturn]] void refuse_syntax(int line, std::string_view reason);

}  // namespace bitsmith::jinja
