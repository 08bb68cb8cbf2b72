// SPDX-License-Identifier: Apache-2.0
// Tests how much of a machine a domain plans to take, and when the domain stops growing.
#include "tensorlease/core/machine.hpp"

#include <filesystem>
#include <fstream>

#include "memory/headroom.hpp"
#include "support/in_domain.hpp"
#include "tensorlease/core/region.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::test {
namespace {

using namespace detail;

MachineLimits machine_with(std::uint64_t memory, std::uint64_t shm_size, std::uint64_t shm_free) {
  MachineLimits limits;
  limits.memory = memory;
  limits.shm_size = shm_size;
  limits.shm_free = shm_free;
  return limits;
}

TEST(DomainPlan, FollowsTheBackingAndEveryLimit) {
  MachineLimits limits = machine_with(16 * gib, 8 * gib, gib);
  EXPECT_EQ(plan_domain({.backing = Backing::shm}, limits).capacity, 8 * gib);
  EXPECT_EQ(plan_domain({.capacity = 1}, limits).backing, Backing::shm);
  EXPECT_EQ(plan_domain({.capacity = 1}, limits).capacity, chunk);
  EXPECT_EQ(plan_domain({.capacity = 2 * gib}, limits).backing, Backing::memfd);
  EXPECT_EQ(plan_domain({.capacity = ~std::size_t{0}}, limits).capacity, 16 * gib);

  limits.shm_free = gib - 1;
  EXPECT_EQ(plan_domain({.capacity = 1}, limits).backing, Backing::memfd);

  limits.cgroup_memory = 512 * mib + 1;
  EXPECT_EQ(plan_domain({}, limits).capacity, 448 * mib);
  EXPECT_EQ(plan_domain({.capacity = 500 * mib}, limits).capacity, 500 * mib);
  EXPECT_EQ(plan_domain({.capacity = gib}, limits).capacity, 512 * mib);

  limits.file_size = 256 * mib;
  const std::uint64_t capacity = plan_domain({}, limits).capacity;
  EXPECT_LE(Geometry(capacity).file_size, 256 * mib);
  EXPECT_GT(Geometry(capacity + chunk).file_size, 256 * mib);
}

TEST(DomainPlan, GivesTheSameRoomWhateverDevShmHas) {
  for (const std::uint64_t size : {64 * mib, 1100 * mib, 2 * gib, 8 * gib, 32 * gib, 64 * gib}) {
    for (const std::uint64_t free : {size / 16, size}) {
      const DomainPlan plan = plan_domain({}, machine_with(64 * gib, size, free));
      EXPECT_EQ(plan.capacity, 64 * gib) << size;
      EXPECT_EQ(plan.backing, free == 64 * gib ? Backing::shm : Backing::memfd) << size;
    }
  }
}

// This fixture fakes the kernel's files, for a process in the cgroup /job/task.
struct Headroom : ::testing::Test {
  ScratchFolder root;

