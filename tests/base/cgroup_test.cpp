#include "base/cgroup.h"

#include <gtest/gtest.h>

#include <fstream>

#include "support/files.h"

namespace bitsmith::testing {
namespace {

class Cgroups : public ::testing::Test {
 protected:
  void put(std::string_view name, std::string_view line) {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name, std::ios::app) << line << '\n';
  }
  void mount(const std::string& fields) { put("proc/self/mountinfo", "33 32 0:30 " + fields); }
  CgroupLimits limits() const { return read_cgroup_limits(root_.path()); }

 private:
  TempFolder root_;
};

TEST_F(Cgroups, SetNoLimitWhereThereAreNone) {
  EXPECT_EQ(limits().memory_bytes, std::nullopt);
  EXPECT_EQ(limits().cores, std::nullopt);
}

TEST_F(Cgroups, V2TakesTheTightestAncestorAndNoSibling) {
  mount("/ /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate");
  put("proc/self/cgroup", "0::/slurm/job:7/step");
  put("sys/fs/cgroup/slurm/memory.max", "9000");
  put("sys/fs/cgroup/slurm/cpu.max", "250000 100000");
  put("sys/fs/cgroup/slurm/job:7/memory.max", "4000");
  put("sys/fs/cgroup/slurm/job:7/cpu.max", "800000 100000");
  put("sys/fs/cgroup/slurm/job:7/step/memory.max", "max");
  put("sys/fs/cgroup/slurm/job:7/step/cpu.max", "max 100000");
  put("sys/fs/cgroup/slurm/job:8/memory.max", "1000");
  EXPECT_EQ(limits().memory_bytes, 4000);
  EXPECT_EQ(limits().cores, 3);
  put("sys/fs/cgroup/slurm/job:7/step/memory.high", "3000");
  EXPECT_EQ(limits().memory_bytes, 3000);
}

TEST_F(Cgroups, V2InAContainerIsAtTheMountPoint) {
  mount("/ /sys/fs/cgroup ro - cgroup2 cgroup rw");
  put("proc/self/cgroup", "0::/");
  put("sys/fs/cgroup/memory.max", "5000");
  put("sys/fs/cgroup/cpu.max", "10000 100000");
  EXPECT_EQ(limits().memory_bytes, 5000);
  EXPECT_EQ(limits().cores, 1);
}

TEST_F(Cgroups, V1HasATreeForEachController) {
  mount("/ /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw");
  mount("/ /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset");
  mount("/ /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct");
  mount("/ /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory");
  put("proc/self/cgroup", "4:memory:/a/b\n3:cpuset:/other\n2:cpu,cpuacct:/c/d\n0::/");
  put("sys/fs/cgroup/memory/a/b/memory.limit_in_bytes", "9223372036854771712");
  put("sys/fs/cgroup/cpu,cpuacct/c/d/cpu.cfs_quota_us", "-1");
  put("sys/fs/cgroup/cpu,cpuacct/c/d/cpu.cfs_period_us", "100000");
  EXPECT_EQ(limits().memory_bytes, std::nullopt);
  EXPECT_EQ(limits().cores, std::nullopt);
  put("sys/fs/cgroup/memory/a/memory.limit_in_bytes", "6000");
  put("sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_quota_us", "200000");
  put("sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_period_us", "50000");
  EXPECT_EQ(limits().memory_bytes, 6000);
  EXPECT_EQ(limits().cores, 4);
}

TEST_F(Cgroups, V1InAContainerMountsOnlyItsOwnPart) {
  mount("/docker/my\\040box /mnt/cgroup\\040memory ro - cgroup cgroup rw,memory");
  mount("/docker/another /mnt/another ro - cgroup cgroup rw,memory");
  put("proc/self/cgroup", "4:memory:/docker/my box/job");
  put("mnt/another/memory.limit_in_bytes", "1000");
  put("mnt/cgroup memory/job/memory.limit_in_bytes", "7000");
  EXPECT_EQ(limits().memory_bytes, 7000);
  put("mnt/cgroup memory/memory.stat", "cache 10\nhierarchical_memory_limit 2000");
  EXPECT_EQ(limits().memory_bytes, 2000);
}

}  // namespace
}  // namespace bitsmith::testing
