#pragma once

#include <cstdint>
#include <string>

// What the machine offers and what the process has used.
namespace bitsmith {

// Follows the affinity mask and the cgroup quota.
int usable_cores();
// Physical memory, or the cgroup's limit if that is lower.
int64_t total_memory_bytes();
// The largest resident set so far, mapped files included.
int64_t peak_memory_bytes();
// Hands back the freed pages that glibc would keep, and that would otherwise count toward that peak.
void return_freed_memory();
std::string processor_name();
bool is_terminal(int descriptor);
// Seconds on a clock that never goes back.
double monotonic_seconds();

}  // namespace bitsmith
