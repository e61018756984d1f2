#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace bitsmith {

// Reads the fields of a request's JSON object, and remembers which were asked for, so that none goes unnoticed.
// A null is the same as no field. Every error is an ApiError of status 400 that names the field.
class Fields {
 public:
  // `prefix` goes before each name in an error: "stream_options."
  explicit Fields(const Json& object, std::string prefix = "") : object_(object), prefix_(std::move(prefix)) {}

  const Json* find(std::string_view name);
  const Json* object(std::string_view name);
  const Json* array(std::string_view name);
  std::optional<bool> boolean(std::string_view name);
  std::optional<double> number(std::string_view name, double low, double high);
  std::optional<int64_t> integer(std::string_view name, int64_t low, int64_t high);
  std::optional<std::string> text(std::string_view name);

  // For a feature that is not there: the field may only have a value that asks for nothing. `allowed` is a JSON array.
  void allow_only(std::string_view name, std::string_view allowed);
  // Refuses the first field that nobody asked for.
  void refuse_the_rest() const;
  [[noreturn]] void refuse(std::string_view name, std::string_view reason) const;

 private:
  const Json* find_typed(std::string_view name, std::string_view type);

  const Json& object_;
  std::string prefix_;
  std::vector<std::string> known_;
};

}  // namespace bitsmith
