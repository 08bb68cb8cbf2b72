// SPDX-License-Identifier: Apache-2.0
// Tests that, under a real cgroup's memory limit, an allocation throws before the OOM killer acts.
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

bool write_control(const std::string& file, std::size_t number) {
  return static_cast<bool>(std::ofstream(file) << number << std::flush);
}

// Makes a cgroup inside this process's own, so that every outer limit still applies.
struct UnderACgroupLimit : ::testing::Test {
  static constexpr std::size_t limit = 256 * mib;

  void SetUp() override {
    if (sanitized) GTEST_SKIP() << "sanitizers take memory of their own for each page";
    std::ifstream groups("/proc/self/cgroup");
    for (std::string line; std::getline(groups, line);) {
      const bool unified = line.starts_with("0::");
      if (!unified && line.find(":memory:") == std::string::npos) continue;
      folder = (unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory") +
               line.substr(line.find('/')) + "/" + unique_name();
      const std::string file = folder + (unified ? "/memory.max" : "/memory.limit_in_bytes");
      if (mkdir(folder.c_str(), 0700) != 0) continue;
      if (access(file.c_str(), W_OK) == 0 && write_control(file, limit)) return;
      rmdir(folder.c_str());
    }
    GTEST_SKIP() << "this process may not make a cgroup with a memory limit";
  }
  void TearDown() override { rmdir(folder.c_str()); }

  void run_inside(const std::function<void()>& body) const {
    Child::fork([&](Parent&) {
      ASSERT_TRUE(write_control(folder + "/cgroup.procs", getpid()));
      body();
    }).join();
  }

  std::string folder;
};

std::vector<Tensor> fill_up(const Domain& domain, std::size_t size, const std::string& cause) {
  std::vector<Tensor> taken;
  EXPECT_TRUE(throws<OutOfMemory>(
      [&] {
        while (taken.size() * size <= UnderACgroupLimit::limit)
          taken.push_back(filled(domain, size, 7));
      },
      {cause}));
  return taken;
}

TEST_F(UnderACgroupLimit, ADomainLeavesRoomForWhatTheJobTakesBeforeAndAfter) {
  run_inside([] {
    const Domain domain = Domain::open(unique_name());
    EXPECT_LT(domain.stats().capacity, limit);
    const std::string before(100 * mib, 'b');
    const std::vector<Tensor> taken = fill_up(domain, mib, "cgroup");
    EXPECT_GE(taken.size(), 100U);
    const std::string after(16 * mib, 'a');
    EXPECT_EQ(before.find('a'), after.find('b'));
  });
}

TEST_F(UnderACgroupLimit, AnExplicitCapacityMayTakeTheReserve) {
  run_inside([] {
    const Domain domain = Domain::open(unique_name(), {.capacity = 232 * mib});
    EXPECT_EQ(fill_up(domain, mib, "the domain is full").size(), 232U);
  });
}

TEST_F(UnderACgroupLimit, TheRecordsOfTinyStoragesCountToo) {
  run_inside([] {
    const std::string ballast(180 * mib, 'b');
    EXPECT_GE(fill_up(Domain::open(unique_name()), 64, "cgroup").size(), 10'000U);
    EXPECT_EQ(ballast.find('a'), std::string::npos);
  });
}

}  // namespace
}  // namespace tensorlease::test
