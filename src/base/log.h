#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

// Lines for the user, on standard error. Safe from any thread.
namespace bitsmith {

// Control characters written as \xNN, so that text from a file cannot drive the terminal or break a line.
std::string printable(std::string_view text);

void log_line(std::string_view prefix, fmt::string_view format, fmt::format_args args);
// While one lives, nothing is printed. Of several ranks, only the first tells how the job goes.
class MutedLog {
 public:
  MutedLog();
  ~MutedLog();
  MutedLog(const MutedLog&) = delete;
  MutedLog& operator=(const MutedLog&) = delete;
};

// Redraws one line in place; the next log line replaces it. For terminals only.
void show_status_line(std::string_view text);

template <class... Args>
void note(fmt::format_string<const Args&...> format, const Args&... args) {
  log_line("", format, fmt::make_format_args(args...));
}

template <class... Args>
void warn(fmt::format_string<const Args&...> format, const Args&... args) {
  log_line("warning: ", format, fmt::make_format_args(args...));
}

}  // namespace bitsmith
