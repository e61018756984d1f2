#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/error.h"

namespace bitsmith {

// Each target defines this. It may throw Error; any other exception, a crash or a failed check is a finding.
void fuzz(std::string_view input);

}  // namespace bitsmith

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    bitsmith::fuzz({reinterpret_cast<const char*>(data), size});
  } catch (const bitsmith::Error&) {
    // Refusing bad input is the right result.
  }
  return 0;
}
