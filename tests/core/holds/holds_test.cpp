// SPDX-License-Identifier: Apache-2.0
// Tests that memory is reused neither before its last holder releases it nor long after, whether
// that holder drops it, exits or is killed.
#include <unistd.h>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

struct Holds : InSmallDomain {
  // The guarantee is that the memory can be reused within a second.
  [[nodiscard]] bool reusable() const {
    return eventually(1s, [&] { return fits(domain, most); });
  }
};
using NeverEarly = Holds;
using NeverLeaked = Holds;

TEST_F(NeverEarly, WhileAnotherProcessHolds) {
  auto holder = start_holder(domain);
  scribble(domain);
  holder.ask();
  holder.post("leave");
  holder.join();
  EXPECT_TRUE(reusable());
}

TEST_F(NeverEarly, WhileAMessageOrATicketHolds) {
  const Queue queue = domain.queue("q");
  for (const std::size_t size : {std::size_t{64}, 4 * kib, 3 * mib}) {
    put(queue, {{"t", filled(domain, size, 1)}});
    const std::string ticket = domain.ticket(filled(domain, size, 2));
    const Tensor same_size = filled(domain, size, 3);
    scribble(domain);
    EXPECT_TRUE(is_filled(next(queue).at("t"), 1));
    EXPECT_TRUE(is_filled(redeem(ticket), 2));
  }
}

TEST_F(NeverEarly, WhileOnlyASliceIsLeft) {
  const Tensor slice = filled(domain, most, 7).slice(0, 100, 200);
  scribble(domain);
  EXPECT_TRUE(is_filled(slice, 7));
}

TEST_F(NeverEarly, WhileTheHolderIsStopped) {
  auto holder = start_holder(domain);
  holder.stop();
  // This is long enough for several rounds of reaping.
  EXPECT_FALSE(eventually(1200ms, [&] { return fits(domain, most); }));
  scribble(domain);
  EXPECT_EQ(domain.stats().members.size(), 2U);
  holder.resume();
  holder.ask();
}

TEST_F(NeverEarly, UntilTheLastOfManyHoldersIsGone) {
  const auto hold = [](Parent& parent) {
    const Tensor tensor = redeem(parent.arg(0));
    while (true) parent.ask(is_filled(tensor, 7) ? "intact" : "overwritten");
  };
  constexpr std::size_t count = 20;
  std::vector<Child> holders;
  {
    const Tensor tensor = filled(domain, most, 7);
    while (holders.size() < count) holders.push_back(Child::exec(hold, {domain.ticket(tensor)}));
  }
  for (Child& holder : holders) holder.await();
  Child& last = holders[count / 2];
  for (Child& holder : holders) {
    if (&holder != &last) holder.kill();
    ASSERT_FALSE(fits(domain, most));
  }
  scribble(domain);
  EXPECT_EQ(last.ask(), "intact");
  last.kill();
  EXPECT_TRUE(reusable());
}

TEST_F(NeverEarly, WhenTheHoldersPidMeansNothingHere) {
  const Isolation own_pids{.pids = true};
  SKIP_IF_REFUSED(own_pids);
  const auto hold = [](Parent& parent) {
    EXPECT_EQ(::getpid(), 1);
    const Tensor tensor = redeem(parent.arg(0));
    parent.ask();
    scribble(Domain::join(parent.arg(1)));
    parent.post_and_linger(is_filled(tensor, 7) ? "intact" : "overwritten");
  };
  auto first = Child::exec(hold, {domain.ticket(filled(domain, most, 7)), domain.name()}, own_pids);
  auto second = Child::exec(hold, {domain.ticket(filled(domain, mib, 7)), domain.name()}, own_pids);
  first.await();
  second.await();
  EXPECT_EQ(domain.stats().members.size(), 3U);
  EXPECT_EQ(second.ask(), "intact");
  second.kill();
  EXPECT_EQ(first.ask(), "intact");
  EXPECT_EQ(domain.stats().held, (Usage{1, most}));
  first.kill();
  EXPECT_TRUE(reusable());
}

