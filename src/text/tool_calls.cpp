#include "text/tool_calls.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "text/call_literals.h"

namespace bitsmith {

namespace {

// JSON, or else the same with Python's quotes and words, a last comma, or line ends inside a string.
Json parse_container(std::string_view text) {
  std::optional<Json> value = try_parse_json(text);
  return value ? std::move(*value) : read_python_container(text).value_or(Json());
}

const Json* follow_reference(const Json& root, const Json& reference) {
  if (!reference.is_string() || !reference.get_ref<const std::string&>().starts_with('#')) return nullptr;
  try {
    return &root.at(Json::json_pointer(reference.get<std::string>().substr(1)));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

// The schema and all that it reaches through anyOf, oneOf, allOf and $ref, once each.
std::vector<const Json*> alternatives_of(const Json& root, const Json& schema) {
  std::vector<const Json*> found = {&schema};
  std::set<const Json*> seen = {&schema, nullptr};
  const auto add = [&](const Json* other) {
    if (seen.insert(other).second) found.push_back(other);
  };
  for (size_t next = 0; next < found.size(); ++next) {
    add(follow_reference(root, member_or_null(*found[next], "$ref")));
    for (const char* key : {"anyOf", "oneOf", "allOf"}) {
      for (const Json& other : member_or_null(*found[next], key)) add(&other);
    }
  }
  return found;
}

bool declares(const Json& root, const std::string& parameter) {
  return std::ranges::any_of(alternatives_of(root, root), [&](const Json* object) {
    return member_or_null(*object, "properties").contains(parameter);
  });
}

// JSON Schema's names for the types that the parameter may have. Empty if it is declared without any.
std::set<std::string> types_of(const Json& root, const std::string& parameter) {
  std::set<std::string> types;
  bool declared = false;
  for (const Json* object : alternatives_of(root, root)) {
    const Json& property = member_or_null(member_or_null(*object, "properties"), parameter);
    declared = declared || !property.is_null();
    for (const Json* schema : alternatives_of(root, property)) {
      for (const Json& type : member_or_null(*schema, "type")) {
        if (type.is_string()) types.insert(type.get<std::string>());
      }
      for (const Json& value : member_or_null(*schema, "enum")) types.insert(value.type_name());
      if (schema->contains("const")) types.insert((*schema)["const"].type_name());
      if (member_or_null(*schema, "nullable") == true) types.insert("null");
    }
  }
  if (!declared) types.insert("string");
  // Schemas written by hand often use Python's names.
  for (const auto& [alias, name] :
       {std::pair("int", "integer"), std::pair("float", "number"), std::pair("bool", "boolean"),
        std::pair("dict", "object"), std::pair("list", "array"), std::pair("tuple", "array")}) {
    if (types.contains(alias)) types.insert(name);
  }
  return types;
}

std::string_view in_json_spelling(std::string_view word) {
  return word == "True" ? "true" : word == "False" ? "false" : word == "None" ? "null" : word;
}

// Text that fits none of the types stays a string.
Json typed_value(std::string_view text, const std::set<std::string>& types) {
  const std::string_view bare = trimmed(text);
  std::optional<Json> value = try_parse_json(in_json_spelling(bare));
  if (!value && !types.empty() && !types.contains("string")) value = read_python_container(bare);
  if (!value || value->is_string()) return text;
  if (types.empty() || types.contains(value->type_name())) return *value;
  if (value->is_null() && !types.contains("string")) return *value;
  if (!value->is_number() || !types.contains("integer")) return text;
  if (value->is_number_integer()) return *value;
  const auto number = value->get<double>();
  return number == std::floor(number) && std::abs(number) < 0x1p53 ? Json(static_cast<int64_t>(number)) : Json(text);
}

// Takes `opening`, a name and '>' from the front of `text`. One word that ends its line may lack the '>'.
std::optional<std::string> take_named_tag(std::string_view& text, std::string_view opening) {
  const size_t end = text.find_first_of(">\n");
  if (!text.starts_with(opening) || end == std::string_view::npos) return std::nullopt;
  const std::string_view name = trimmed(text.substr(opening.size(), end - opening.size()));
  const bool closed = text[end] == '>';
  if (!closed && name.find_first_of(" \t<=:\"'") != std::string_view::npos) return std::nullopt;
  text.remove_prefix(closed ? end + 1 : end);
  return name.empty() ? std::nullopt : std::optional(std::string(name));
}

// Values are not escaped, so `closing` counts only before `next` or the end.
std::optional<std::string_view> take_up_to(std::string_view& text, std::string_view closing, std::string_view next) {
  for (size_t end = text.find(closing); end != std::string_view::npos; end = text.find(closing, end + 1)) {
    const std::string_view rest = trimmed(text.substr(end + closing.size()));
    if (rest.empty() || rest.starts_with(next)) return std::exchange(text, rest).substr(0, end);
  }
  return std::nullopt;
}

// The same, for text that must start with `opening`.
std::optional<std::string_view> take_between(std::string_view& text, std::string_view opening, std::string_view closing,
                                             std::string_view next) {
  if (!text.starts_with(opening)) return std::nullopt;
  text.remove_prefix(opening.size());
  return take_up_to(text, closing, next);
}

// A value's text up to its closing tag. An opening tag inside it may be text, part of a call that the value quotes, or
// the next parameter after a closing tag that the model dropped. Nothing if that is not clear.
std::optional<std::string_view> take_parameter_text(std::string_view& text, const Json& schema) {
  const std::string_view whole = text;
  std::optional<std::string_view> value = take_up_to(text, kParameterClose, kParameterOpen);
  if (!value) return std::nullopt;
  int64_t unclosed = unclosed_parameters(*value);
  if (unclosed <= 0) return value;

  const std::string_view head = value->substr(0, value->find(kParameterOpen));
  if (contains(head, kFunctionOpen) || contains(head, kFunctionClose) || contains(head, kCallClose)) {
    while (unclosed > 0) {
      value = take_up_to(text, kParameterClose, kParameterOpen);
      if (!value) return std::nullopt;
      unclosed += unclosed_parameters(*value) - 1;
    }
    return whole.substr(0, value->data() + value->size() - whole.data());
  }
  std::string_view rest = whole.substr(head.size());
  if (const std::optional<std::string> next = take_named_tag(rest, kParameterOpen); next && declares(schema, *next)) {
    text = whole.substr(head.size());
    return head;
  }
  const bool only_mentions = !contains(*value, "\n<parameter=") && count_of(kParameterOpen, *value) == 1;
  return only_mentions ? value : std::nullopt;
}

std::string_view without_framing_lines(std::string_view value) {
  if (value.starts_with('\n')) value.remove_prefix(1);
  if (value.ends_with('\n')) value.remove_suffix(1);
  return value;
}

bool is_tool_name(std::string_view name) {
  return !name.empty() && name.find_first_of(kSpaces) == std::string_view::npos;
}

std::optional<ToolCall> call_in_json(const Json& given) {
  const Json& call = member_or_null(given, "function").is_object() ? given["function"] : given;
  if (!member_or_null(call, "name").is_string()) return std::nullopt;
  Json arguments;
  for (const auto& [key, value] : call.items()) {
    if (key == "name" || key == "id" || (key == "type" && value == "function")) continue;
    // Any other key may be an argument in the wrong place, which must not be lost in silence.
    if (!arguments.is_null() || (key != "arguments" && key != "parameters" && key != "args")) return std::nullopt;
    arguments = value.is_string() ? parse_container(value.get_ref<const std::string&>()) : value;
    if (!arguments.is_object() && !value.is_null()) return std::nullopt;
  }
  return ToolCall{call["name"].get<std::string>(), arguments.is_null() ? "{}" : dump_json(arguments)};
}

// V3.1 writes NAME, the separator and JSON. V3 and R1 write "function", the separator, NAME and fenced JSON.
std::vector<ToolCall> read_deepseek(std::string_view text) {
  constexpr std::string_view kFence = "```json", kFenceEnd = "```";
  std::vector<ToolCall> calls;
  for (text = trimmed(text); !text.empty();) {
    const std::string_view body =
        take_between(text, kDeepSeekCallOpen, kDeepSeekCallClose, kDeepSeekCallOpen).value_or("");
    const size_t separator = body.find(kDeepSeekSeparator);
    if (separator == std::string_view::npos) return {};
    std::string_view name = body.substr(0, separator),
                     json = trimmed(body.substr(separator + kDeepSeekSeparator.size()));
    if (const size_t fence = json.find(kFence); fence != std::string_view::npos && !json.starts_with('{')) {
      name = json.substr(0, fence);
      json.remove_prefix(fence + kFence.size());
      if (json.ends_with(kFenceEnd)) json.remove_suffix(kFenceEnd.size());
    }
    std::optional<ToolCall> call = ToolCallReader::read_arguments(name, json);
    if (!call) return {};
    calls.push_back(std::move(*call));
  }
  return calls;
}

// NAME[ARGS]{...}. An id may stand between the name and the mark.
std::optional<ToolCall> read_mistral(std::string_view text) {
  const size_t mark = text.find(kMistralArguments);
  if (mark == std::string_view::npos) return std::nullopt;
  return ToolCallReader::read_arguments(text.substr(0, text.find('[')), text.substr(mark + kMistralArguments.size()));
}

std::optional<ToolCall> read_json(std::string_view text) { return call_in_json(parse_container(text)); }

std::vector<ToolCall> read_json_list(std::string_view text) {
  const Json list = parse_container(text);
  if (!list.is_array()) return {};
  std::vector<ToolCall> calls;
  for (const Json& item : list) {
    std::optional<ToolCall> call = call_in_json(item);
    if (!call) return {};
    calls.push_back(std::move(*call));
  }
  return calls;
}

}  // namespace

ToolCallReader::ToolCallReader(const Json* tools) {
  if (tools == nullptr || tools->empty()) return;
  tools_ = std::make_shared<const Json>(*tools);
  for (const Json& tool : *tools_) {
    const Json& function = function_of(tool);
    if (const Json& name = member_or_null(function, "name"); name.is_string()) {
      functions_.emplace(name.get<std::string>(), &function);
    }
  }
}

std::vector<std::string> ToolCallReader::names() const {
  std::vector<std::string> names;
  for (const auto& [name, function] : functions_) names.push_back(name);
  return names;
}

const Json& ToolCallReader::member_of(std::string_view name, const std::string& key) const {
  static const Json no_function;
  const auto found = functions_.find(name);
  return member_or_null(found == functions_.end() ? no_function : *found->second, key);
}

bool ToolCallReader::is_strict(std::string_view name) const { return member_of(name, "strict") == true; }

std::optional<ToolCall> ToolCallReader::read_xml(std::string_view text) const {
  text = trimmed(text);
  const std::optional<std::string> name = take_named_tag(text, kFunctionOpen);
  if (!name) return std::nullopt;
  if (text.ends_with(kFunctionClose)) text.remove_suffix(kFunctionClose.size());
  text = trimmed(text);
  if (text.starts_with('{')) return read_arguments(*name, text);  // Llama 3.1's other form
  const Json& schema = member_of(*name, "parameters");

  Json arguments = Json::object();
  while (!text.empty()) {
    const std::optional<std::string> key = take_named_tag(text, kParameterOpen);
    const std::optional<std::string_view> value = key ? take_parameter_text(text, schema) : std::nullopt;
    if (!key || !value || arguments.size() == kMaxJsonKeys) return std::nullopt;
    const Json typed = typed_value(without_framing_lines(*value), types_of(schema, *key));
    if (arguments.emplace(*key, Json(typed)).first.value() != typed)
      return std::nullopt;  // given twice, and differently
  }
  return ToolCall{*name, dump_json(arguments)};
}

std::vector<ToolCall> ToolCallReader::read_xml_list(std::string_view text) const {
  std::vector<ToolCall> calls;
  for (text = trimmed(text); !text.empty();) {
    const std::optional<std::string_view> closed = take_up_to(text, kFunctionClose, kFunctionOpen);
    if (!closed && !text.ends_with(kParameterClose)) return {};
    const std::string body(closed ? *closed : std::exchange(text, {}));
    std::optional<ToolCall> call = read_xml(body);
    if (!call && !trimmed(body).ends_with(kParameterClose)) call = read_xml(body + std::string(kParameterClose));
    if (!call) return {};
    calls.push_back(std::move(*call));
  }
  return calls;
}

std::optional<ToolCall> ToolCallReader::read_argument_tags(std::string_view text) const {
  const size_t name_end = std::min(text.find(kKeyOpen), text.size());
  const std::string_view name = trimmed(text.substr(0, name_end));
  if (!is_tool_name(name)) return std::nullopt;
  const Json& schema = member_of(name, "parameters");
  Json arguments = Json::object();
  for (text.remove_prefix(name_end); !text.empty();) {
    const std::optional<std::string_view> key = take_between(text, kKeyOpen, kKeyClose, kValueOpen);
    const std::optional<std::string_view> value = take_between(text, kValueOpen, kValueClose, kKeyOpen);
    if (!key || !value || arguments.size() == kMaxJsonKeys) return std::nullopt;
    // One that was never closed has swallowed the next.
    if (contains(*key, kKeyOpen) || contains(*value, kValueOpen)) return std::nullopt;
    const std::string parameter(trimmed(*key));
    arguments[parameter] = typed_value(*value, types_of(schema, parameter));
  }
  return ToolCall{std::string(name), dump_json(arguments)};
}

std::vector<ToolCall> ToolCallReader::read_invocations(std::string_view text, const InvokeTags& tags) const {
  const auto take_name = [](std::string_view& rest, std::string_view opening) {
    const size_t end = rest.find(kInvokeNameEnd);
    if (!rest.starts_with(opening) || end == std::string_view::npos || end < opening.size()) return std::string();
    return std::string(
        std::exchange(rest, rest.substr(end + kInvokeNameEnd.size())).substr(opening.size(), end - opening.size()));
  };
  std::vector<ToolCall> calls;
  for (text = trimmed(text); !text.empty();) {
    const std::string name = take_name(text, tags.open);
    std::optional<std::string_view> body = take_up_to(text, tags.close, tags.open);
    if (!is_tool_name(name) || !body) return {};
    const Json& schema = member_of(name, "parameters");
    Json arguments = Json::object();
    for (std::string_view rest = trimmed(*body); !rest.empty();) {
      const std::string key = take_name(rest, tags.parameter_open);
      const std::optional<std::string_view> value = take_up_to(rest, tags.parameter_close, tags.parameter_open);
      // One that was never closed has swallowed the next.
      if (key.empty() || !value || contains(*value, tags.parameter_open) || arguments.size() == kMaxJsonKeys) return {};
      const Json typed = typed_value(*value, types_of(schema, key));
      if (arguments.emplace(key, Json(typed)).first.value() != typed) return {};
    }
    calls.push_back({name, dump_json(arguments)});
  }
  return calls;
}

std::optional<ToolCall> ToolCallReader::read_arguments(std::string_view name, std::string_view text) {
  const Json arguments = parse_container(text);
  name = trimmed(name);
  if (!is_tool_name(name) || !arguments.is_object()) return std::nullopt;
  return ToolCall{std::string(name), dump_json(arguments)};
}

std::vector<ToolCall> ToolCallReader::read_bare_json(std::string_view text) const {
  std::vector<ToolCall> calls;
  for (size_t start = 0; (start = text.find_first_not_of("; \t\r\n", start)) != std::string_view::npos;) {
    size_t end = start;
    JsonPosition position;
    do {
      position.advance(text[end++]);
    } while (end < text.size() && position.depth() > 0);
    std::optional<ToolCall> call = read_json(text.substr(start, end - start));
    if (!call || !offers(call->name)) return {};
    calls.push_back(std::move(*call));
    start = end;
  }
  return calls;
}

std::vector<ToolCall> ToolCallReader::read_body(CallBody body, std::string_view text) const {
  std::optional<ToolCall> call;
  switch (body) {
    case CallBody::kXml: call = read_xml(text); break;
    case CallBody::kJson: call = read_json(text); break;
    case CallBody::kArgumentTags: call = read_argument_tags(text); break;
    case CallBody::kMistral: call = read_mistral(text); break;
    case CallBody::kBareJson: return read_bare_json(text);
    case CallBody::kJsonList: return read_json_list(text);
    case CallBody::kGemma: return read_gemma_call(text);
    case CallBody::kDeepSeek: return read_deepseek(text);
    case CallBody::kPythonList:
    case CallBody::kPythonLines: return read_python_calls(text);
    case CallBody::kInvoke: return read_invocations(text, kPlainInvoke);
    case CallBody::kAtem:
      text = trimmed(text);
      if (!text.starts_with(kAtemOpen) || !text.ends_with(kAtemClose)) break;
      text.remove_suffix(kAtemClose.size());
      return read_invocations(text.substr(kAtemOpen.size()), kAtemInvoke);
    case CallBody::kHarmony:
    case CallBody::kNone: break;
  }
  return call ? std::vector{*call} : std::vector<ToolCall>();
}

void JsonPosition::advance(char byte) {
  if (std::exchange(escaped_, false)) return;
  if (byte == '"') in_string_ = !in_string_;
  escaped_ = in_string_ && byte == '\\';
  if (!in_string_) depth_ += byte == '{' ? 1 : byte == '}' ? -1 : 0;
}

std::optional<Json> try_parse_json(std::string_view text) {
  try {
    return parse_json(text, "");
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<Json> read_scalar(std::string_view text) {
  std::optional<Json> value = try_parse_json(in_json_spelling(text));
  return value && value->is_primitive() ? value : std::nullopt;
}

int64_t count_of(std::string_view part, std::string_view text) {
  int64_t count = 0;
  for (size_t at = 0; (at = text.find(part, at)) != std::string_view::npos; at += part.size()) ++count;
  return count;
}

int64_t unclosed_parameters(std::string_view text) {
  return count_of(kParameterOpen, text) - count_of(kParameterClose, text);
}

}  // namespace bitsmith
