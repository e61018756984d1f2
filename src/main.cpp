#include "cli/command.h"

int main(int argc, char** argv) { return bitsmith::run_command_line(argc, argv); }
