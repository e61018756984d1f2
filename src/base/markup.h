#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/table.h"

// Keeps users' text as text inside the documents that the program writes.
namespace bitsmith {

std::string escape_markdown(std::string_view text);
std::string escape_xml(std::string_view text);
// One line that a POSIX shell splits into these words.
std::string shell_command(std::span<const std::string> words);
// Laid out like format_table, with every cell escaped.
std::string markdown_table(const Table& table);

}  // namespace bitsmith
