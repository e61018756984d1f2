#include "grammar/schema_numbers.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <compare>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "grammar/pattern.h"

namespace bitsmith {

namespace {

// Each remainder is a state.
constexpr int kMaxDivisor = 1024;

struct Decimal {
  bool negative = false;
  std::string whole, fraction;  // the fraction has no zeros at its end
};

// A float has the fewest digits that name it, as its writer gave them. Validators compare a large one exactly.
Decimal to_decimal(const Json& number) {
  const auto value = number.get<double>();
  Decimal decimal{value < 0};
  if (!number.is_number_float() || value == std::floor(value)) {
    decimal.whole = trimmed(number.is_number_float() ? fmt::format("{:.0f}", value) : number.dump(), "-");
    return decimal;
  }
  const std::string text = fmt::format("{}", std::abs(value));  // 0.25 or 2.5e-07
  const size_t point = text.find('.'), exponent = text.find("e-");
  if (exponent == std::string::npos) return {value < 0, text.substr(0, point), text.substr(point + 1)};
  const std::string zeros(std::stoul(text.substr(exponent + 2)) - 1, '0');
  return {value < 0, "0", zeros + replaced(text.substr(0, exponent), ".", "")};
}

// How far a number has been compared with a bound, digit by digit.
struct Comparison {
  bool negative = false, in_fraction = false;
  size_t place = 0;
  int order = 0;  // of the sizes, by the digits so far

  auto operator<=>(const Comparison&) const = default;

  Comparison after_point(const Decimal& bound) const {
    return {negative, true, 0, place == bound.whole.size() ? order : place < bound.whole.size() ? -1 : 1};
  }

  Comparison after_digit(char digit, const Decimal& bound) const {
    const std::string& digits = in_fraction ? bound.fraction : bound.whole;
    if (!in_fraction && place >= digits.size()) return {negative, false, digits.size() + 1, 1};
    const char theirs = place < digits.size() ? digits[place] : '0';
    const int next = order != 0 ? order : std::clamp(digit - theirs, -1, 1);
    return {negative, in_fraction, in_fraction && next != 0 ? 0 : std::min(place + 1, digits.size()), next};
  }

  // Of a number that ends here and is not −0.
  int final_order(const Decimal& bound) const {
    if (negative != bound.negative) return negative ? -1 : 1;
    if (!in_fraction) return after_point(bound).final_order(bound);
    const int sizes = order == 0 && place < bound.fraction.size() ? -1 : order;
    return negative ? -sizes : sizes;
  }
};

// `side` is 1 for the numbers above the bound, and −1 for those below.
Automaton beyond(const Decimal& bound, int side, bool exclusive) {
  return Automaton::explore(Comparison(), [&](const Comparison& so_far, const auto& go) {
    if (so_far == Comparison()) go(only_character('-'), {.negative = true});
    if (!so_far.in_fraction) go(only_character('.'), so_far.after_point(bound));
    for (char digit = '0'; digit <= '9'; ++digit) {
      go(only_character(digit), so_far.negative == bound.negative ? so_far.after_digit(digit, bound)
                                                                  : Comparison{so_far.negative, so_far.in_fraction, 1});
    }
    return so_far.final_order(bound) * side >= (exclusive ? 1 : 0);
  });
}

Automaton multiples_of(const Json& step) {
  const double size = step.is_number() ? step.get<double>() : 0;
  if (size < 1 || size > kMaxDivisor || size != std::floor(size)) {
    throw Unenforceable(fmt::format("it must be a whole number up to {}", kMaxDivisor));
  }
  return Automaton::explore(0, [divisor = static_cast<int>(size)](int remainder, const auto& go) {
    go(only_character('-'), remainder);
    for (int digit = 0; digit <= 9; ++digit) go(only_character('0' + digit), (remainder * 10 + digit) % divisor);
    return remainder == 0;
  });
}

}  // namespace

Automaton number_automaton(const Json& schema, bool whole) {
  Automaton numbers = pattern_automaton(whole ? R"(^(0|-?[1-9]\d*)$)" : R"(^((0|-?[1-9]\d*)(\.\d+)?|-0\.0*[1-9]\d*)$)");
  for (const auto& [inclusive, exclusive, side] :
       {std::tuple("minimum", "exclusiveMinimum", 1), std::tuple("maximum", "exclusiveMaximum", -1)}) {
    const Json& flag = member_or_null(schema, exclusive);  // a boolean in draft 4
    for (const char* key : {inclusive, exclusive}) {
      Json bound = member_or_null(schema, key);
      if (bound.is_null() || (key == exclusive && flag.is_boolean())) continue;
      if (!bound.is_number()) throw Unenforceable(fmt::format("{} is not a number", key));
      const bool open = key == exclusive || flag == true;
      // A reader rounds 0.1000000000000000001 to the bound 0.1, so the next float becomes the bound.
      if (open && !whole) bound = std::nextafter(bound.get<double>(), side * std::numeric_limits<double>::max());
      numbers = intersection(numbers, beyond(to_decimal(bound), side, open && whole));
    }
  }
  if (numbers.states.empty()) {
    throw Unenforceable(fmt::format("no {} lies between minimum and maximum", whole ? "integer" : "number"));
  }
  const Json& step = member_or_null(schema, "multipleOf");
  if (step.is_null()) return numbers;
  try {
    numbers = intersection(numbers, multiples_of(step));
    if (numbers.states.empty()) throw Unenforceable("no multiple lies between the bounds");
  } catch (const Unenforceable& reason) {
    throw Unenforceable(fmt::format("multipleOf: {}", reason.what()));
  }
  return numbers;
}

bool may_have_lost_digits(const Json& value) {
  if (value.is_structured()) return std::any_of(value.begin(), value.end(), may_have_lost_digits);
  // 1e+30 has lost none.
  constexpr size_t kLongSpelling = 19;
  return value.is_number_float() && std::abs(value.get<double>()) >= 0x1p63 && value.dump().size() >= kLongSpelling;
}

}  // namespace bitsmith
