#include "cli/print_report.h"

#include <nlohmann/json.hpp>

#include "cli/command.h"

namespace bitsmith {

void print_report(const Report& report, bool as_json) {
  print_result(as_json ? dump_json(report_json(report), 2) + "\n" : format_report(report));
}

void print_needs(const Needs& needs, bool as_json) {
  print_result(as_json ? dump_json({{"needs", needs_json(needs)}}, 2) + "\n" : format_needs(needs));
}

}  // namespace bitsmith
