#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "base/json.h"

namespace bitsmith {

// What a field of a data set's record, or of a turn in it, is for.
enum class Field {
  kText,
  kBody,  // a text, unless the record is an exchange
  kCode,
  kSolution,
  kTests,
  kTurns,
  kSystem,
  kHistory,
  kTools,
  kRequest,
  kInput,
  kReply,
  kInstances,
  kRole,
  kContent,
  kForTemplate,  // in a turn: handed to the chat template as it is
  kRecords,      // a wrapper's list of records
  kUnread,       // text that no layout takes
  kMetadata,
};

// Words, as against a label, a hash or a time. Some scripts put no space between them.
bool is_prose(std::string_view text);

// Names match in any letter case.
bool names_field(std::string_view name, Field field);
// Whether a field of this name is enough to make a record.
bool names_text(std::string_view name);
// The member that is for `field`, by the table's order of preference. One that is null or empty comes last.
const Json* find_field(const Json& object, Field field);
// The name that chat templates use for a role, or "tool_call" for a turn that is one.
std::optional<std::string_view> standard_role(std::string_view role);
// The standard role of a turn. Nothing if the value is no turn, or if its role is unknown.
std::optional<std::string_view> role_of_turn(const Json& value);

// Warns of what a file holds and is not read, once for each name.
class Omissions {
 public:
  // `what` is, for example, `the field "title"`.
  void add(const std::string& what, std::string_view where);
  // Adds a field that was not read if it bears text, unless `kept` has the same text. With `any_string`, so does one
  // word under an unknown name.
  void add_field(std::string_view name, const Json& value, const Json& kept, std::string_view where,
                 bool any_string = false);
  void warn_once(const std::string& message, std::string_view where);

 private:
  std::set<std::string> said_;
};

}  // namespace bitsmith
