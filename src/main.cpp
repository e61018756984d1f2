#include <csignal>

#include "cli/command.h"

int main(int argc, char** argv) {
  // A write past 'ulimit -f' then fails like any other, with a message.
  std::signal(SIGXFSZ, SIG_IGN);
  return bitsmith::run_command_line(argc, argv);
}