  void write(const std::string& file, const std::string& text) const {
    const std::filesystem::path path = root.path() + file;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  void write_machine(std::uint64_t available, std::uint64_t swap) const {
    write("/proc/meminfo", cat("MemTotal:        8388608 kB\nMemAvailable:   ", available / kib,
                               " kB\nSwapFree:  ", swap / kib, " kB\n"));
  }
  void write_job(std::uint64_t usage, std::uint64_t cache) const {
    write("/proc/self/cgroup", "0::/job/task\n");
    write("/sys/fs/cgroup/job/task/memory.max", "max\n");
    write("/sys/fs/cgroup/job/memory.max", cat(512 * mib, "\n"));
    write("/sys/fs/cgroup/job/memory.current", cat(usage, "\n"));
    write("/sys/fs/cgroup/job/memory.stat", cat("file ", usage, "\ninactive_file ", cache / 4,
                                                "\nactive_file ", cache - cache / 4, "\n"));
  }
  [[nodiscard]] std::string shortage(const Growth& growth) const {
    return find_memory_shortage(growth, root.path()).value_or("");
  }
};

TEST_F(Headroom, IsUnlimitedWhereNothingCanBeRead) {
  EXPECT_FALSE(cgroup_memory_limit(root.path()));
  EXPECT_EQ(shortage({.bytes = 1024 * gib}), "");
}

TEST_F(Headroom, LeavesAReserveUnderAnAncestorsLimit) {
  write_job(200 * mib, 0);
  EXPECT_EQ(cgroup_memory_limit(root.path()), 512 * mib);
  EXPECT_EQ(shortage({.bytes = 248 * mib}), "");
  EXPECT_TRUE(
      mentions(shortage({.bytes = 250 * mib}), {"cgroup", "512.0 MiB", "312.0 MiB", "64.0 MiB"}));
}

TEST_F(Headroom, CountsPageCacheButNotSharedMemoryAsRoom) {
  write_job(512 * mib, 312 * mib);
  EXPECT_EQ(shortage({.bytes = 248 * mib}), "");
  EXPECT_NE(shortage({.bytes = 250 * mib}), "");
}

TEST_F(Headroom, IsReadFromTheOlderHierarchyToo) {
  const std::string job = "/sys/fs/cgroup/memory/job";
  write("/proc/self/cgroup", "5:cpu:/\n4:memory:/job/task\n0::/\n");
  write(job + "/task/memory.limit_in_bytes", "9223372036854771712\n");
  write(job + "/memory.limit_in_bytes", cat(512 * mib, "\n"));
  write(job + "/memory.usage_in_bytes", cat(512 * mib, "\n"));
  write(job + "/memory.stat", cat("inactive_file 0\ntotal_inactive_file ", 312 * mib, "\n"));
  EXPECT_EQ(shortage({.bytes = 248 * mib}), "");
  EXPECT_NE(shortage({.bytes = 250 * mib}), "");
}

TEST_F(Headroom, LetsASmallDomainGrowInAJobThatIsNearlyFull) {
  write_job(490 * mib, 0);
  EXPECT_EQ(shortage({.bytes = chunk}), "");
  EXPECT_NE(shortage({.bytes = chunk, .domain_bytes = 100 * mib}), "");
}

TEST_F(Headroom, RefusesAnExplicitCapacityOnlyWhatCannotSucceed) {
  write_job(10 * mib, 0);
  EXPECT_EQ(shortage({.bytes = 488 * mib, .capacity_is_explicit = true}), "");
  EXPECT_NE(shortage({.bytes = 502 * mib, .capacity_is_explicit = true}), "");
  write_machine(gib, gib);
  EXPECT_EQ(shortage({.bytes = 502 * mib, .capacity_is_explicit = true}), "");
}

TEST_F(Headroom, IsUnderPressureBeforeItRunsOut) {
  const auto pressure = [this] {
    return find_memory_pressure({.domain_bytes = chunk}, root.path());
  };
  EXPECT_EQ(pressure(), Pressure::none);
  for (const auto& [room, expected] :
       {std::pair{2 * gib, Pressure::none}, {gib / 2, Pressure::mild}, {mib, Pressure::severe}}) {
    write_job(0, 0);
    write_machine(room, 0);
    EXPECT_EQ(pressure(), expected) << room;
    write_machine(4 * gib, 0);
    write_job(512 * mib, room / 16);
    EXPECT_EQ(pressure(), expected) << room;
  }
}

TEST_F(Headroom, HasToSpareWhatLeavesAQuarterFree) {
  write_machine(8 * gib, 0);
  write_job(300 * mib, 100 * mib);
  EXPECT_EQ(find_spare_memory(mib, root.path()), (512 - 200 - 128) * mib);
  // On a busy machine, a small cache may still grow to an eighth of what it leaves free.
  write_machine(900 * mib, 8 * gib);
  EXPECT_EQ(find_spare_memory(0, root.path()), 100 * mib);
  EXPECT_EQ(find_spare_memory(200 * mib, root.path()), 0U);
}

TEST_F(Headroom, EndsWithTheMachinesMemoryAndSwap) {
  write_machine(gib, gib);
  EXPECT_EQ(shortage({.bytes = 1792 * mib}), "");
  EXPECT_TRUE(mentions(shortage({.bytes = 1794 * mib}), {"machine", "2.0 GiB"}));
}

}  // namespace
}  // namespace tensorlease::test
