#include "base/open_files.h"

#include <sys/resource.h>

#include <algorithm>

#include "base/error.h"

namespace bitsmith {

namespace {

// Darwin's OPEN_MAX. It may refuse more, even when the hard limit is infinite.
constexpr rlim_t kMostOpenFiles = 10240;
// The standard streams, locks, the output and the cache.
constexpr int kUsualOpenFiles = 32;

rlimit open_file_limit() {
  rlimit limit{};
  BITSMITH_CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
  return limit;
}

}  // namespace

void raise_open_file_limit() {
  rlimit limit = open_file_limit();
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kMostOpenFiles));
  setrlimit(RLIMIT_NOFILE, &limit);
}

void require_open_files(int count, std::string_view cause) {
  raise_open_file_limit();
  const rlim_t allowed = open_file_limit().rlim_cur, needed = count + kUsualOpenFiles;
  if (allowed >= needed) return;
  fail(ErrorKind::kIo, "{} needs {} open files and the system allows {}; ask for fewer, or raise 'ulimit -Hn'", cause,
       needed, allowed);
}

}  // namespace bitsmith
