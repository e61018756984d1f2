#pragma once

#include <span>
#include <string_view>

namespace bitsmith {

// One file of texts/, as it was built into the program.
struct ShippedPiece {
  std::string_view use;   // "calibration" or "evaluation"
  std::string_view kind;  // its folder, such as "law"
  std::string_view name;  // a chat's ends in .json
  const char* text;
};

// In the order of their paths.
std::span<const ShippedPiece> shipped_pieces();

}  // namespace bitsmith
