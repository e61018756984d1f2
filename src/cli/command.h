#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "backend/backend.h"

namespace bitsmith {

// One flag or positional argument. This stands between the commands and CLI11, which is slow to compile.
struct Argument {
  // A bool* is a flag without a value. A list takes one or more values and may be repeated.
  using Target = std::variant<bool*, int*, int64_t*, double*, std::string*, std::vector<std::string>*,
                              std::optional<int>*, std::optional<int64_t>*, std::optional<uint64_t>*,
                              std::optional<double>*, std::optional<std::string>*>;

  std::string names;  // "-o,--output", or "SOURCE" for a positional
  Target target;      // what it holds beforehand is the default
  std::string help;
  bool required = false;
  std::vector<std::string> choices = {};  // letter case is ignored
  std::string value_name = {};            // as shown in the help: "SIZE"
  bool one_value_each = false;            // a list that takes one value for each use of the flag
  bool hidden = false;
};

// A subcommand. --threads and --device are added to every one, and arrive as the back end and its pool.
class Command {
 public:
  virtual ~Command() = default;
  virtual std::vector<Argument> arguments() = 0;
  virtual void run(Backend& backend) = 0;
};

struct CommandInfo {
  std::string_view name, summary, example;
  std::unique_ptr<Command> (*make)() = nullptr;
};

std::vector<CommandInfo>& registered_commands();

// Each command's file holds one of these at namespace scope.
template <class Implementation>
struct RegisterCommand {
  RegisterCommand(std::string_view name, std::string_view summary, std::string_view example) {
    registered_commands().push_back(
        {name, summary, example, []() -> std::unique_ptr<Command> { return std::make_unique<Implementation>(); }});
  }
};

// Results go to standard output through this. A failed write is an error.
void print_result(std::string_view text);

// The whole program. Returns the exit status: 0 done, 1 failed, 2 wrong usage.
int run_command_line(int argc, const char* const* argv);

}  // namespace bitsmith
