#pragma once

#include <string_view>

namespace bitsmith {

// SHA-256 of the sources that this program was built from. Saved work and cached results are tied to it.
// cmake/CodeHash.cmake writes the definition.
std::string_view code_hash();

}  // namespace bitsmith
