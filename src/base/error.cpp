#include "base/error.h"

#include <cstdio>
#include <cstdlib>

namespace bitsmith {

void throw_error(ErrorKind kind, fmt::string_view format, fmt::format_args args) {
  throw Error(kind, fmt::vformat(format, args));
}

void check_failed(const char* condition, const char* file, int line) {
  fmt::print(stderr, "bitsmith: internal error at {}:{}: {} is false. Please report this.\n", file, line, condition);
  std::abort();
}

}  // namespace bitsmith
