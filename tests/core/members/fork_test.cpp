// SPDX-License-Identifier: Apache-2.0
// Tests that a forked child is a member from its start, with holds of its own.
#include <unistd.h>

#include <atomic>
#include <future>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using Fork = InSmallDomain;

TEST_F(Fork, TheParentDropsAndReusesWhileTheChildStillReads) {
  Tensor tensor = filled(domain, most, 7);
  auto child = Child::fork([&](Parent& parent) {
    parent.await();
    EXPECT_TRUE(is_filled(tensor, 7));
    tensor = Tensor();
    parent.post_and_linger();
  });
  tensor = Tensor();
  scribble(domain);
  child.ask();
  EXPECT_TRUE(fits(domain, most));
}

TEST_F(Fork, TheChildDropsAndReusesWhileTheParentStillReads) {
  Tensor tensor = filled(domain, most, 7);
  Child::fork([&](Parent&) {
    tensor = Tensor();
    scribble(domain);
  }).join();
  scribble(domain);
  EXPECT_TRUE(is_filled(tensor, 7));
}

TEST_F(Fork, AChildThatNeverCallsTheLibraryLeaksNothing) {
  Tensor tensor = filled(domain, most, 7);
  auto child = Child::fork([](Parent& parent) { parent.await(); });
  tensor = Tensor();
  EXPECT_EQ(domain.stats().members.size(), 2U);
  EXPECT_FALSE(fits(domain, most));
  child.post();
  child.join();
  EXPECT_TRUE(eventually(1s, [&] { return fits(domain, most); }));
}

TEST_F(Fork, AChildThatExecsLetsGo) {
  Tensor tensor = filled(domain, most, 7);
  auto child = Child::fork([](Parent& parent) {
    parent.post();
    checked(::execlp("sleep", "sleep", "60", nullptr), "exec sleep");
  });
  child.await();
  tensor = Tensor();
  EXPECT_TRUE(eventually([&] { return fits(domain, most); }));
}

TEST_F(Fork, ParentAndChildNeverRecycleTheSameStorage) {
  const auto take = [&](std::uint8_t mark) {
    std::vector<Tensor> tensors(32);
    for (Tensor& tensor : tensors) tensor = filled(domain, 4 * kib, mark);
    return tensors;
  };
  take(1);  // The tensor is dropped, so both processes could recycle it.
  auto child = Child::fork([&](Parent& parent) {
    const auto tensors = take(2);
    parent.ask();
    for (const Tensor& tensor : tensors) EXPECT_TRUE(is_filled(tensor, 2));
  });
  child.await();
  const auto tensors = take(3);
  child.post();
  child.join();
  for (const Tensor& tensor : tensors) EXPECT_TRUE(is_filled(tensor, 3));
}

TEST_F(Fork, AnOrphanKeepsItsOwnHoldsAndNotItsParents) {
  const auto leave_orphan = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    const Tensor inherited = filled(joined, mib, 7);
    // This uses a plain fork, since a `Child` would die with this process. The forked process ends
    // within one deadline.
    if (checked(::fork(), "fork") == 0) {
      parent.await();
      parent.post(is_filled(inherited, 7) ? "intact" : "overwritten");
      ::_exit(0);
    }
    const Tensor own = filled(joined, most, 1);
    parent.post_and_linger();
  };
  auto family = Child::exec(leave_orphan, {domain.name()});
  family.await();
  family.kill_unreaped();
  EXPECT_TRUE(eventually(1s, [&] { return domain.stats().held == Usage{1, mib}; }));
  scribble(domain);
  EXPECT_EQ(family.ask(), "intact");
}

TEST_F(Fork, AGrandchildUsesWhatItInheritsFromSeveralDomains) {
  const Domain other = Domain::open(unique_name());
  const Queue queue = domain.queue("q");
  const Queue other_queue = other.queue("q");
  const Tensor tensor = filled(domain, 64, 7);
  Child::fork([&](Parent&) {
    Child::fork([&](Parent&) {
      EXPECT_EQ(other.stats().members.size(), 3U);
      put(queue, {{"t", tensor}});
      put(other_queue, numbered(other, 5));
    }).join();
  }).join();
  EXPECT_EQ(next(queue).at("t").storage(), tensor.storage());
  EXPECT_EQ(number_of(next(other_queue)), 5);
}

TEST_F(Fork, AChildAdmitsNewcomersOnceItHasOpenedTheDomain) {
  std::optional<Domain> mine = Domain::open(unique_name());
  const std::string name = mine->name();
  put(mine->queue("q"), numbered(*mine, 5));
  auto child = Child::fork([&](Parent& parent) {
    EXPECT_TRUE(Domain::open(name) == *mine);
    parent.post_and_linger();
  });
  child.await();
  mine.reset();
  EXPECT_EQ(number_of(next(Domain::join(name).queue("q"))), 5);
}

TEST_F(Fork, IsSafeWhileOtherThreadsUseTheLibraryAndFork) {
  if (address_sanitized) GTEST_SKIP() << "AddressSanitizer's own allocator is not safe from this";
  const Queue queue = domain.queue("q");
  const Tensor inherited = filled(domain, 64, 7);
  const auto use = [&] {
    put(queue, {{"t", inherited}, {"u", filled(domain, 5000, 1)}});
    EXPECT_TRUE(is_filled(next(queue).at("u"), 1));
    EXPECT_TRUE(is_filled(redeem(domain.ticket(inherited, domain.scope("s"))), 7));
  };
  const auto keep_scope = domain.scope("s");
  const auto fork_children = [&] {
    for (int count = 0; count < 20; ++count) Child::fork([&](Parent&) { use(); }).join();
  };
  std::atomic<bool> done = false;
  const auto churn = [&] {
    while (!done) use();
  };
  auto first = std::async(std::launch::async, churn);
  auto second = std::async(std::launch::async, churn);
  auto forker = std::async(std::launch::async, fork_children);
  fork_children();
  forker.wait();
  done = true;
  for (auto* thread : {&first, &second, &forker}) thread->get();
  EXPECT_TRUE(eventually(1s, [&] { return domain.stats().held == Usage{1, 64}; }));
}

}  // namespace
}  // namespace tensorlease::test
