// SPDX-License-Identifier: Apache-2.0
// Tests delivery among many processes, while they race, stop and die.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <random>
#include <thread>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using SentIsSafe = InSmallDomain;
using NeverWedged = InSmallDomain;

// These capacities give both kinds of ring: one that wraps round often, and one that grows.
constexpr std::array<std::size_t, 2> capacities{3, Queue::unbounded};

// Receives until the end of the stream, counting each message in `counters`. Numbers that differ by
// a multiple of `senders` come from one sender, so they must arrive in order.
void drain(const Queue& queue, const Tensor& counters, std::int64_t senders) {
  std::vector<std::int64_t> last(senders, -1);
  while (auto message = queue.receive(wait_limit)) {
    const std::int64_t number = number_of(*message);
    ASSERT_LT(number, counters.numel());
    ASSERT_GT(number, std::exchange(last[number % senders], number));
    ++std::atomic_ref(counters.data<std::int32_t>()[number]);
  }
  EXPECT_TRUE(queue.ended());
}

// Uses every part of the domain until it is killed, checking each tensor that it sees.
void churn(const Domain& domain, const Queue& queue, unsigned seed, Parent& parent) {
  std::mt19937 random(seed);
  parent.post();
  for (const auto end = std::chrono::steady_clock::now() + wait_limit;
       std::chrono::steady_clock::now() < end;) {
    const auto mark = static_cast<std::uint8_t>(random());
    const Tensor tensor = filled(domain, 1 + random() % (64 << random() % 10), mark);
    const std::string payload(1 + random() % 2000, static_cast<char>(mark));
    static_cast<void>(queue.send({{{"t", tensor}}, payload}, 1ms));
    if (auto message = queue.receive(1ms)) {
      ASSERT_TRUE(
          is_filled(message->at("t"), static_cast<std::uint8_t>(message->payload().back())));
    }
    if (random() % 8 == 0) {
      const Scope scope = domain.scope(std::to_string(seed));
      ASSERT_TRUE(is_filled(redeem(domain.ticket(tensor, scope)), mark));
    }
    if (random() % 64 == 0) domain.trim();
  }
}

Child start_churn(const Domain& domain, const Queue& queue, unsigned seed) {
  auto child = Child::fork([&](Parent& parent) { churn(domain, queue, seed, parent); });
  child.await();
  return child;
}

TEST_F(SentIsSafe, WhenTheProducerEndsBeforeTheReceive) {
  const auto produce = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    const Message message({{"t", filled(joined, 6 * mib, 7)}}, std::string(mib, 'x'));
    put(joined.queue("q"), message);
    if (parent.arg(1) == "_exit") ::_exit(0);
    if (parent.arg(1) == "kill") parent.post_and_linger();
  };
  for (const std::string how : {"return", "_exit", "kill"}) {
    auto producer = Child::exec(produce, {domain.name(), how});
    if (how == "kill") {
      producer.await();
      producer.kill();
    }
    producer.join();
    scribble(domain);
    const Message message = next(domain.queue("q"));
    EXPECT_TRUE(is_filled(message.at("t"), 7)) << how;
    EXPECT_TRUE(message.payload() == std::string(mib, 'x')) << how;
  }
}

TEST_F(SentIsSafe, WhenASenderIsKilledInMidStream) {
  std::mt19937 random(1);
  for (int round = 0; round < 30; ++round) {
    const Queue queue =
        domain.queue(std::to_string(round),
                     {.capacity = capacities.at(round % 2), .senders = 1, .temporary = true});
    const Tensor sent = domain.zeros({}, int64);
    const std::atomic_ref confirmed(*sent.data<std::int64_t>());
    auto sender = Child::fork([&](Parent& parent) {
      for (; confirmed < 2000; ++confirmed) put(queue, numbered(domain, confirmed));
      parent.post_and_linger();
    });
    std::int64_t received = 0;
    for (auto count = 1 + random() % 200; count > 0; --count) {
      ASSERT_EQ(number_of(next(queue)), received++);
    }
    sender.kill();
    queue.close();
    domain.trim();
    while (auto message = queue.receive(wait_limit)) ASSERT_EQ(number_of(*message), received++);
    EXPECT_TRUE(queue.ended());
    // The last send may have been complete without having returned.
    EXPECT_TRUE(received == confirmed || received == confirmed + 1) << received << " " << confirmed;
  }
}

