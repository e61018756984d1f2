#include "cli/command.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/open_files.h"
#include "base/version.h"

namespace bitsmith {

namespace {

struct AddArgument {
  CLI::App& app;
  const Argument& argument;

  CLI::Option* operator()(bool* target) const { return app.add_flag(argument.names, *target, argument.help); }

  CLI::Option* operator()(std::vector<std::string>* target) const {
    return app.add_option(argument.names, *target, argument.help)->allow_extra_args(!argument.one_value_each);
  }

  template <class T>
  CLI::Option* operator()(T* target) const {
    CLI::Option* option = app.add_option(argument.names, *target, argument.help);
    return argument.required ? option : option->capture_default_str();
  }

  template <class T>
  CLI::Option* operator()(std::optional<T>* target) const {
    return app.add_option_function<T>(argument.names, [target](const T& value) { *target = value; }, argument.help);
  }
};

void add_argument(CLI::App& app, const Argument& argument) {
  CLI::Option* option = std::visit(AddArgument{app, argument}, argument.target);
  option->required(argument.required);
  if (!argument.value_name.empty()) option->type_name(argument.value_name);
  if (!argument.choices.empty()) option->transform(CLI::IsMember(argument.choices, CLI::ignore_case));
  if (argument.hidden) option->group("");
}

int parse_and_run(int argc, const char* const* argv) {
  raise_open_file_limit();
  CLI::App app("Quantize a Hugging Face model into a stock MLX checkpoint, measure it, and run it.", "bitsmith");
  app.set_version_flag("--version", fmt::format("bitsmith {}", version()));
  app.require_subcommand(0, 1);

  std::vector<CommandInfo> infos = registered_commands();
  std::ranges::sort(infos, {}, &CommandInfo::name);
  std::optional<int> threads;
  std::string device = "auto";
  std::vector<std::pair<CLI::App*, std::unique_ptr<Command>>> commands;
  for (const CommandInfo& info : infos) {
    CLI::App* subcommand = app.add_subcommand(std::string(info.name), std::string(info.summary));
    subcommand->footer(fmt::format("Example:\n  {}", info.example));
    commands.emplace_back(subcommand, info.make());
    for (const Argument& argument : commands.back().second->arguments()) add_argument(*subcommand, argument);
    add_argument(*subcommand, {"--threads", &threads, "Threads; by default, the cores that the process may use"});
    add_argument(*subcommand,
                 {.names = "--device",
                  .target = &device,
                  .help = "Where to compute; auto takes a GPU that passes a check, if the MLX plug-in is installed",
                  .value_name = "auto|cpu|gpu|metal|cuda|mlx-cpu"});
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    if (chosen.empty() && argc > 1 && argv[1][0] != '-') {
      fail(ErrorKind::kUsage, "there is no command '{}'; see 'bitsmith --help'", argv[1]);
    }
    fail(ErrorKind::kUsage, "{}; see 'bitsmith {}--help'", error.what(),
         chosen.empty() ? "" : chosen.front()->get_name() + " ");
  }
  for (const auto& [subcommand, command] : commands) {
    if (!subcommand->parsed()) continue;
    if (threads == 0) fail(ErrorKind::kUsage, "--threads is 0; give 1 or more");
    ThreadPool pool(threads.value_or(0));
    command->run(*make_backend(device, pool));
    return 0;
  }
  fail(ErrorKind::kUsage, "no command was given; see 'bitsmith --help'");
}

}  // namespace

std::vector<CommandInfo>& registered_commands() {
  static std::vector<CommandInfo> commands;
  return commands;
}

void print_result(std::string_view text) {
  check_mapped_files();
  if (text.empty()) return;
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail(ErrorKind::kIo, "cannot write to standard output: {}", std::generic_category().message(errno));
  }
}

int run_command_line(int argc, const char* const* argv) {
  try {
    try {
      return parse_and_run(argc, argv);
    } catch (const std::runtime_error&) {
      // Zeros in the place of weights are the likely cause of any other error.
      check_mapped_files();
      throw;
    }
  } catch (const Error& error) {
    note("error: {}", error.what());
    return error.kind() == ErrorKind::kUsage ? 2 : 1;
  } catch (const std::bad_alloc&) {
    note("error: out of memory; close other programs, or ask for fewer tokens or a shorter context");
  } catch (const std::exception& error) {
    note("error: {}", error.what());
  }
  return 1;
}

}  // namespace bitsmith
