#include "base/cgroup.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "base/types.h"

namespace bitsmith {

namespace {

namespace fs = std::filesystem;

std::vector<std::string> split_at(char separator, const std::string& text) {
  std::vector<std::string> fields;
  std::istringstream stream(text);
  for (std::string field; std::getline(stream, field, separator);) fields.push_back(field);
  return fields;
}

bool lists_controller(const std::string& list, const std::string& controller) {
  return std::ranges::count(split_at(',', list), controller) > 0;
}

// mountinfo writes white space and backslashes as \ooo.
fs::path unescape_mount_path(std::string text) {
  for (size_t at = text.find('\\'); at != std::string::npos && at + 3 < text.size(); at = text.find('\\', at + 1)) {
    text.replace(at, 4, 1, static_cast<char>(std::strtol(text.substr(at + 1, 3).c_str(), nullptr, 8)));
  }
  return text;
}

// Lines of /proc/self/cgroup are "ID:CONTROLLERS:PATH". v2 lists no controllers.
std::optional<fs::path> own_cgroup(const fs::path& root, const std::string& controller, bool v2) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, list, path; getline(file, id, ':') && getline(file, list, ':') && getline(file, path);) {
    if (v2 ? list.empty() : lists_controller(list, controller)) return path;
  }
  return std::nullopt;
}

// The folders of the process's cgroup and of each ancestor that is mounted.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // "ID PARENT DEVICE MOUNTED_CGROUP MOUNT_POINT OPTIONS [TAG...] - TYPE SOURCE CONTROLLERS"
    const std::vector<std::string> fields = split_at(' ', line);
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    const bool v2 = type == "cgroup2";
    if (!v2 && !(type == "cgroup" && lists_controller(fields.back(), controller))) continue;
    const std::optional<fs::path> own = own_cgroup(root, controller, v2);
    if (!own) continue;
    const fs::path below = own->lexically_relative(unescape_mount_path(fields[3]));
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(root / unescape_mount_path(fields[4]).relative_path());
    for (const fs::path& name : below) folders.push_back(folders.back() / name);
  }
  return folders;
}

// Zero for a missing file, and for "max".
int64_t read_cgroup_number(const fs::path& path) {
  int64_t number = 0;
  return std::ifstream(path) >> number ? number : 0;
}

// v1 also reports the limits of ancestors that a container cannot see.
int64_t inherited_memory_limit(const fs::path& folder) {
  std::ifstream statistics(folder / "memory.stat");
  int64_t value = 0;
  for (std::string name; statistics >> name >> value;) {
    if (name == "hierarchical_memory_limit") return value;
  }
  return 0;
}

void tighten(std::optional<int64_t>& limit, int64_t value) {
  // v1 writes "no limit" as -1, or as the last page below 2^63.
  if (value > 0 && value < int64_t{1} << 62) limit = std::min(value, limit.value_or(value));
}

}  // namespace

CgroupLimits read_cgroup_limits(const fs::path& root) {
  CgroupLimits limits;
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    // Above memory.high the process is not killed, but throttled almost to a halt.
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      tighten(limits.memory_bytes, read_cgroup_number(folder / name));
    }
    tighten(limits.memory_bytes, inherited_memory_limit(folder));
  }
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    int64_t quota = 0, period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      quota = read_cgroup_number(folder / "cpu.cfs_quota_us");
      period = read_cgroup_number(folder / "cpu.cfs_period_us");
    }
    if (quota > 0 && period > 0) tighten(limits.cores, ceil_div(quota, period));
  }
  return limits;
}

}  // namespace bitsmith