TEST_F(SentIsSafe, EachMessageArrivesOnceAmongManyProcessesAndThreads) {
  static constexpr std::int64_t processes = 3;
  static constexpr std::int64_t senders = 2 * processes;
  static constexpr std::int64_t total = 1000 * senders;
  const auto send = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    const Queue queue = joined.queue("q");
    std::atomic<std::int64_t> thread = 2 * std::stoi(parent.arg(1));
    in_two_threads([&] {
      for (std::int64_t n = thread++; n < total; n += senders) put(queue, numbered(joined, n));
    });
  };
  const auto receive = [](Parent& parent) {
    const Tensor counters = redeem(parent.arg(1));
    in_two_threads([&] { drain(Domain::join(parent.arg(0)).queue("q"), counters, senders); });
  };
  for (const std::size_t capacity : capacities) {
    domain.remove_queue("q");
    const Queue queue = domain.queue("q", {.capacity = capacity, .senders = processes});
    const Tensor counters = domain.zeros({total}, int32);
    std::vector<Child> children;
    for (std::int64_t process = 0; process < processes; ++process) {
      children.push_back(Child::exec(receive, {domain.name(), domain.ticket(counters)}));
      children.push_back(Child::exec(send, {domain.name(), std::to_string(process)}));
    }
    for (Child& child : children) child.join();
    const auto* counts = counters.data<std::int32_t>();
    EXPECT_EQ(std::count(counts, counts + total, 1), total);
    EXPECT_EQ(domain.stats().held.storages, 1U);
  }
}

TEST_F(SentIsSafe, ASendThatRacesWithCloseIsDeliveredOrRefused) {
  for (int round = 0; round < 200; ++round) {
    const Queue queue = domain.queue(std::to_string(round),
                                     {.capacity = capacities.at(round % 2), .temporary = true});
    const auto send = [&] {
      int sent = 0;
      static_cast<void>(throws<ClosedError>([&] {
        for (; sent < 1000; ++sent) put(queue, {});
      }));
      return sent;
    };
    auto first = std::async(std::launch::async, send);
    auto second = std::async(std::launch::async, send);
    int received = 0;
    for (; received < round % 16; ++received) next(queue);
    queue.close();
    while (queue.receive(wait_limit)) ++received;
    ASSERT_EQ(received, first.get() + second.get()) << "round " << round;
  }
}

TEST_F(NeverWedged, AReceiverKilledInItsSleepTakesNoWakeUpWithIt) {
  const Queue queue = domain.queue("q");
  const auto receive = [&](Parent& parent) {
    parent.post();
    parent.post(next(queue).payload());
  };
  auto killed = Child::fork(receive);
  auto stopped = Child::fork(receive);
  killed.await();
  stopped.await();
  auto survivor = Child::fork(receive);
  survivor.await();
  EXPECT_FALSE(eventually(50ms, [&] { return survivor.has_posted(); }));
  killed.kill();
  stopped.stop();
  put(queue, numbered(domain, 1));
  EXPECT_EQ(survivor.await(5s), "1");
}

TEST_F(NeverWedged, ProcessesKilledAtRandomBlockNobodyAndLeakNothing) {
  std::mt19937 random(1);
  for (const std::size_t capacity : capacities) {
    const Queue queue = domain.queue("q", {.capacity = capacity, .temporary = true});
    for (unsigned round = 0; round < 25; ++round) {
      const auto first = start_churn(domain, queue, 2 * round);
      const auto second = start_churn(domain, queue, 2 * round + 1);
      std::this_thread::sleep_for(random() % 3000 * 1us);
    }
    // Polling alone must repair the queue: all of its capacity comes back.
    EXPECT_TRUE(eventually([&] { return !queue.try_receive() && queue.size() == 0; }));
    for (int n = 0; n < 3; ++n)
      EXPECT_TRUE(eventually([&] { return queue.try_send(numbered(domain, n)); }));
    for (int n = 0; n < 3; ++n) EXPECT_EQ(number_of(next(queue)), n);
    EXPECT_TRUE(eventually(1s, [&] { return domain.stats().held == Usage{}; }));
  }
  EXPECT_TRUE(fits(domain, small_capacity));
}

TEST(NeverWedgedByAStop, EveryWaitKeepsItsTimeout) {
  const Domain domain = Domain::open(unique_name(), {.timeout = 200ms});
  const Queue queue = domain.queue("q", {.capacity = 3});
  const auto child = start_churn(domain, queue, 1);
  std::mt19937 random(1);
  for (int round = 0; round < 10; ++round) {
    std::this_thread::sleep_for(random() % 2000 * 1us);
    child.stop();
    // Each call may time out, since the stopped child may be in the middle of the same operation.
    EXPECT_TRUE(lasts(0ms, [&] {
      try {
        static_cast<void>(
            queue.send({{{"t", filled(domain, 1 + random() % mib, 'x')}}, "x"}, 10ms));
        static_cast<void>(queue.receive(10ms));
        domain.trim();
        EXPECT_EQ(domain.stats().members.size(), 2U);
      } catch (const TimeoutError& error) {
        EXPECT_TRUE(mentions(error.what(), {domain.name()}));
      }
    }));
    child.resume();
  }
}

}  // namespace
}  // namespace tensorlease::test
