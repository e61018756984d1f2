#include "base/json.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "base/error.h"
#include "base/file.h"

namespace bitsmith {

namespace {

// Depth would overflow the stack when the value is copied or printed, and ordered keys cost quadratic time.
void check_json_limits(std::string_view text, std::string_view name, bool limit_keys) {
  std::vector<int> keys_of_open_values;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      if (c == '\\') ++i;
      in_string = c != '"';
    } else if (c == '"') {
      in_string = true;
    } else if (c == '[' || c == '{') {
      keys_of_open_values.push_back(0);
      if (std::ssize(keys_of_open_values) > kMaxJsonDepth) {
        fail(ErrorKind::kInput, "{}: JSON is nested more than {} levels deep", name, kMaxJsonDepth);
      }
    } else if (keys_of_open_values.empty()) {
      continue;
    } else if (c == ']' || c == '}') {
      keys_of_open_values.pop_back();
    } else if (c == ':' && limit_keys && ++keys_of_open_values.back() > kMaxJsonKeys) {
      fail(ErrorKind::kInput, "{}: a JSON object has more than {} keys", name, kMaxJsonKeys);
    }
  }
}

template <class Value>
Value parse_json_as(std::string_view text, std::string_view name) {
  check_json_limits(text, name, std::is_same_v<Value, Json>);
  try {
    return Value::parse(text);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view reason = error.what();
    fail(ErrorKind::kInput, "{}: not valid JSON: {}", name, reason.substr(reason.find("] ") + 2, 200));
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view name) { return parse_json_as<Json>(text, name); }

SortedJson parse_sorted_json(std::string_view text, std::string_view name) {
  return parse_json_as<SortedJson>(text, name);
}

Json read_json(const std::filesystem::path& path) {
  return parse_json(read_file(path, kMaxJsonFileBytes), path.string());
}

SortedJson read_sorted_json(const std::filesystem::path& path) {
  return parse_sorted_json(read_file(path, kMaxJsonFileBytes), path.string());
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void write_json(const std::filesystem::path& path, const Json& value) { write_file(path, dump_json(value, 2) + "\n"); }

}  // namespace bitsmith
