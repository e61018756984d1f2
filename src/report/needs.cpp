#include "report/needs.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/log.h"
#include "base/table.h"
#include "base/units.h"

namespace bitsmith {

double Needs::seconds() const {
  double sum = 0;
  for (const PhaseCost& phase : phases) sum += phase.seconds;
  return sum;
}

// A rank that only waits for the first has no phases.
int64_t Needs::memory_bytes() const {
  return phases.empty() ? 0 : std::ranges::max(phases, {}, &PhaseCost::memory_bytes).memory_bytes;
}

int64_t Needs::disk_bytes() const {
  return phases.empty() ? 0 : std::ranges::max(phases, {}, &PhaseCost::disk_bytes).disk_bytes;
}

Json needs_json(const Needs& needs) {
  Json json;
  json["memory_bytes"] = needs.memory_bytes();
  json["disk_bytes"] = needs.disk_bytes();
  json["download_bytes"] = needs.download_bytes;
  json["seconds"] = needs.seconds();
  if (!needs.device.empty()) json.update({{"device", needs.device}, {"ranks", needs.ranks}});
  for (const auto& [effort, seconds] : needs.other_efforts) json["other_efforts"][effort] = seconds;
  for (const PhaseCost& phase : needs.phases) {
    Json& entry = json["phases"].emplace_back();
    entry["name"] = phase.name;
    entry["seconds"] = phase.seconds;
    entry["memory_bytes"] = phase.memory_bytes;
    entry["disk_bytes"] = phase.disk_bytes;
    entry["detail"] = phase.detail;
  }
  return json;
}

namespace {

std::string device_line(const Needs& needs) {
  return fmt::format("runs on {}{}{}", needs.device,
                     needs.ranks > 1 ? fmt::format(", as the first of {} ranks", needs.ranks) : "",
                     needs.why_no_gpu.empty() ? "" : ", since " + printable(needs.why_no_gpu));
}

}  // namespace

std::string format_needs(const Needs& needs) {
  Table table = {{"phase", "time", "memory", "disk"}};
  for (const PhaseCost& phase : needs.phases) {
    table.push_back({phase.detail.empty() ? phase.name : fmt::format("{} ({})", phase.name, phase.detail),
                     format_duration(phase.seconds), format_size(phase.memory_bytes), format_size(phase.disk_bytes)});
  }
  std::string others = needs.device.empty() ? "" : device_line(needs) + "\n";
  for (const auto& [effort, seconds] : needs.other_efforts)
    others += fmt::format("with --effort {}, about {}\n", effort, format_duration(seconds));
  return fmt::format("{}needs about {} of memory and {} of disk{}, and takes about {} on this machine\n{}",
                     format_table(table), format_size(needs.memory_bytes()), format_size(needs.disk_bytes()),
                     needs.download_bytes > 0 ? ", beside a download of " + format_size(needs.download_bytes) : "",
                     format_duration(needs.seconds()), others);
}

void note_needs(const Needs& needs) {
  std::istringstream lines(format_needs(needs));
  for (std::string line; std::getline(lines, line);) note("{}", line);
}

void note_device(const Needs& needs) {
  if (!needs.device.empty()) note("{}", device_line(needs));
}

}  // namespace bitsmith
