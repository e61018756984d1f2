#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/utf8.h"
#include "text/jinja/budget.h"
#include "text/jinja/formatting.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace bitsmith::jinja {

namespace {

constexpr int64_t kMaxRange = 100'000;

[[noreturn]] void refuse_overflow() { fail(ErrorKind::kInput, "an integer does not fit in 64 bits"); }

int64_t integer_operation(std::string_view symbol, int64_t a, int64_t b) {
  int64_t result = 1;
  if (symbol == "//" || symbol == "%") {
    if (a == INT64_MIN && b == -1) refuse_overflow();
    const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);
    return symbol == "%" ? a % b + (rounds_down ? b : 0) : a / b - (rounds_down ? 1 : 0);
  }
  if (symbol == "**") {
    spend(b);
    for (int64_t i = 0; i < b; ++i) result = integer_operation("*", result, a);
    return result;
  }
  const bool overflows = symbol == "+"   ? __builtin_add_overflow(a, b, &result)
                         : symbol == "-" ? __builtin_sub_overflow(a, b, &result)
                                         : __builtin_mul_overflow(a, b, &result);
  if (overflows) refuse_overflow();
  return result;
}

Value number_operation(std::string_view symbol, const Value& left, const Value& right) {
  const double a = left.as_real(), b = right.as_real();
  if ((symbol[0] == '/' || symbol == "%") && b == 0) fail(ErrorKind::kInput, "division by zero");
  if (left.is_integer() && right.is_integer() && symbol != "/" && (symbol != "**" || b >= 0)) {
    return Value::integer(integer_operation(symbol, left.as_integer(), right.as_integer()));
  }
  if (symbol == "+") return Value::real(a + b);
  if (symbol == "-") return Value::real(a - b);
  if (symbol == "*") return Value::real(a * b);
  if (symbol == "/") return Value::real(a / b);
  if (symbol == "**") return Value::real(std::pow(a, b));
  return Value::real(symbol == "//" ? std::floor(a / b) : a - b * std::floor(a / b));
}

Value repeat(const Value& sequence, int64_t times) {
  Items items;
  std::string text;
  for (int64_t i = 0; i < times; ++i) {
    if (sequence.is_list()) {
      spend(kStepCost * (1 + length_of(sequence)));
      items.insert(items.end(), sequence.as_items().begin(), sequence.as_items().end());
    } else {
      spend(4 + sequence.as_string().size());
      text += sequence.as_string();
    }
  }
  return sequence.is_list() ? Value::list(std::move(items), sequence.type()) : Value::string(text);
}

bool contains(const Value& container, const Value& item) {
  if (container.is(Type::kString)) return find_text(container.as_string(), item.as_string()) != std::string_view::npos;
  if (container.is(Type::kDict)) return find_member(container.as_members(), item) != nullptr;
  const Value list = iterate(container);
  return std::any_of(list.as_items().begin(), list.as_items().end(), [&](const Value& x) { return equals(x, item); });
}

Value loop_attribute(const Value& loop, std::string_view name) {
  const Items& items = loop.as_items();
  const int64_t index = loop.position(), after = std::ssize(items) - index - 1;
  if (name == "index0") return Value::integer(index);
  if (name == "index") return Value::integer(index + 1);
  if (name == "revindex0") return Value::integer(after);
  if (name == "revindex") return Value::integer(after + 1);
  if (name == "length") return Value::integer(std::ssize(items));
  if (name == "depth" || name == "depth0") return Value::integer(name == "depth" ? 1 : 0);
  if (name == "first") return Value::boolean(index == 0);
  if (name == "last") return Value::boolean(after == 0);
  if (name == "previtem" && index > 0) return items[index - 1];
  if (name == "nextitem" && after > 0) return items[index + 1];
  return Value::undefined(name);
}

// The characters from `first` up to `last`.
std::string_view characters_between(std::string_view text, int64_t first, int64_t last) {
  size_t start = 0;
  for (int64_t i = 0; i < first; ++i) next_character(text, start);
  size_t end = start;
  for (int64_t i = first; i < last; ++i) next_character(text, end);
  return text.substr(start, end - start);
}

}  // namespace

