#include "base/log.h"

#include <cstdio>
#include <mutex>

namespace bitsmith {

namespace {

void write_to_stderr(std::string_view text, bool is_status) {
  static std::mutex mutex;
  static bool status_shown = false;
  const std::lock_guard lock(mutex);
  const std::string line = fmt::format("{}{}", status_shown ? "\r\x1b[K" : "", text);
  std::fwrite(line.data(), 1, line.size(), stderr);
  status_shown = is_status && !text.empty();
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7F) {
      result += fmt::format("\\x{:02x}", byte);
    } else {
      result += c;
    }
  }
  return result;
}

void log_line(std::string_view prefix, fmt::string_view format, fmt::format_args args) {
  write_to_stderr(fmt::format("{}{}\n", prefix, printable(fmt::vformat(format, args))), false);
}

void show_status_line(std::string_view text) { write_to_stderr(printable(text), true); }

}  // namespace bitsmith
