#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace bitsmith::jinja {

inline constexpr int kMaxValueDepth = 160;

struct Node;
class Value;
using Items = std::vector<Value>;
using Members = std::vector<std::pair<Value, Value>>;

enum class Type : uint8_t {
  kUndefined,
  kNone,
  kBoolean,
  kInteger,
  kFloat,
  kString,
  kList,
  kTuple,
  kDict,
  kNamespace,
  kLoop,
  kMacro,
  kFunction,
};

// A Python value, cheap to copy. Only a namespace can change, and the renderer owns those, so no value owns itself.
class Value {
 public:
  Value();
  Value(const Value&);
  Value(Value&&) noexcept;
  Value& operator=(const Value&);
  Value& operator=(Value&&) noexcept;
  ~Value();

  static Value undefined(std::string_view name);
  static Value none();
  static Value boolean(bool value);
  static Value integer(int64_t value);
  static Value real(double value);
  // A JSON integer past 63 bits: it prints exactly and computes as a float.
  static Value huge_integer(uint64_t value);
  static Value string(std::string_view text);
  static Value list(Items items, Type type = Type::kList);
  // A list that stands for a generator, and so is true even when it is empty.
  static Value generated(Items items);
  // The keys must differ.
  static Value dict(Members members);
  static Value name_space(Members& members);
  static Value loop(const Value& list, int64_t index);
  static Value macro(const Node& definition, int64_t scope);
  static Value function(std::string_view name);

  Type type() const { return type_; }
  bool is(Type type) const { return type_ == type; }
  bool is_integer() const { return is(Type::kBoolean) || is(Type::kInteger); }
  bool is_number() const { return is_integer() || is(Type::kFloat); }
  bool is_list() const { return is(Type::kList) || is(Type::kTuple); }
  bool is_nothing() const { return is(Type::kUndefined) || is(Type::kNone); }

  // Each is an error on a value of another type.
  int64_t as_integer() const;
  double as_real() const;
  const std::string& as_string() const;
  const Items& as_items() const;      // a list, a tuple, or what a loop runs over
  const Members& as_members() const;  // a dict or a namespace
  Members& as_namespace() const;
  const Node& as_macro() const;

  // A loop's index, the scope in which a macro was defined, or 1 for a generated list.
  int64_t position() const { return integer_; }
  // What an undefined value or a function is called, or the digits of a huge integer.
  std::string_view label() const;
  bool is_same_object(const Value& other) const;
  // Says that this value cannot be `use`: "a number", "called".
  [[noreturn]] void refuse(std::string_view use) const;

 private:
  explicit Value(Type type, int64_t integer = 0, std::shared_ptr<const void> object = nullptr);
  void contain(const Value& item);

  Type type_ = Type::kUndefined;
  int depth_ = 0;
  int64_t integer_ = 0;
  std::shared_ptr<const void> object_;
};

bool is_true(const Value& value);
bool equals(const Value& a, const Value& b);
bool is_less(const Value& a, const Value& b);
// A list of what a for loop would visit.
Value iterate(const Value& value);
int64_t length_of(const Value& value);
const Value* find_member(const Members& members, const Value& key);
const Value* find_member(const Members& members, std::string_view key);
void set_member(Members& members, const Value& key, Value value);
// A dict's (key, value) tuples.
Items pairs_of(const Value& dict);

struct Arguments {
  Items positional;
  Members named;

  // The argument at `index` or called `name`, else `fallback`.
  Value get(size_t index, std::string_view name, const Value& fallback = {}) const;
};

}  // namespace bitsmith::jinja
