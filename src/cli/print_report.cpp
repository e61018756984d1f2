#include "cli/print_report.h"

#include <nlohmann/json.hpp>

#include "cli/command.h"

namespace bitsmith {

void print_report(const Report& report, bool as_json) {
  print_result(as_json ? dump_json(report_json(report), 2) + "\n" : format_report(report));
}

}  // namespace bitsmith
