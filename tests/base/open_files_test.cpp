#include "base/open_files.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>

#include "support/errors.h"

namespace bitsmith::testing {
namespace {

// A hard limit cannot be raised again, so each case runs in a child, which prints what it found.
template <class Action>
void print_under_limit(rlimit limit, const Action& action) {
  if (setrlimit(RLIMIT_NOFILE, &limit) != 0) _exit(1);
  std::fputs(action().c_str(), stderr);
  _exit(0);
}

std::string last_descriptor_after_raising() {
  raise_open_file_limit();
  int last = 0;
  for (int next = 0; next >= 0; next = open("/dev/null", O_RDONLY)) last = next;
  return std::to_string(last);
}

std::string error_for_200_files() {
  return error_of([] { require_open_files(200, "--probes 200"); });
}

TEST(OpenFilesDeathTest, TheLimitOfAMacIsRaised) {
  EXPECT_EXIT(print_under_limit({256, 1000}, last_descriptor_after_raising), ::testing::ExitedWithCode(0), "^999$");
}

TEST(OpenFilesDeathTest, OnlyTheHardLimitIsAnError) {
  EXPECT_EXIT(print_under_limit({64, 232}, error_for_200_files), ::testing::ExitedWithCode(0), "no error");
  EXPECT_EXIT(print_under_limit({64, 231}, error_for_200_files), ::testing::ExitedWithCode(0),
              "--probes 200 needs 232 open files and the system allows 231");
}

}  // namespace
}  // namespace bitsmith::testing
