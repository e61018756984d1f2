#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>

namespace bitsmith {

enum class ErrorKind {
  kUsage,        // a flag or argument is wrong: exit status 2
  kInput,        // a file, text or request is wrong, or past a stated limit
  kIo,           // the system refused: disk, permissions, memory
  kNetwork,      // the hub could not be reached, or refused
  kInterrupted,  // the user asked to stop
};

// The message is one line: the file, tensor or flag, what was found, and what to do.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

[[noreturn]] void throw_error(ErrorKind kind, fmt::string_view format, fmt::format_args args);
[[noreturn]] void check_failed(const char* condition, const char* file, int line);

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<const Args&...> format, const Args&... args) {
  throw_error(kind, format, fmt::make_format_args(args...));
}

}  // namespace bitsmith

// For invariants only. No input may reach a failing check.
#define BITSMITH_CHECK(condition) \
  ((condition) ? static_cast<void>(0) : ::bitsmith::check_failed(#condition, __FILE__, __LINE__))
