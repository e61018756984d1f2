#pragma once

#include <string>
#include <string_view>

#include "base/json.h"
#include "corpus/task_file.h"

namespace bitsmith {

// One record of ARC, HellaSwag, MMLU, PIQA or Winogrande, with lm-eval's zero-shot prompt. `subject` serves an MMLU
// item that names none, and may be empty. Errors start with `where`.
TaskItem task_item(const Json& record, std::string_view subject, const std::string& where);

}  // namespace bitsmith
