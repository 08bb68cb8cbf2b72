// SPDX-License-Identifier: Apache-2.0
// Tests topics and the catalog in interleavings that only internal calls can arrange.
#include "topic/log.hpp"

#include <future>
#include <thread>

#include "support/in_domain.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::test {
namespace {

using detail::Clock;

detail::Member& member_of(const Domain& domain) { return detail::DomainState::of(domain).member(); }

detail::Log log_of(const Domain& domain, const Topic& topic) {
  detail::Member& member = member_of(domain);
  const auto object = find_object(member, member.context(), detail::topic_kind.id, topic.name());
  return {member.region(), object.value().id};
}

thread_local std::function<void()> in_window;

// Call this before the process has a second thread.
void hook_windows() {
  detail::critical_window_hook = [] {
    if (in_window) in_window();
  };
}

TEST(Log, AReaderThatIsAlwaysOutrunKeepsItsTimeout) {
  Child::exec([](Parent&) {
    hook_windows();
    const Domain domain =
        Domain::open(unique_name(), {.capacity = small_capacity, .timeout = 300ms});
    const Topic topic = domain.topic("weights", {.policy = TopicPolicy::latest});
    const Subscription subscription = topic.subscribe();
    const Catalog catalog = domain.catalog();
    const auto replace = [&] {
      topic.send(numbered(domain, 1));
      catalog.publish("weights", numbered(domain, 1));
    };
    replace();

    in_window = [&, end = Clock::now() + wait_limit / 2] {
      if (Clock::now() < end) std::thread(replace).join();
    };
    EXPECT_FALSE(subscription.try_receive());
    EXPECT_FALSE(catalog.wait("weights", 0, 10ms));
    EXPECT_ERROR(catalog.get("weights"), TimeoutError, "weights", "replaced or taken before");
    in_window = nullptr;
    EXPECT_TRUE(subscription.try_receive() && catalog.get("weights"));
  }).join();
}

// A member that was stopped while it had the writer word would delay every sender.
TEST(Log, RepairTakesTheWriterWordOnlyFromADeadMember) {
  Child::exec([](Parent&) {
    hook_windows();
    const Domain domain = Domain::open(unique_name(), {.capacity = small_capacity});
    const Topic topic = domain.topic("batches");
    const detail::Log log = log_of(domain, topic);
    const std::jthread sender([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) topic.send({});
    });
    int windows = 0;
    in_window = [&windows] { ++windows; };
    for (const auto end = Clock::now() + 300ms; Clock::now() < end;) {
      static_cast<void>(log.spin_or_repair(member_of(domain).self()));
    }
    in_window = nullptr;
    EXPECT_EQ(windows, 0);
  }).join();
}

using LogInDomain = InSmallDomain;

TEST_F(LogInDomain, ClosingEndsASendThatWaitsBehindAStoppedSender) {
  const Topic topic = domain.topic("batches");
  const detail::Log log = log_of(domain, topic);
  ASSERT_TRUE(log.try_lock(member_of(domain).self()));
  auto sent = std::async(std::launch::async, [&] { return topic.send({}, wait_limit); });
  EXPECT_EQ(sent.wait_for(50ms), std::future_status::timeout);
  topic.close();
  EXPECT_ERROR(sent.get(), ClosedError, "batches");
  log.unlock();
}

using SlowLog = InSmallDomain;

TEST_F(SlowLog, TheWaitForAMessageAndTheWaitForTheHeapShareOneTimeout) {
  const Topic topic = domain.topic("batches");
  const Subscription subscription = topic.subscribe();
  const Catalog catalog = domain.catalog();
  const std::uint64_t version = catalog.publish("weights", {});
  // The tickets, this process and the message fill a slot. A reader then needs the cold lock.
  const auto crowded = [&] {
    const Tensor tensor = filled(domain, kib, 1);
    for (int ticket = 0; ticket < 4; ++ticket) static_cast<void>(domain.ticket(tensor));
    return Message{{"x", tensor}};
  };
  const Message batch = crowded();
  const Message weights = crowded();
  {
    const detail::Transaction stopped(member_of(domain).context());
    const Clock::time_point start = Clock::now();
    auto received = std::async(std::launch::async, [&] { return subscription.receive(2s); });
    auto awaited =
        std::async(std::launch::async, [&] { return catalog.wait("weights", version, 2s); });
    std::this_thread::sleep_for(1700ms);
    topic.send(batch);
    catalog.publish("weights", weights);
    EXPECT_FALSE(received.get());
    EXPECT_FALSE(awaited.get());
    EXPECT_LT(Clock::now() - start, 3500ms);
  }
  EXPECT_TRUE(subscription.try_receive());
}

}  // namespace
}  // namespace tensorlease::test
