#pragma once

#include <string>
#include <vector>

namespace bitsmith {

// The first row is the heading. The first column is aligned left and the others right.
using Table = std::vector<std::vector<std::string>>;

std::string format_table(const Table& table);

}  // namespace bitsmith
