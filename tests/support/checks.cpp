// SPDX-License-Identifier: Apache-2.0
// This file implements the predicates of checks.hpp.
#include "support/checks.hpp"

#include <algorithm>
#include <thread>

namespace tensorlease::test {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

bool eventually(std::chrono::nanoseconds deadline, const std::function<bool()>& predicate) {
  const auto end = Clock::now() + deadline;
  for (auto pause = 100us;; pause = std::min(2 * pause, 10'000us)) {
    // Read the clock first, so that the last try always comes after the deadline.
    const bool late = Clock::now() >= end;
    if (predicate()) return true;
    if (late) return false;
    std::this_thread::sleep_for(pause);
  }
}

::testing::AssertionResult lasts(std::chrono::milliseconds timeout,
                                 const std::function<void()>& call) {
  constexpr auto slack = 3s;  // This allows for a busy machine.
  const auto start = Clock::now();
  call();
  const auto taken = Clock::now() - start;
  return ::testing::AssertionResult(taken >= timeout && taken < timeout + slack)
         << "it took " << taken / 1us << " us with a timeout of " << timeout.count() << " ms";
}

::testing::AssertionResult mentions(const std::string& text,
                                    const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    if (text.find(word) == std::string::npos) {
      return ::testing::AssertionFailure() << '"' << word << "\" is missing from: " << text;
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace tensorlease::test
