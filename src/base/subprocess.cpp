#include "base/subprocess.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <system_error>
#include <utility>

#include "base/error.h"

#ifdef __APPLE__
#include <crt_externs.h>
#endif

namespace bitsmith {

namespace {

char** environment() {
#ifdef __APPLE__
  return *_NSGetEnviron();
#else
  return environ;
#endif
}

// −1 if it did not exit by itself.
int wait_for_exit(pid_t id) {
  int status = 0;
  while (waitpid(id, &status, 0) < 0 && errno == EINTR) continue;
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

}  // namespace

Subprocess::Subprocess(std::vector<std::string> words, const File& input) : errors_(std::tmpfile(), std::fclose) {
  const auto refuse = [&](int cause) {
    fail(ErrorKind::kIo, "cannot start {}: {}", words[0], std::generic_category().message(cause));
  };
  int ends[2];
  if (!errors_ || pipe(ends) != 0) refuse(errno);
  for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.descriptor(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(errors_.get()), STDERR_FILENO);
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  const int cause = posix_spawnp(&id_, arguments[0], &actions, nullptr, arguments.data(), environment());
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  output_ = ends[0];
  if (cause == 0) return;
  close(output_);
  refuse(cause);
}

Subprocess::~Subprocess() {
  close(output_);
  if (id_ == 0) return;
  kill(id_, SIGKILL);
  wait_for_exit(id_);
}

std::optional<Subprocess::Failure> Subprocess::finish() {
  constexpr off_t kLongestMessage = 400;
  const int status = wait_for_exit(std::exchange(id_, 0)), errors = fileno(errors_.get());
  if (status == 0) return {};
  std::string text(kLongestMessage, '\0');
  const off_t start = std::max<off_t>(lseek(errors, 0, SEEK_END) - kLongestMessage, 0);
  text.resize(std::max<ssize_t>(pread(errors, text.data(), text.size(), start), 0));
  text.erase(text.find_last_not_of('\n') + 1);
  return Failure{status, text.substr(text.rfind('\n') + 1)};
}

}  // namespace bitsmith