Value apply_operator(std::string_view symbol, const Value& a, const Value& b) {
  const auto is_sequence = [](const Value& value) { return value.is(Type::kString) || value.is_list(); };
  if (symbol == "~") return Value::string(to_text(a) + to_text(b));
  if (symbol == "+" && a.is(Type::kString)) return Value::string(a.as_string() + b.as_string());
  if (symbol == "%" && a.is(Type::kString)) return format_with_percent(a.as_string(), b);
  if (symbol == "+" && a.is_list()) {
    Items items = a.as_items();
    items.insert(items.end(), b.as_items().begin(), b.as_items().end());
    return Value::list(std::move(items), a.type());
  }
  if (symbol == "*" && is_sequence(a)) return repeat(a, b.as_integer());
  if (symbol == "*" && is_sequence(b)) return repeat(b, a.as_integer());
  return number_operation(symbol, a, b);
}

bool compare(std::string_view symbol, const Value& a, const Value& b) {
  if (symbol == "==" || symbol == "!=") return equals(a, b) == (symbol == "==");
  if (symbol == "in" || symbol == "not in") return contains(b, a) == (symbol == "in");
  return (symbol[0] == '<' ? is_less(a, b) : is_less(b, a)) || (symbol.size() == 2 && equals(a, b));
}

Value get_item(const Value& container, const Value& key) {
  if (container.is(Type::kUndefined)) container.refuse("a container");
  if (container.is(Type::kDict) || container.is(Type::kNamespace)) {
    if (const Value* found = find_member(container.as_members(), key)) return *found;
  } else if (container.is(Type::kLoop) && key.is(Type::kString)) {
    return loop_attribute(container, key.as_string());
  } else if ((container.is_list() || container.is(Type::kString)) && key.is_integer()) {
    const int64_t length = length_of(container), index = key.as_integer() + (key.as_integer() < 0 ? length : 0);
    if (index >= 0 && index < length) {
      return container.is_list() ? container.as_items()[index]
                                 : Value::string(characters_between(container.as_string(), index, index + 1));
    }
  }
  return Value::undefined(key.is(Type::kString) ? std::string_view(key.as_string()) : "an item");
}

Value get_slice(const Value& sequence, const Value& start, const Value& stop, const Value& step) {
  if (!sequence.is_list() && !sequence.is(Type::kString)) sequence.refuse("a sequence");
  const int64_t length = length_of(sequence);
  const int64_t stride = step.is(Type::kNone) ? 1 : std::clamp(step.as_integer(), -length - 1, length + 1);
  if (stride == 0) fail(ErrorKind::kInput, "a slice has a step of zero");
  const int64_t lowest = stride > 0 ? 0 : -1, highest = lowest + length;
  const auto bound = [&](const Value& given, int64_t fallback) {
    if (given.is(Type::kNone)) return fallback;
    return std::clamp(given.as_integer() + (given.as_integer() < 0 ? length : 0), lowest, highest);
  };
  const int64_t first = bound(start, stride > 0 ? lowest : highest), last = bound(stop, stride > 0 ? highest : lowest);
  if (!sequence.is_list() && stride == 1) return Value::string(characters_between(sequence.as_string(), first, last));

  const Value all = iterate(sequence);
  Items items;
  for (int64_t i = first; stride > 0 ? i < last : i > last; i += stride) items.push_back(all.as_items()[i]);
  return sequence.is_list() ? Value::list(std::move(items), sequence.type())
                            : join_items(Value::list(std::move(items)), "");
}

Value make_range(int64_t start, int64_t stop, int64_t step) {
  if (step == 0) fail(ErrorKind::kInput, "a range has a step of zero");
  Items items;
  for (int64_t i = start; step > 0 ? i < stop : i > stop; i = integer_operation("+", i, step)) {
    if (std::ssize(items) == kMaxRange) fail(ErrorKind::kInput, "a range has more than {} numbers", kMaxRange);
    items.push_back(Value::integer(i));
  }
  return Value::list(std::move(items));
}

}  // namespace bitsmith::jinja
