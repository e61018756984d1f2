#include "base/markup.h"

#include <algorithm>
#include <cctype>

#include "base/log.h"
#include "base/strings.h"

namespace bitsmith {

std::string escape_markdown(std::string_view text) {
  std::string escaped;
  for (const char letter : printable(text)) {
    if (std::string_view("\\`*_[]<>|&~$#").find(letter) != std::string_view::npos) escaped += '\\';
    escaped += letter;
  }
  return escaped;
}

std::string escape_xml(std::string_view text) {
  std::string escaped = printable(text);
  for (const auto& [letter, entity] : {std::pair("&", "&amp;"), {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}}) {
    escaped = replaced(escaped, letter, entity);
  }
  return escaped;
}

std::string shell_command(std::span<const std::string> words) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("-_./=:,+@%").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  std::string line;
  for (const std::string& word : words) {
    if (!line.empty()) line += ' ';
    const bool needs_quotes = word.empty() || !std::ranges::all_of(word, is_plain);
    line += needs_quotes ? "'" + replaced(printable(word), "'", "'\\''") + "'" : word;
  }
  return line;
}

std::string markdown_table(const Table& table) {
  std::string text;
  for (const auto& row : table) {
    for (const std::string& cell : row) text += "| " + escape_markdown(cell) + " ";
    text += "|\n";
    if (&row != &table.front()) continue;
    for (size_t column = 0; column < row.size(); ++column) text += column == 0 ? "| --- " : "| ---: ";
    text += "|\n";
  }
  return text;
}

}  // namespace bitsmith
