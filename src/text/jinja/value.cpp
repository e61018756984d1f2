#include "text/jinja/value.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "base/utf8.h"
#include "text/jinja/budget.h"

namespace bitsmith::jinja {

namespace {

std::shared_ptr<const void> share_text(std::string_view text) {
  spend(kStepCost + text.size());
  return std::make_shared<const std::string>(text);
}

std::shared_ptr<const void> borrow(const void* object) { return {std::shared_ptr<const void>(), object}; }

}  // namespace

Value::Value() = default;
Value::Value(const Value&) = default;
Value::Value(Value&&) noexcept = default;
Value& Value::operator=(const Value&) = default;
Value& Value::operator=(Value&&) noexcept = default;
Value::~Value() = default;

Value::Value(Type type, int64_t integer, std::shared_ptr<const void> object)
    : type_(type), integer_(integer), object_(std::move(object)) {}

Value Value::undefined(std::string_view name) { return Value(Type::kUndefined, 0, share_text(name.substr(0, 80))); }
Value Value::none() { return Value(Type::kNone); }
Value Value::boolean(bool value) { return Value(Type::kBoolean, value ? 1 : 0); }
Value Value::integer(int64_t value) { return Value(Type::kInteger, value); }
Value Value::real(double value) { return Value(Type::kFloat, std::bit_cast<int64_t>(value)); }
Value Value::string(std::string_view text) { return Value(Type::kString, 0, share_text(text)); }
Value Value::name_space(Members& members) { return Value(Type::kNamespace, 0, borrow(&members)); }
Value Value::macro(const Node& definition, int64_t scope) { return Value(Type::kMacro, scope, borrow(&definition)); }
Value Value::function(std::string_view name) { return Value(Type::kFunction, 0, share_text(name)); }

Value Value::huge_integer(uint64_t value) {
  return Value(Type::kFloat, std::bit_cast<int64_t>(static_cast<double>(value)), share_text(std::to_string(value)));
}

Value Value::list(Items items, Type type) {
  spend(kStepCost * (items.size() + 1));
  Value list(type);
  for (const Value& item : items) list.contain(item);
  list.object_ = std::make_shared<const Items>(std::move(items));
  return list;
}

Value Value::generated(Items items) {
  Value made = list(std::move(items));
  made.integer_ = 1;
  return made;
}

Value Value::dict(Members members) {
  spend(kStepCost * (members.size() + 1));
  Value dict(Type::kDict);
  for (const auto& [key, value] : members) {
    dict.contain(key);
    dict.contain(value);
  }
  dict.object_ = std::make_shared<const Members>(std::move(members));
  return dict;
}

Value Value::loop(const Value& list, int64_t index) {
  Value loop(Type::kLoop, index, list.object_);
  loop.contain(list);
  return loop;
}

void Value::contain(const Value& item) {
  depth_ = std::max(depth_, item.depth_ + 1);
  if (depth_ > kMaxValueDepth) fail(ErrorKind::kInput, "a value is nested more than {} levels deep", kMaxValueDepth);
}

int64_t Value::as_integer() const {
  if (!is_integer()) refuse("an integer");
  return integer_;
}

double Value::as_real() const {
  if (!is_number()) refuse("a number");
  return is_integer() ? static_cast<double>(integer_) : std::bit_cast<double>(integer_);
}

const std::string& Value::as_string() const {
  if (!is(Type::kString)) refuse("a string");
  return *static_cast<const std::string*>(object_.get());
}

const Items& Value::as_items() const {
  if (!is_list() && !is(Type::kLoop)) refuse("a list");
  return *static_cast<const Items*>(object_.get());
}

const Members& Value::as_members() const {
  if (!is(Type::kDict) && !is(Type::kNamespace)) refuse("a mapping");
  return *static_cast<const Members*>(object_.get());
}

Members& Value::as_namespace() const {
  if (!is(Type::kNamespace)) refuse("a namespace");
  return const_cast<Members&>(as_members());
}

const Node& Value::as_macro() const {
  if (!is(Type::kMacro)) refuse("a function");
  return *static_cast<const Node*>(object_.get());
}

std::string_view Value::label() const {
  const bool has_label = object_ && (is(Type::kUndefined) || is(Type::kFunction) || is(Type::kFloat));
  return has_label ? *static_cast<const std::string*>(object_.get()) : std::string_view();
}

bool Value::is_same_object(const Value& other) const {
  return type_ == other.type_ && integer_ == other.integer_ && object_ == other.object_;
}

void Value::refuse(std::string_view use) const {
  constexpr std::array kNames = {"",        "none",      "a boolean",   "an integer", "a float", "a string",  "a list",
                                 "a tuple", "a mapping", "a namespace", "a loop",     "a macro", "a function"};
  if (is(Type::kUndefined)) fail(ErrorKind::kInput, "'{}' is undefined", label().empty() ? "a value" : label());
  fail(ErrorKind::kInput, "{} was used as {}", kNames[static_cast<size_t>(type_)], use);
}

bool is_true(const Value& value) {
  if (value.is_nothing()) return false;
  if (value.is_number()) return value.as_real() != 0;
  if (value.is(Type::kString)) return !value.as_string().empty();
  return value.position() == 1 || !(value.is_list() || value.is(Type::kDict)) || length_of(value) > 0;
}

bool equals(const Value& a, const Value& b) {
  spend(8);
  if (a.is_integer() && b.is_integer()) return a.as_integer() == b.as_integer();
  if (a.is_number() && b.is_number()) return a.as_real() == b.as_real();
  if (a.type() != b.type()) return false;
  if (a.is(Type::kString)) {
    spend(std::min(a.as_string().size(), b.as_string().size()));
    return a.as_string() == b.as_string();
  }
  if (a.is_list()) {
    return std::equal(a.as_items().begin(), a.as_items().end(), b.as_items().begin(), b.as_items().end(), equals);
  }
  if (!a.is(Type::kDict)) return a.is_nothing() || a.is_same_object(b);
  return length_of(a) == length_of(b) &&
         std::all_of(a.as_members().begin(), a.as_members().end(), [&](const auto& member) {
           const Value* other = find_member(b.as_members(), member.first);
           return other != nullptr && equals(member.second, *other);
         });
}

bool is_less(const Value& a, const Value& b) {
  spend(8);
  if (a.is_integer() && b.is_integer()) return a.as_integer() < b.as_integer();
  if (a.is(Type::kString)) {
    spend(std::min(a.as_string().size(), b.as_string().size()));
    return a.as_string() < b.as_string();
  }
  if (!a.is_list()) return a.as_real() < b.as_real();
  const Items &left = a.as_items(), &right = b.as_items();
  const auto [x, y] = std::mismatch(left.begin(), left.end(), right.begin(), right.end(), equals);
  return y != right.end() && (x == left.end() || is_less(*x, *y));
}

Value iterate(const Value& value) {
  if (value.is_list()) return value;
  spend(kStepCost * length_of(value));
  Items items;
  if (value.is(Type::kDict)) {
    for (const auto& member : value.as_members()) items.push_back(member.first);
  } else if (value.is(Type::kString)) {
    const std::string_view text = value.as_string();
    for (size_t start = 0, end = 0; end < text.size(); start = end) {
      next_character(text, end);
      items.push_back(Value::string(text.substr(start, end - start)));
    }
  }
  return Value::list(std::move(items));
}

int64_t length_of(const Value& value) {
  if (value.is(Type::kUndefined)) return 0;
  if (value.is(Type::kDict)) return std::ssize(value.as_members());
  if (!value.is(Type::kString)) return std::ssize(value.as_items());
  spend(value.as_string().size());
  return static_cast<int64_t>(count_characters(value.as_string()));
}

const Value* find_member(const Members& members, const Value& key) {
  for (const auto& member : members) {
    if (equals(member.first, key)) return &member.second;
  }
  return nullptr;
}

const Value* find_member(const Members& members, std::string_view key) {
  for (const auto& member : members) {
    spend(4 + key.size() / 8);
    if (member.first.is(Type::kString) && member.first.as_string() == key) return &member.second;
  }
  return nullptr;
}

void set_member(Members& members, const Value& key, Value value) {
  for (auto& member : members) {
    if (equals(member.first, key)) {
      member.second = std::move(value);
      return;
    }
  }
  members.emplace_back(key, std::move(value));
}

Items pairs_of(const Value& dict) {
  Items pairs;
  for (const auto& [key, value] : dict.as_members()) pairs.push_back(Value::list({key, value}, Type::kTuple));
  return pairs;
}

Value Arguments::get(size_t index, std::string_view name, const Value& fallback) const {
  if (index < positional.size()) return positional[index];
  const Value* value = find_member(named, name);
  return value != nullptr ? *value : fallback;
}

}  // namespace bitsmith::jinja
