#include "grammar/schema_scalars.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "grammar/schema_merge.h"

namespace bitsmith {

namespace {

// XGrammar's limits, past which it would leave multipleOf out.
constexpr double kMaxDivisor = 1024, kMaxRangeWithDivisor = 10'000;
// Bounds are drawn in to the whole numbers that every reader of JSON holds exactly.
constexpr double kLargestExact = 0x1p53 - 1;

// The common forms of the formats that are enforced. XGrammar's own work only inside JSON's quotes, and have dates such
// as 31 February.
std::optional<std::string> format_pattern(const Json& format) {
  if (!format.is_string()) return std::nullopt;
  const std::string leap_year = R"(\d\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)";
  const std::string date =
      R"((([1-9]\d\d\d|0[1-9]\d\d)-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|()" +
      leap_year + ")-02-29)";
  const std::string time = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  const std::string label = "[a-z0-9]+(-[a-z0-9]+)*", byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string hours = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";
  const std::string group = "[0-9a-f]{1,4}";
  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return date + "T" + time;
  if (format == "duration") return R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)()" + hours + ")?|" + hours + R"(|\d+W))";
  if (format == "email") return R"([\w+-]+(\.[\w+-]+)*@()" + label + R"(\.)+[a-z]{2,})";
  if (format == "hostname") return label + R"((\.)" + label + ")*";
  if (format == "ipv4") return "(" + byte + R"(\.){3})" + byte;
  if (format == "ipv6") return fmt::format("({0}:){{7}}{0}|({0}(:{0}){{0,3}})?::({0}(:{0}){{0,2}})?", group);
  if (format == "uuid") return "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}";
  if (format != "uri") return std::nullopt;
  const std::string rest = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*)";
  return fmt::format(R"([a-z][a-z0-9+.-]*:(//([\w.-]+(:\d+)?)?([/?]{0})?|\w{0})(#{0})?)", rest);
}

struct Bound {
  double value;
  bool exclusive;
};

// The tighter of minimum and exclusiveMinimum; `sign` is −1 for the maximum.
std::optional<Bound> read_bound(const Json& schema, const char* inclusive, const char* exclusive, int sign) {
  std::optional<Bound> bound;
  const Json& flag = member_or_null(schema, exclusive);  // a boolean in draft 4
  for (const char* key : {inclusive, exclusive}) {
    const Json& value = member_or_null(schema, key);
    if (value.is_null() || (key == exclusive && flag.is_boolean())) continue;
    if (!value.is_number()) throw Unenforceable(fmt::format("{} is not a number", key));
    const auto number = value.get<double>();
    if (sign * number > kLargestExact) throw Unenforceable(fmt::format("{} is beyond 2^53", key));
    if (!bound || sign * number >= sign * bound->value) {
      bound = {std::clamp(number, -kLargestExact, kLargestExact), key == exclusive || flag == true};
    }
  }
  return bound;
}

std::optional<Bound> lower_bound_of(const Json& schema) { return read_bound(schema, "minimum", "exclusiveMinimum", 1); }
std::optional<Bound> upper_bound_of(const Json& schema) {
  return read_bound(schema, "maximum", "exclusiveMaximum", -1);
}

}  // namespace

std::optional<int64_t> count_keyword(const Json& schema, const std::string& key) {
  const Json& value = member_or_null(schema, key);
  if (value.is_null()) return std::nullopt;
  const double count = value.is_number() ? value.get<double>() : -1;
  if (count < 0 || count != std::floor(count)) throw Unenforceable(fmt::format("{} is not a count", key));
  if (count > kMaxSchemaCount && key.starts_with("min"))
    throw Unenforceable(fmt::format("{} is over {}", key, kMaxSchemaCount));
  return static_cast<int64_t>(std::min<double>(count, kMaxSchemaCount));
}

