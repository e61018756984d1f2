#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tool_calls.h"

namespace bitsmith {

// Finds calls that lack a tag, or that are in another family's form. Less marks them as calls, so each must name an
// offered tool, and they must be the end of a turn that the model itself ended.
class CallRecovery {
 public:
  // It borrows both.
  CallRecovery(const ToolCallReader& reader, const ToolSyntax& syntax);

  // Whether the text is how a call without its opening tag starts, or may still become that.
  bool is_opening(std::string_view text) const;
  bool may_be_opening(std::string_view text) const;

  // `text` runs from the start of a call to the end of the turn. Nothing unless all of it is clear.
  std::optional<Reply> recover(std::string_view text, bool is_whole_reply) const;

 private:
  std::vector<ToolCall> read_any_form(std::string_view text) const;

  const ToolCallReader& reader_;
  const ToolSyntax& syntax_;
  std::vector<std::string> openings_;  // sorted
};

}  // namespace bitsmith
