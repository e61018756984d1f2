#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "base/json.h"

namespace bitsmith {

// Reads the fields of a request's JSON object, and remembers which were asked for, so that the rest can be logged.
// A null is the same as no field. Every error is an ApiError of status 400 that names the field.
class Fields {
 public:
  // `prefix` goes before each name in an error: "stream_options."
  explicit Fields(const Json& object, std::string prefix = "") : object_(object), prefix_(std::move(prefix)) {}

  // The fields of an object inside this one; none if it is absent.
  Fields nested(std::string_view name);
  // Those of each item of an array, which must be objects.
  void for_each(std::string_view name, FunctionRef<void(Fields&)> visit);

  const Json* find(std::string_view name);
  const Json* object(std::string_view name);
  const Json* array(std::string_view name);
  std::optional<bool> boolean(std::string_view name);
  std::optional<double> number(std::string_view name, double low, double high);
  std::optional<int64_t> integer(std::string_view name, int64_t low, int64_t high);
  std::optional<std::string> text(std::string_view name);
  // Not empty.
  std::string required_text(std::string_view name);
  std::optional<std::string> one_of(std::string_view name, std::span<const std::string_view> choices);
  std::optional<std::string> one_of(std::string_view name, std::initializer_list<std::string_view> choices) {
    return one_of(name, std::span(choices.begin(), choices.size()));
  }

  // For a feature that is not there: the field may only have a value that asks for nothing. `allowed` is a JSON array.
  void allow_only(std::string_view name, std::string_view allowed);
  // The same for a feature that has no such value.
  void forbid(std::string_view name, std::string_view advice);
  // For labels and hints, which change no answer and are not worth a line in the log.
  void skip(std::initializer_list<std::string_view> names);
  // The names of the fields that nobody asked for.
  std::vector<std::string> unread() const;
  [[noreturn]] void refuse(std::string_view name, std::string_view reason) const;

 private:
  const Json* find_typed(std::string_view name, std::string_view type);

  const Json& object_;
  std::string prefix_;
  std::vector<std::string> known_;
};

}  // namespace bitsmith
