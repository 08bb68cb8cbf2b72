// SPDX-License-Identifier: Apache-2.0
// Tests what all waits share: the observer, and the time that counts against another member.
#include <functional>
#include <thread>

#include "queue/queue_state.hpp"
#include "support/in_domain.hpp"
#include "tensorlease/ipc/domain_state.hpp"
#include "topic/topic_state.hpp"

namespace tensorlease::test {
namespace {

using namespace detail;

struct Interruption {};

struct Interrupter final : WaitObserver {
  void before_wait() noexcept override { has_waited = true; }
  void after_sleep(bool /*ended_by_signal*/) override { throw Interruption(); }

  bool has_waited = false;
};

// An obstacle is a shared word with which a live member can block another, and a call that it
// blocks.
struct Obstacle {
  const char* name;
  std::function<SharedWord&(Member&)> word;
  std::function<void(const Domain&)> call;
};

SharedWord& writer_of_entry(Member& member) {
  const auto entry = find_object(member, member.context(), catalog_entry_kind.id, "entry");
  if (!entry) throw std::runtime_error("the entry is gone");
  return Log(member.region(), entry->id).body().writer;
}

struct BehindAMember : ::testing::TestWithParam<Obstacle> {
  // The child keeps the word until it is killed.
  Child obstruct() {
    auto child = Child::fork([&](Parent& parent) {
      for (HoldWord seen; !word.compare_exchange_strong(seen, member.self());) seen = HoldWord();
      parent.post_and_linger();
    });
    child.await();
    return child;
  }

  Domain domain = Domain::open(unique_name(), {.capacity = small_capacity, .timeout = 1s});
  Member& member = DomainState::of(domain).member();
  std::uint64_t version = domain.catalog().publish("entry", {});
  SharedWord& word = GetParam().word(member);
};

TEST_P(BehindAMember, AnObserversExceptionEndsTheCallAndLeaksNothing) {
  auto obstacle = obstruct();
  {
    Interrupter observer;
    EXPECT_THROW(GetParam().call(domain), Interruption);
    EXPECT_TRUE(observer.has_waited);
  }
  EXPECT_EQ(domain.stats().held, Usage{});
  obstacle.kill();
  GetParam().call(domain);
}

TEST_P(BehindAMember, TheCallsDeadlineComesBeforeTheDomains) {
  const auto obstacle = obstruct();
  const CallDeadline deadline(0s);
  EXPECT_ERROR(GetParam().call(domain), TimeoutError, " ms for pid");
}

TEST_P(BehindAMember, TimeForWhichTheWaiterWasStoppedDoesNotCount) {
  struct Reporter final : WaitObserver {
    explicit Reporter(Parent& to) : parent(to) {}
    void before_wait() noexcept override {}
    void after_sleep(bool /*ended_by_signal*/) override {
      if (++sleeps <= 2) parent.ask();
    }

    Parent& parent;
    int sleeps = 0;
  };
  auto obstacle = obstruct();
  auto waiter = Child::fork([&](Parent& parent) {
    Reporter reporter(parent);
    GetParam().call(domain);
  });
  waiter.await();
  waiter.stop();
  std::this_thread::sleep_for(1100ms);
  waiter.resume();
  waiter.ask();
  obstacle.kill();
  waiter.post();
  waiter.join();
}

INSTANTIATE_TEST_SUITE_P(
    , BehindAMember,
    ::testing::Values(
        Obstacle{"InTheHeap",
                 [](Member& member) -> SharedWord& { return member.region().header->lock; },
                 [](const Domain& domain) { static_cast<void>(domain.allocate(most)); }},
        Obstacle{"GivingAChunkBack",
                 [](Member& member) -> SharedWord& { return member.region().chunks[2].state; },
                 [](const Domain& domain) { static_cast<void>(domain.allocate(most)); }},
        Obstacle{"Publishing", writer_of_entry,
                 [](const Domain& domain) { domain.catalog().publish("entry", {}); }}),
    [](const auto& test) { return test.param.name; });

TEST(DeclaredSender, StaysOneIfItsOldHandleEndsAfterANewOneHasBegun) {
  const Domain domain = Domain::open(unique_name(), {.capacity = small_capacity});
  Member& member = DomainState::of(domain).member();
  // Act as if the last handle had been dropped, but its destructor had not run yet.
  auto dying = std::make_unique<QueueState>(member, open_queue(member, "q", {.senders = 1}));
  dying->end().begin_sending();
  {
    const Queue reopened = domain.queue("q");
    reopened.begin_sending();
    dying.reset();
    EXPECT_FALSE(reopened.ended());
  }
  EXPECT_TRUE(domain.queue("q").ended());
}

}  // namespace
}  // namespace tensorlease::test
