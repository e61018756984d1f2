#include "base/units.h"

#include <cctype>
#include <cmath>
#include <locale>
#include <sstream>
#include <utility>

#include "base/error.h"

namespace bitsmith {

int64_t parse_size(std::string_view text, std::string_view flag) {
  constexpr std::pair<std::string_view, double> kUnits[] = {
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  std::string digits, unit;
  for (const unsigned char c : text) {
    if (unit.empty() && (std::isdigit(c) != 0 || c == '.')) {
      digits += static_cast<char>(c);
    } else if (c != ' ') {
      unit += static_cast<char>(std::tolower(c));
    }
  }
  std::istringstream stream(digits);
  stream.imbue(std::locale::classic());
  double number = 0;
  if (stream >> number && stream.eof()) {
    for (const auto& [name, bytes] : kUnits) {
      if (name == unit && number * bytes >= 1 && number * bytes < 1e18) return std::llround(number * bytes);
    }
  }
  fail(ErrorKind::kUsage, "{}: '{}' is not a size; write it like 20GB, 512MB or 1.5GiB", flag, text);
}

std::string format_size(int64_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (value >= 1e9) return fmt::format("{:.2f} GB", value / 1e9);
  if (value >= 1e6) return fmt::format("{:.1f} MB", value / 1e6);
  if (value >= 1e3) return fmt::format("{:.1f} kB", value / 1e3);
  return fmt::format("{} B", bytes);
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole >= 3600) return fmt::format("{}h {:02}m", whole / 3600, whole / 60 % 60);
  if (whole >= 60) return fmt::format("{}m {:02}s", whole / 60, whole % 60);
  return fmt::format("{}s", whole);
}

std::string format_count(int64_t count) {
  std::string text = std::to_string(count);
  for (auto at = std::ssize(text) - 3; at > (count < 0 ? 1 : 0); at -= 3) text.insert(at, ",");
  return text;
}

}  // namespace bitsmith
