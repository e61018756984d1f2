#pragma once

#include <cstdint>
#include <optional>
#include <string>

// What the machine offers and what the process has used.
namespace bitsmith {

// Follows the affinity mask and the cgroups' quota. On a Mac, leaves out the efficiency cores.
int usable_cores();
// Physical memory, or the cgroups' limit if that is lower.
int64_t total_memory_bytes();
// What ulimit -v and -d still allow, if either is set. Under such a limit it also makes later threads share one heap,
// since each heap of glibc's takes 64 MB of addresses.
std::optional<int64_t> claim_address_space();
// For threads started from here on. glibc's 8 MB each would fill a limited address space; macOS gives less already.
void use_small_thread_stacks();
// On Linux the largest resident set so far, mapped files included. On macOS the largest footprint, which omits them.
int64_t peak_memory_bytes();
// Hands back the freed pages that malloc would keep, and that would otherwise count toward that peak.
void return_freed_memory();
std::string host_name();
std::string processor_name();
bool is_terminal(int descriptor);
// Seconds on a clock that never goes back.
double monotonic_seconds();
// The processor time that this thread has used.
double thread_cpu_seconds();

}  // namespace bitsmith
