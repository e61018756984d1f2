#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "corpus/task_file.h"

namespace bitsmith {

// One record of ARC, HellaSwag, MMLU, PIQA or Winogrande, with lm-eval's zero-shot prompt. `subject` serves an MMLU
// item that names none, and may be empty. Errors start with `where`.
TaskItem task_item(const Json& record, std::string_view subject, const std::string& where);

// The usual spelling of a field of any layout, whatever its letter case and the spaces around it.
std::optional<std::string> task_field_named(std::string_view name);

}  // namespace bitsmith
