#include "grammar/schema_strings.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "grammar/pattern.h"

namespace bitsmith {

namespace {

constexpr std::string_view kIpv4 = R"(((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)\.){3}(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";

std::string ipv6_pattern() {
  const std::string group = "[0-9A-Fa-f]{1,4}", last_two = fmt::format("({0}:{0}|{1})", group, kIpv4);
  std::string pattern = fmt::format("({}:){{6}}{}", group, last_two);
  // At most seven groups stand around "::".
  for (int after = 0; after <= 7; ++after) {
    pattern += after < 7 ? fmt::format("|(({0}:){{0,{1}}}{0})?::", group, 6 - after) : "|::";
    pattern +=
        after < 2 ? fmt::format("({}){{{}}}", group, after) : fmt::format("({}:){{{}}}{}", group, after - 2, last_two);
  }
  return pattern;
}

std::string uri_pattern() {
  const auto part = [](std::string_view more) {
    return fmt::format(R"(([\w.~!$&'()*+,;={}-]|%[0-9A-Fa-f]{{2}}))", more);
  };
  return fmt::format(R"([A-Za-z][A-Za-z0-9+.-]*:(//({0}*@)?{1}*(:\d*)?(/{3}*)?|/?({2}{3}*)?)(\?{4}*)?(#{4}*)?)",
                     part(":"), part(""), part(":@"), part(":@/"), part(":@/?"));
}

// The formats that are enforced, without the rare forms that validators disagree on, such as leap seconds.
std::optional<std::string> format_pattern(const Json& format) {
  if (!format.is_string()) return std::nullopt;
  const std::string leap_year = R"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)";
  const std::string day = R"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
  const std::string date = fmt::format(R"((?!0000)(\d{{4}}-({})|({})-02-29))", day, leap_year);
  const std::string time = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,18})?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d))";
  const std::string hours = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  const std::string atom = R"([\w!#$%&'*+/=?^`{|}~-]+)";
  const auto label = [](int most) { return fmt::format("[A-Za-z0-9]([A-Za-z0-9-]{{0,{}}}[A-Za-z0-9])?", most - 2); };
  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return date + "[Tt]" + time;
  if (format == "duration") return R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + hours + ")?|" + hours + R"(|\d+W))";
  if (format == "email") return fmt::format(R"({0}(\.{0})*@([A-Za-z0-9]+(-+[A-Za-z0-9]+)*\.)+[A-Za-z]{{2,}})", atom);
  // Within 253 characters, and with no label that would have to be Punycode.
  if (format == "hostname")
    return fmt::format(R"((?!(.*\.)?[^.][^.]--){}((\.{}){{0,3}}|(\.{}){{0,7}}))", label(63), label(62), label(26));
  if (format == "ipv4") return std::string(kIpv4);
  if (format == "ipv6") return "(" + ipv6_pattern() + ")";
  if (format == "uuid") return "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}";
  return format == "uri" ? std::optional(uri_pattern()) : std::nullopt;
}

}  // namespace

bool has_pattern_or_format(const Json& schema) {
  return !member_or_null(schema, "pattern").is_null() || format_pattern(member_or_null(schema, "format"));
}

Automaton string_automaton(const Json& schema, int64_t least, std::optional<int64_t> most) {
  Automaton strings = texts_of_length(0, std::nullopt);
  const auto keep = [&](std::string_view keyword, const auto& allowed) {
    try {
      strings = intersection(strings, allowed());
      if (strings.states.empty()) throw Unenforceable("no string keeps to it and to the keywords beside it");
    } catch (const Unenforceable& reason) {
      throw Unenforceable(fmt::format("{}: {}", keyword, reason.what()));
    }
  };
  if (const std::optional<std::string> format = format_pattern(member_or_null(schema, "format"))) {
    keep("format", [&] { return pattern_automaton("^" + *format + "$"); });
  }
  // One, or after allOf a list.
  for (const Json& pattern : member_or_null(schema, "pattern")) {
    if (!pattern.is_string()) throw Unenforceable("pattern is not a string");
    keep("pattern", [&] { return pattern_automaton(pattern.get_ref<const std::string&>()); });
  }
  if (least > 0 || most) keep(most ? "maxLength" : "minLength", [&] { return texts_of_length(least, most); });
  return strings;
}

}  // namespace bitsmith
