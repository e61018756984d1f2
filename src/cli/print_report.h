#pragma once

#include "report/report.h"

namespace bitsmith {

// The table, or one JSON value, on standard output.
void print_report(const Report& report, bool as_json);
// The same for a dry run that has nothing else to show.
void print_needs(const Needs& needs, bool as_json);

}  // namespace bitsmith