Json narrow_string(const Json& schema, Spelling spelling, int64_t& pattern_size) {
  Json narrow = {{"type", "string"}};
  const auto match = [&](std::string_view keyword, const std::string& pattern) {
    try {
      const NarrowPattern narrowed = narrow_pattern(pattern, spelling);
      narrow["pattern"] = narrowed.text;
      pattern_size = narrowed.size;
    } catch (const Unenforceable& reason) {
      throw Unenforceable(fmt::format("{}: {}", keyword, reason.what()));
    }
  };
  const int64_t least = count_keyword(schema, "minLength").value_or(0);
  const std::optional<int64_t> most = count_keyword(schema, "maxLength");
  if (most && *most < least) throw Unenforceable("minLength is more than maxLength");
  if (const Json& pattern = member_or_null(schema, "pattern"); !pattern.is_null()) {
    if (!pattern.is_string()) throw Unenforceable("pattern is not a string");
    if (least > 0 || most) throw Unenforceable("pattern cannot go with minLength or maxLength; count in the pattern");
    match("pattern", pattern.get<std::string>());
  } else if (const std::optional<std::string> format = format_pattern(member_or_null(schema, "format"))) {
    if (least > 1 || most) throw Unenforceable("format cannot go with minLength or maxLength");
    match("format", *format);
  } else if (spelling == Spelling::kGemma && (least > 0 || most)) {
    // XGrammar drops lengths in this style.
    match("minLength or maxLength", fmt::format(".{{{},{}}}", least, most ? std::to_string(*most) : ""));
  } else if (most || least > 0) {
    narrow["minLength"] = least;
    if (most) narrow["maxLength"] = *most;
    pattern_size = most ? 0 : least;
  }
  return narrow;
}

Json narrow_integer(const Json& schema) {
  Json narrow = {{"type", "integer"}};
  const std::optional<Bound> lower = lower_bound_of(schema), upper = upper_bound_of(schema);
  const double least = !lower             ? -kLargestExact
                       : lower->exclusive ? std::floor(lower->value) + 1
                                          : std::ceil(lower->value);
  const double most = !upper             ? kLargestExact
                      : upper->exclusive ? std::ceil(upper->value) - 1
                                         : std::floor(upper->value);
  if (least > most) throw Unenforceable("no integer lies between minimum and maximum");
  if (lower) narrow["minimum"] = static_cast<int64_t>(least);
  if (upper) narrow["maximum"] = static_cast<int64_t>(most);
  if (const Json& step = member_or_null(schema, "multipleOf"); !step.is_null() && step != 1) {
    const double divisor = step.is_number() ? step.get<double>() : 0;
    if (divisor < 1 || divisor > kMaxDivisor || divisor != std::floor(divisor) ||
        ((lower || upper) && most - least >= kMaxRangeWithDivisor)) {
      throw Unenforceable(
          fmt::format("multipleOf must be a whole number up to {}, with no bounds or two that are under {} apart",
                      kMaxDivisor, kMaxRangeWithDivisor));
    }
    if (std::ceil(least / divisor) * divisor > most) throw Unenforceable("no multipleOf lies between the bounds");
    narrow["multipleOf"] = static_cast<int64_t>(divisor);
  }
  return narrow;
}

Json narrow_number(const Json& schema) {
  if (schema.contains("multipleOf")) return narrow_integer(schema);
  Json narrow = {{"type", "number"}};
  const std::optional<Bound> lower = lower_bound_of(schema), upper = upper_bound_of(schema);
  if (lower && upper &&
      (lower->value > upper->value || (lower->value == upper->value && (lower->exclusive || upper->exclusive)))) {
    throw Unenforceable("no number lies between minimum and maximum");
  }
  if (lower) narrow[lower->exclusive ? "exclusiveMinimum" : "minimum"] = lower->value;
  if (upper) narrow[upper->exclusive ? "exclusiveMaximum" : "maximum"] = upper->value;
  return narrow;
}

}  // namespace bitsmith
