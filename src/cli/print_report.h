#pragma once

#include "report/report.h"

namespace bitsmith {

// The table, or one JSON value, on standard output.
void print_report(const Report& report, bool as_json);

}  // namespace bitsmith
