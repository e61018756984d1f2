#include "base/log.h"

#include <atomic>
#include <cstdio>
#include <mutex>

#include "base/utf8.h"

namespace bitsmith {

namespace {

std::atomic<int> mutes = 0;

void write_to_stderr(std::string_view text, bool is_status) {
  if (mutes > 0) return;
  static std::mutex mutex;
  static bool status_shown = false;
  const std::lock_guard lock(mutex);
  const std::string line = fmt::format("{}{}", status_shown ? "\r\x1b[K" : "", text);
  std::fwrite(line.data(), 1, line.size(), stderr);
  status_shown = is_status && !text.empty();
}

}  // namespace

std::string printable(std::string_view given) {
  const std::string text = repair_utf8(given);
  std::string result;
  for (size_t start = 0, end = 0; end < text.size(); start = end) {
    const auto code = static_cast<uint32_t>(next_character(text, end));
    // The second kind ends a line, turns text around, or is no character of XML.
    if (code < 0x20 || (code >= 0x7F && code < 0xA0)) {
      result += code < 0x80 ? fmt::format("\\x{:02x}", code) : fmt::format("\\u{:04x}", code);
    } else if ((code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069) || code == 0xFFFE ||
               code == 0xFFFF) {
      result += fmt::format("\\u{:04x}", code);
    } else {
      result.append(text, start, end - start);
    }
  }
  return result;
}

void log_line(std::string_view prefix, fmt::string_view format, fmt::format_args args) {
  write_to_stderr(fmt::format("{}{}\n", prefix, printable(fmt::vformat(format, args))), false);
}

void show_status_line(std::string_view text) { write_to_stderr(printable(text), true); }

MutedLog::MutedLog() { ++mutes; }

MutedLog::~MutedLog() { --mutes; }

}  // namespace bitsmith
