// SPDX-License-Identifier: Apache-2.0
// Tests how long idle memory is kept. The member has no thread, so a test makes time pass by
// sweeping.
#include "memory/retention.hpp"

#include <fstream>

#include "support/cgroup.hpp"
#include "support/in_domain.hpp"
#include "tensorlease/core/member.hpp"

namespace tensorlease::test {
namespace {

using namespace detail;
using std::chrono::seconds;

class Swept {
 public:
  explicit Swept(Backing backing = Backing::memfd)
      : member(Region::create_file({.backing = backing, .capacity = 256 * mib}), true,
               default_timeout, hooks) {}

  void pause(seconds time) {
    for (auto left = time / sweep_period; left > 0; --left) member.sweep();
  }
  [[nodiscard]] std::uint64_t committed() const {
    return member.region().committed_bytes() - member.region().registry_bytes();
  }
  // Uses `size` bytes for a moment, and returns how many of them were new.
  std::uint64_t burst(std::uint64_t size) {
    const std::uint64_t before = committed();
    static_cast<void>(member.allocate(size));
    return committed() - before;
  }
  void learn(std::uint64_t size, seconds time) {
    burst(size);
    pause(time);
    EXPECT_EQ(burst(size), size);
  }

  Member member;

 private:
  static constexpr ObjectHooks hooks{[](const Context&) {},
                                     [](const Region&) { return std::string(); }, "scopes"};
};

struct IdleMemory : ::testing::Test, Swept {};
using IdleMemoryInACgroup = UnderACgroupLimit;

TEST_F(IdleMemory, GoesBackSoonIfItWasWantedOnlyOnce) {
  burst(16 * mib);
  pause(3s);
  EXPECT_EQ(committed(), 16 * mib);
  pause(2s);
  EXPECT_EQ(committed(), 0U);
}

TEST_F(IdleMemory, StaysThroughPausesLikeTheOneBeforeAndGoesBackAfterTwiceThat) {
  for (const seconds time : {60s, 5s, 280s, 6s}) {
    learn(16 * mib, time);
    for (const seconds next : {time, time * 3 / 2, time}) {
      pause(next);
      EXPECT_EQ(burst(16 * mib), 0U) << time.count();
    }
    pause(2 * time + 1s);
    EXPECT_EQ(committed(), 0U) << time.count();
    pause(310s);
  }
}

TEST_F(IdleMemory, StaysForVersionsThatReplaceEachOther) {
  std::vector<Storage> published;
  for (int version = 1; version <= 8; ++version) {
    const std::uint64_t before = committed();
    std::vector<Storage> next;
    for (int layer = 0; layer < 8; ++layer) {
      for (const std::size_t size : {3 * mib, 600 * kib, kib})
        next.push_back(member.allocate(size));
    }
    // Two versions overlap, and the third is the first to grow back. The small storages of the
    // fourth may not lie quite where those of the second did.
    if (version > 3) {
      EXPECT_LE(committed() - before, version == 4 ? 2 * chunk : 0) << version;
    }
    published = std::move(next);
    pause(60s);
  }
}

TEST_F(IdleMemory, OfASinglePeakGoesBackBesideWhatStays) {
  learn(16 * mib, 60s);
  pause(10s);
  burst(64 * mib);
  pause(5s);
  EXPECT_EQ(committed(), 16 * mib);
  EXPECT_EQ(burst(16 * mib), 0U);
}

TEST_F(IdleMemory, IsNotKeptForRareBursts) {
  learn(16 * mib, 400s);
  pause(5s);
  EXPECT_EQ(committed(), 0U);
}

TEST_F(IdleMemory, IsNotKeptAfterATrim) {
  learn(16 * mib, 60s);
  member.reserve(32 * mib);
  Storage held = member.allocate(8 * mib);
  EXPECT_EQ(member.trim(), 24 * mib);
  held = Storage();
  burst(32 * mib);
  pause(5s);
  EXPECT_EQ(committed(), 0U);
}

TEST_F(IdleMemory, ThatIsReservedStaysBeforeAndAfterItIsUsed) {
  member.reserve(16 * mib);
  pause(1000s);
  EXPECT_EQ(burst(64 * mib), 48 * mib);
  pause(1000s);
  EXPECT_EQ(committed(), 16 * mib);
}

TEST_F(IdleMemory, IsUsedBeforeABetterFitThatHasNoPages) {
  Storage hole = member.allocate(8 * mib);
  const Storage wall = member.allocate(chunk);
  hole = Storage();
  member.trim();
  member.reserve(16 * mib);
  EXPECT_EQ(burst(8 * mib), 0U);
}

TEST(IdleMemoryInDevShm, GoesBackAsAnotherProgramFillsItAndReservedMemoryGoesLast) {
  constexpr Isolation shm{.dev_shm = 64 * mib};
  SKIP_IF_REFUSED(shm);
  const auto body = [](Parent&) {
    const auto leave_free = [](std::size_t room) {
      const std::string filling(64 * mib - dev_shm_used() - room, 'x');
      std::ofstream("/dev/shm/hog", std::ios::app) << filling;
    };
    Swept swept(Backing::shm);
    swept.member.reserve(8 * mib);
    swept.burst(24 * mib);
    swept.pause(60s);
    swept.burst(24 * mib);
    leave_free(10 * mib);
    swept.pause(10s);
    EXPECT_EQ(swept.committed(), 24 * mib);
    leave_free(6 * mib);
    swept.member.sweep();
    EXPECT_EQ(swept.committed(), 8 * mib);
    leave_free(2 * mib);
    swept.member.sweep();
    EXPECT_EQ(swept.committed(), 0U);
  };
  Child::exec(body, {}, shm).join();
}

TEST_F(IdleMemoryInACgroup, GoesBackWhenTheJobNeedsIt) {
  run_inside([] {
    Swept swept;
    swept.member.reserve(32 * mib);
    swept.burst(96 * mib);
    swept.pause(60s);
    swept.burst(96 * mib);
    swept.pause(10s);
    EXPECT_EQ(swept.committed(), 96 * mib);
    const std::string ballast(136 * mib, 'b');
    swept.member.sweep();
    EXPECT_EQ(swept.committed(), 0U);
    EXPECT_EQ(ballast.find('a'), std::string::npos);
  });
}

}  // namespace
}  // namespace tensorlease::test