TEST_F(NeverLeaked, WhenAHolderIsKilled) {
  start_holder(domain).kill();
  EXPECT_TRUE(reusable());
}

TEST_F(NeverLeaked, WhenAHolderIsLeftAZombie) {
  auto holder = start_holder(domain);
  holder.kill_unreaped();
  EXPECT_TRUE(reusable());
}

TEST_F(NeverLeaked, WhenAHolderIsKilledAndNobodyAllocates) {
  start_holder(domain).kill();
  EXPECT_TRUE(eventually(1s, [&] {
    const Stats stats = domain.stats();
    return stats.members.size() == 1 && stats.held == Usage{};
  }));
}

TEST_F(NeverLeaked, WhenANewcomerTakesTheDeadHoldersPlace) {
  start_holder(domain).kill();
  const auto newcomer = [](Parent& parent) {
    EXPECT_TRUE(fits(Domain::join(parent.arg(0)), most));
  };
  Child::exec(newcomer, {domain.name()}).join();
}

TEST_F(NeverLeaked, WhenTheProducerIsIdleOrStopped) {
  const auto produce = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    const std::string ticket = joined.ticket(filled(joined, most, 7));
    parent.post_and_linger(ticket);
  };
  for (const bool stopped : {false, true}) {
    auto producer = Child::exec(produce, {domain.name()});
    const std::string ticket = producer.await();
    if (stopped) producer.stop();
    EXPECT_TRUE(is_filled(redeem(ticket), 7));
    EXPECT_TRUE(reusable());
  }
}

TEST_F(NeverLeaked, WhenAMemberLeavesButItsProcessLivesOn) {
  const auto visit = [](Parent& parent) {
    filled(Domain::join(parent.arg(0)), most, 7);
    parent.post_and_linger();
  };
  auto visitor = Child::exec(visit, {domain.name()});
  visitor.await();
  EXPECT_TRUE(reusable());
  EXPECT_TRUE(eventually(1s, [&] { return domain.stats().members.size() == 1; }));
}

TEST(NeverLeakedOnTheMachine, WhenAllAreKilled) {
  const Isolation own_shm{.dev_shm = 256 * mib};
  SKIP_IF_REFUSED(own_shm);
  const auto body = [](Parent&) {
    const auto member = [](Parent& parent) {
      const Domain domain = Domain::open(parent.arg(0), {.backing = Backing::shm});
      const Tensor held = filled(domain, 4 * mib, 1);
      put(domain.queue("q"), {{"t", filled(domain, 4 * mib, 2)}});
      parent.post_and_linger(domain.ticket(filled(domain, 4 * mib, 3)));
    };
    const std::string name = unique_name();
    std::vector<Child> members;
    while (members.size() < 3) members.push_back(Child::exec(member, {name}));
    for (Child& child : members) child.await();
    EXPECT_GE(dev_shm_used(), 36 * mib);
    EXPECT_EQ(entry_count("/dev/shm"), 0U);
    for (Child& child : members) child.kill_unreaped();
    EXPECT_TRUE(eventually(1s, [] { return dev_shm_used() == 0; })) << dev_shm_used();
  };
  Child::exec(body, {}, own_shm).join();
}

TEST(NeverLeakedOnTheMachine, WhenTheLastHandleIsDropped) {
  const Isolation own_shm{.dev_shm = 256 * mib};
  SKIP_IF_REFUSED(own_shm);
  const auto body = [](Parent&) {
    {
      const Domain domain = Domain::open(unique_name(), {.backing = Backing::shm});
      put(domain.queue("q"), {{"t", filled(domain, 4 * mib, 1)}});
      filled(domain, most, 2);
      EXPECT_EQ(dev_shm_used(), domain.stats().committed_bytes);
      EXPECT_GT(domain.trim(), 0U);
      EXPECT_EQ(dev_shm_used(), domain.stats().committed_bytes);
    }
    EXPECT_TRUE(eventually(1s, [] { return dev_shm_used() == 0; })) << dev_shm_used();
  };
  Child::exec(body, {}, own_shm).join();
}

}  // namespace
}  // namespace tensorlease::test
