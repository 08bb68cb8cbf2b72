// SPDX-License-Identifier: Apache-2.0
// Tests that one caller computes a missing key, and that another takes over when it fails.
#include <unistd.h>

#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

struct Computing : InSmallDomain {
  // Starts an unrelated process that computes key 1, and acts on the next post.
  [[nodiscard]] Child start_computer() const {
    const auto compute = [](Parent& parent) {
      const Domain joined = Domain::join(parent.arg(0));
      try {
        joined.cache("c").get_or_compute(1, [&] {
          if (parent.ask() == "throw") throw std::range_error("failed");
          return numbered(joined, 10);
        });
      } catch (const std::range_error&) {
        parent.post_and_linger();
      }
    };
    auto child = Child::exec(compute, {domain.name()});
    child.await();
    return child;
  }
  [[nodiscard]] std::int64_t ask(int key, std::int64_t own, Timeout timeout = wait_limit) const {
    return number_of(cache.get_or_compute(
        key, [&] { return numbered(domain, own); }, timeout));
  }
  // Starts a process that, when asked, computes key 2 as one more than key 1.
  [[nodiscard]] Child start_rival() const {
    return Child::fork([this](Parent& parent) {
      parent.await();
      cache.get_or_compute(2, [&] {
        parent.post();
        return numbered(domain, ask(1, 0) + 1);
      });
    });
  }
  // Starts to ask for key 1, and sees that the call waits.
  [[nodiscard]] std::future<std::int64_t> start_waiter() const {
    auto result = std::async(std::launch::async, [this] { return ask(1, 20); });
    EXPECT_EQ(result.wait_for(50ms), std::future_status::timeout);
    return result;
  }

  Cache cache = domain.cache("c", {.capacity = mib});
};

TEST_F(Computing, GivesTheWaitersItsResult) {
  Child computer = start_computer();
  auto waiter = start_waiter();
  computer.post();
  EXPECT_EQ(waiter.get(), 10);
  computer.join();
  EXPECT_EQ(std::tuple(cache.stats().misses, cache.stats().hits), std::tuple(1U, 1U));
}

TEST_F(Computing, PassesToAWaiterAfterAnError) {
  Child computer = start_computer();
  auto waiter = start_waiter();
  computer.ask("throw");
  EXPECT_EQ(waiter.get(), 20);
}

TEST_F(Computing, PassesToAWaiterAfterADeath) {
  Child computer = start_computer();
  auto waiter = start_waiter();
  computer.kill_unreaped();
  EXPECT_EQ(waiter.get(), 20);
}

TEST_F(Computing, InAStoppedProcessDelaysOnlyItsKeyAndOnlyUntilTheTimeout) {
  Child computer = start_computer();
  computer.stop();
  EXPECT_EQ(ask(2, 30, 0s), 30);
  EXPECT_FALSE(cache.get(1));
  EXPECT_TRUE(lasts(100ms, [&] {
    EXPECT_ERROR(ask(1, 20, 100ms), TimeoutError, "key 1 of cache \"c\"", "waited 100 ms",
                 "pid " + std::to_string(computer.pid()));
  }));
  computer.resume();
  computer.post();
  EXPECT_EQ(ask(1, 20), 10);
  computer.join();
}

TEST_F(Computing, GivesWayToAValueThatWasPutMeanwhile) {
  const Message result = cache.get_or_compute(1, [this] {
    cache.put(1, numbered(domain, 2));
    return numbered(domain, 1);
  });
  EXPECT_EQ(std::tuple(number_of(result), ask(1, 3)), std::tuple(2, 2));
}

TEST_F(Computing, DoesNotKeepAResultFromBeforeARemoval) {
  const auto compute_during = [this](int key, const std::function<void()>& change) {
    const auto compute = [&] {
      change();
      return numbered(domain, 1);
    };
    EXPECT_EQ(number_of(cache.get_or_compute(key, compute)), 1);
    return cache.contains(key);
  };
  EXPECT_FALSE(compute_during(1, [this] { cache.remove(1); }));
  EXPECT_FALSE(compute_during(1, [this] { cache.clear(); }));
  EXPECT_FALSE(compute_during(1, [this] { cache.put(1, {{"t", filled(domain, 2 * mib, 0)}}); }));
  EXPECT_TRUE(compute_during(1, [this] { cache.remove(2); }));
}

