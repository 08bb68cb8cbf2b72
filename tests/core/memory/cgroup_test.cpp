// SPDX-License-Identifier: Apache-2.0
// Tests that, under a real cgroup's memory limit, an allocation throws before the OOM killer acts.
#include "support/cgroup.hpp"

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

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

TEST_F(UnderACgroupLimit, AReservationThatDoesNotFitIsRefused) {
  run_inside([] {
    const Domain domain = Domain::open(unique_name());
    const std::string ballast(100 * mib, 'b');
    EXPECT_ERROR(domain.reserve(150 * mib), OutOfMemory, "cannot reserve", "cgroup");
    EXPECT_LT(domain.stats().committed_bytes, chunk);
    EXPECT_EQ(ballast.find('a'), std::string::npos);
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
