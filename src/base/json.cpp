#include "base/json.h"

#include <cmath>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/error.h"
#include "base/file.h"

namespace bitsmith {

namespace {

constexpr std::pair<std::string_view, double> kPythonNumbers[] = {
    {"NaN", std::numeric_limits<double>::quiet_NaN()},
    {"Infinity", std::numeric_limits<double>::infinity()},
    {"-Infinity", -std::numeric_limits<double>::infinity()}};

// The parser knows only strict JSON, so Python's numbers pass through it as nulls.
struct MaskedJson {
  std::string text;
  std::map<int64_t, double> number_of_null;  // nulls are counted from 0, the true ones too
};

MaskedJson mask_python_numbers(std::string_view text) {
  MaskedJson masked;
  size_t copied = 0;
  int64_t nulls = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (in_string) {
      if (text[i] == '\\') ++i;
      continue;
    }
    if (text.substr(i).starts_with("null")) ++nulls;
    for (const auto& [word, number] : kPythonNumbers) {
      if (!text.substr(i).starts_with(word)) continue;
      masked.text.append(text.substr(copied, i - copied)).append("null");
      masked.number_of_null[nulls++] = number;
      copied = i + word.size();
      i = copied - 1;
      break;
    }
  }
  masked.text += text.substr(copied);
  return masked;
}

// nlohmann's SAX interface. Its own builder compares each key of an ordered object with all the keys before it.
template <class Value>
class JsonBuilder {
 public:
  JsonBuilder(std::string_view name, int64_t max_keys, std::map<int64_t, double> number_of_null = {})
      : name_(name), max_keys_(max_keys), number_of_null_(std::move(number_of_null)) {}

  Value parse(std::string_view text) {
    Value::sax_parse(text, this);
    return std::move(open_[0].values.at(0));
  }

  bool null() {
    const auto masked = number_of_null_.find(nulls_++);
    return masked == number_of_null_.end() ? add(nullptr) : add(masked->second);
  }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool string(std::string& value) { return add(value); }
  bool binary(typename Value::binary_t&) { return false; }
  bool start_array(size_t) { return open(); }
  bool start_object(size_t) { return open(); }
  bool end_array() { return add(close().values); }

  bool key(std::string& key) {
    if (std::ssize(open_.back().keys) == max_keys_) {
      fail(ErrorKind::kInput, "{}: a JSON object has more than {} keys", name_, max_keys_);
    }
    open_.back().keys.push_back(key);
    return true;
  }

  // As in Python, a repeated key keeps its first place and its last value.
  bool end_object() {
    auto [keys, values] = close();
    typename Value::object_t object;
    if constexpr (std::is_same_v<Value, Json>) {
      object.reserve(keys.size());
      std::map<std::string_view, Value*> members;
      for (size_t i = 0; i < keys.size(); ++i) {
        Value*& member = members[keys[i]];
        if (member == nullptr) member = &object.emplace_back(keys[i], nullptr).second;
        *member = std::move(values[i]);
      }
    } else {
      for (size_t i = 0; i < keys.size(); ++i) object[std::move(keys[i])] = std::move(values[i]);
    }
    return add(std::move(object));
  }

  bool parse_error(size_t, const std::string&, const std::exception& error) {
    const std::string_view reason = error.what();
    fail(ErrorKind::kInput, "{}: not valid JSON: {}", name_, reason.substr(reason.find("] ") + 2, 200));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    std::vector<Value> values;
  };

  bool add(Value value) {
    open_.back().values.push_back(std::move(value));
    return true;
  }

  // Depth would overflow the stack when the value is copied or printed.
  bool open() {
    if (std::ssize(open_) > kMaxJsonDepth) {
      fail(ErrorKind::kInput, "{}: JSON is nested more than {} levels deep", name_, kMaxJsonDepth);
    }
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container container = std::move(open_.back());
    open_.pop_back();
    return container;
  }

  std::string_view name_;
  int64_t max_keys_, nulls_ = 0;
  std::map<int64_t, double> number_of_null_;
  std::vector<Container> open_ = std::vector<Container>(1);  // the first holds the result
};

template <class Value>
Value parse_python_json_as(std::string_view text, std::string_view name) {
  if (text.find("NaN") == std::string_view::npos && text.find("Infinity") == std::string_view::npos) {
    return JsonBuilder<Value>(name, INT64_MAX).parse(text);
  }
  MaskedJson masked = mask_python_numbers(text);
  return JsonBuilder<Value>(name, INT64_MAX, std::move(masked.number_of_null)).parse(masked.text);
}

std::string dump_python_json(const Json& value, const std::string& line_start) {
  if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    return std::isnan(value.get<double>()) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
  }
  if (!value.is_structured() || value.empty()) return dump_json(value);
  const std::string indented = line_start + "  ";
  std::string text = value.is_object() ? "{" : "[";
  for (const auto& [key, item] : value.items()) {
    text += (text.size() > 1 ? "," : "") + indented;
    if (value.is_object()) text += dump_json(key) + ": ";
    text += dump_python_json(item, indented);
  }
  return text + line_start + (value.is_object() ? "}" : "]");
}

}  // namespace

Json parse_json(std::string_view text, std::string_view name) {
  return JsonBuilder<Json>(name, kMaxJsonKeys).parse(text);
}

SortedJson parse_sorted_json(std::string_view text, std::string_view name) {
  return JsonBuilder<SortedJson>(name, INT64_MAX).parse(text);
}

Json parse_python_json(std::string_view text, std::string_view name) { return parse_python_json_as<Json>(text, name); }

Json read_json(const std::filesystem::path& path) {
  return parse_python_json(read_file(path, kMaxJsonFileBytes), path.string());
}

SortedJson read_sorted_json(const std::filesystem::path& path) {
  return parse_python_json_as<SortedJson>(read_file(path, kMaxJsonFileBytes), path.string());
}

Json read_object_if_present(const fs::path& path) {
  if (!exists_quietly(path)) return Json::object();
  Json value = read_json(path);
  if (!value.is_object()) fail(ErrorKind::kInput, "{}: expected a JSON object; download it again", path.string());
  return value;
}

const Json& member_or_null(const Json& object, const std::string& key) {
  static const Json null;
  return object.contains(key) ? object[key] : null;
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void write_json(const std::filesystem::path& path, const Json& value) {
  write_file(path, dump_python_json(value, "\n") + "\n");
}

}  // namespace bitsmith