TEST_F(Computing, MayAskForOtherKeysAndForItsOwn) {
  const Message result =
      cache.get_or_compute(1, [this] { return numbered(domain, ask(2, 5, 0s) + ask(1, 7, 0s)); });
  EXPECT_EQ(number_of(result), 12);
}

TEST_F(Computing, BreaksACycleOfThreadsThatAskForOneAnothersKeys) {
  for (const int count : {2, 3, 5}) {
    cache.clear();
    std::atomic<int> claimed = 0;
    const auto compute = [&](int key) {
      return number_of(cache.get_or_compute(key, [&] {
        ++claimed;
        EXPECT_TRUE(eventually([&] { return claimed == count; }));
        return numbered(domain, ask((key + 1) % count, 0) + 1);
      }));
    };
    std::vector<std::future<std::int64_t>> results(count);
    for (int key = 0; key < count; ++key)
      results[key] = std::async(std::launch::async, compute, key);
    // Only one thread does not wait, so the results are the numbers from 1 to `count`.
    std::int64_t sum = 0;
    for (auto& result : results) sum += result.get();
    EXPECT_EQ(sum, count * (count + 1) / 2);
  }
}

TEST_F(Computing, BreaksACycleOfProcesses) {
  Child rival = start_rival();
  const Message result = cache.get_or_compute(1, [&] {
    rival.ask();
    return numbered(domain, ask(2, 0) + 1);
  });
  rival.join();
  EXPECT_EQ(number_of(result) + ask(2, 10), 3);
}

TEST_F(Computing, BreaksACycleWithAClaimThatWasTakenAgain) {
  Child rival = start_rival();
  const auto fail_once_awaited = [&]() -> Message {
    rival.ask();
    EXPECT_TRUE(eventually([&] { return state_of(rival.pid()) == 'S'; }));
    rival.stop();
    throw InvalidArgument("failed");
  };
  EXPECT_ERROR(cache.get_or_compute(1, fail_once_awaited), InvalidArgument, "failed");
  const Message result = cache.get_or_compute(1, [&] {
    rival.resume();
    return numbered(domain, ask(2, 0) + 1);
  });
  rival.join();
  EXPECT_EQ(number_of(result) + ask(2, 10), 3);
}

TEST_F(Computing, SeesNoCycleThroughAWaitThatHasTimedOut) {
  Child computer = Child::fork([this](Parent& parent) {
    parent.await();
    cache.get_or_compute(2, [&] {
      EXPECT_ERROR(ask(1, 0, 1ms), TimeoutError, "key 1");
      parent.ask();
      return numbered(domain, 20);
    });
  });
  cache.get_or_compute(1, [&] {
    computer.ask();
    EXPECT_ERROR(ask(2, 0, 1ms), TimeoutError, "key 2");
    computer.post();
    return numbered(domain, ask(2, 0));
  });
  computer.join();
  EXPECT_EQ(ask(1, 0), 20);
}

TEST_F(Computing, LetsItsOwnErrorsThroughUnchanged) {
  try {
    cache.get_or_compute(1, []() -> Message { throw InvalidArgument("mine"); });
    ADD_FAILURE();
  } catch (const InvalidArgument& error) {
    EXPECT_STREQ(error.what(), "mine");
  }
  EXPECT_EQ(std::async(std::launch::async, [this] { return ask(1, 4, 0s); }).get(), 4);
}

TEST_F(Computing, StaysWithTheParentOfAFork) {
  cache.get_or_compute(1, [this] {
    Child::fork([this](Parent&) {
      EXPECT_ERROR(ask(1, 20, 0s), TimeoutError, "pid " + std::to_string(getppid()));
    }).join();
    return numbered(domain, 10);
  });
  EXPECT_EQ(ask(1, 20), 10);
}

TEST_F(Computing, HappensOnceForEachKeyAmongThreads) {
  constexpr int keys = 500;
  std::atomic<int> calls = 0;
  const auto ask_for_all = [&] {
    for (int key = 0; key < keys; ++key) {
      const auto compute = [&] {
        ++calls;
        std::this_thread::yield();
        return numbered(domain, key);
      };
      EXPECT_EQ(number_of(cache.get_or_compute(key, compute, wait_limit)), key);
    }
  };
  {
    std::array<std::jthread, 4> threads;
    for (std::jthread& thread : threads) thread = std::jthread(ask_for_all);
  }
  EXPECT_EQ(calls.load(), keys);
}

}  // namespace
}  // namespace tensorlease::test
