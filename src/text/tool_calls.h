#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "base/strings.h"
#include "text/reply_parser.h"

namespace bitsmith {

// A tool or a call may stand bare, or inside "function". For Json and const Json.
template <class Entry>
Entry& function_of(Entry& entry) {
  return entry.contains("function") ? entry["function"] : entry;
}

// Reads the text of whole calls, against the tools that a request offers.
class ToolCallReader {
 public:
  explicit ToolCallReader(const Json* tools);

  bool has_tools() const { return tools_ != nullptr; }
  std::vector<std::string> names() const;
  bool offers(std::string_view name) const { return functions_.contains(name); }
  bool is_strict(std::string_view name) const;

  // What stands between a syntax's tags. Empty unless all of it can be read.
  std::vector<ToolCall> read_body(CallBody body, std::string_view text) const;
  // Several XML calls, where the last value of each may lack its closing tag. Empty unless all can be read.
  std::vector<ToolCall> read_xml_list(std::string_view text) const;
  // A call whose name is known, from a JSON object.
  static std::optional<ToolCall> read_arguments(std::string_view name, std::string_view text);

 private:
  // In these three a value is bare text, so the tool's schema gives its type.
  std::optional<ToolCall> read_xml(std::string_view text) const;
  std::optional<ToolCall> read_argument_tags(std::string_view text) const;
  std::vector<ToolCall> read_invocations(std::string_view text, const InvokeTags& tags) const;
  // JSON calls with semicolons or spaces between them. Nothing marks them as calls, so each must name an offered tool.
  std::vector<ToolCall> read_bare_json(std::string_view text) const;
  // A member of the tool's definition; a JSON null if there is no such tool or member.
  const Json& member_of(std::string_view name, const std::string& key) const;

  std::shared_ptr<const Json> tools_;
  std::map<std::string, const Json*, std::less<>> functions_;
};

// Follows JSON one byte at a time, to tell text inside a string from text outside.
class JsonPosition {
 public:
  void advance(char byte);
  bool in_string() const { return in_string_; }
  int64_t depth() const { return depth_; }

 private:
  bool in_string_ = false, escaped_ = false;
  int64_t depth_ = 0;
};

std::optional<Json> try_parse_json(std::string_view text);
// A number, or true, false or null as JSON or Python spells it.
std::optional<Json> read_scalar(std::string_view text);

int64_t count_of(std::string_view part, std::string_view text);
// How many more <parameter= than </parameter> there are.
int64_t unclosed_parameters(std::string_view text);

}  // namespace bitsmith
