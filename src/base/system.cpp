#include "base/system.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <fstream>

#include "base/cgroup.h"

#ifdef __APPLE__
#include <libproc.h>
#include <malloc/malloc.h>
#include <sys/sysctl.h>
#else
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#endif

namespace bitsmith {

#ifdef __APPLE__

namespace {

// These two give zero and "" for a name that the system lacks.
int sysctl_number(const std::string& name) {
  int value = 0;
  size_t size = sizeof(value);
  return sysctlbyname(name.c_str(), &value, &size, nullptr, 0) == 0 ? value : 0;
}

std::string sysctl_text(const std::string& name) {
  char text[256] = {};
  size_t size = sizeof(text) - 1;
  return sysctlbyname(name.c_str(), text, &size, nullptr, 0) == 0 ? text : "";
}

}  // namespace

// A parallel step ends with its slowest task, so efficiency cores would hold the others up.
int usable_cores() {
  int cores = 0;
  for (int level = 0; level < sysctl_number("hw.nperflevels"); ++level) {
    const std::string prefix = "hw.perflevel" + std::to_string(level);
    if (sysctl_text(prefix + ".name") != "Efficiency") cores += sysctl_number(prefix + ".logicalcpu");
  }
  return cores > 0 ? cores : std::max(sysctl_number("hw.logicalcpu"), 1);
}

// The resident set would count every mapped page that was ever read, since Darwin drops those only under pressure.
int64_t peak_memory_bytes() {
  rusage_info_v4 usage{};
  if (proc_pid_rusage(getpid(), RUSAGE_INFO_V4, reinterpret_cast<rusage_info_t*>(&usage)) != 0) return 0;
  return static_cast<int64_t>(std::max(usage.ri_lifetime_max_phys_footprint, usage.ri_phys_footprint));
}

// Darwin does not enforce these limits.
std::optional<int64_t> claim_address_space() { return std::nullopt; }

void return_freed_memory() { malloc_zone_pressure_relief(nullptr, 0); }

std::string processor_name() {
  const std::string name = sysctl_text("machdep.cpu.brand_string");
  return name.empty() ? "unknown processor" : name;
}

#else

int usable_cores() {
  cpu_set_t mask;
  const int64_t cores =
      sched_getaffinity(0, sizeof(mask), &mask) == 0 ? CPU_COUNT(&mask) : sysconf(_SC_NPROCESSORS_ONLN);
  return static_cast<int>(std::max<int64_t>(std::min(cores, read_cgroup_limits().cores.value_or(cores)), 1));
}

namespace {

int64_t status_bytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stoll(line.substr(field.size())) * 1024;
  }
  return 0;
}

}  // namespace

// getrusage would count the peak of the program that started this one.
int64_t peak_memory_bytes() { return status_bytes("VmHWM:"); }

std::optional<int64_t> claim_address_space() {
  std::optional<int64_t> left;
  for (const auto& [resource, field] : {std::pair(RLIMIT_AS, "VmSize:"), std::pair(RLIMIT_DATA, "VmData:")}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur > INT64_MAX) continue;
    left = std::min(left.value_or(INT64_MAX), static_cast<int64_t>(limit.rlim_cur) - status_bytes(field));
  }
#ifdef __GLIBC__
  if (left) mallopt(M_ARENA_MAX, 1);
#endif
  return left;
}

void return_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "unknown processor";
}

#endif

void use_small_thread_stacks() {
#ifdef __GLIBC__
  constexpr size_t kStackBytes = 1 << 20;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
#endif
}

int64_t total_memory_bytes() {
  const int64_t physical = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  return std::min(physical, read_cgroup_limits().memory_bytes.value_or(physical));
}

bool is_terminal(int descriptor) { return isatty(descriptor) == 1; }

double thread_cpu_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

double monotonic_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::string host_name() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

}  // namespace bitsmith
