#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace bitsmith {

// What a container, systemd or a batch scheduler allows this process. Empty means no limit.
struct CgroupLimits {
  std::optional<int64_t> memory_bytes;
  std::optional<int64_t> cores;  // the CPU quota, rounded up
};

// The tightest limits of the process's cgroups and their ancestors, v1 and v2. `root` holds proc/ and sys/.
CgroupLimits read_cgroup_limits(const std::filesystem::path& root = "/");

}  // namespace bitsmith
