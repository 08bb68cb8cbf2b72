// SPDX-License-Identifier: Apache-2.0
// Tests the harness itself, since every other test relies on a child's failure being seen.
#include "support/child.hpp"

#include <gtest/gtest-spi.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <stdexcept>

#include "support/checks.hpp"

namespace tensorlease::test {
namespace {

using namespace std::chrono_literals;

constexpr auto fail = [](Parent&) { ADD_FAILURE() << "planted"; };
constexpr auto linger = [](Parent& parent) { parent.post_and_linger(); };

TEST(Harness, ReportsAFailureInAForkedChild) {
  auto child = Child::fork(fail);
  EXPECT_NONFATAL_FAILURE(child.join(), "planted");
}

TEST(Harness, ReportsAFailureInAnUnrelatedChild) {
  auto child = Child::exec(fail);
  EXPECT_NONFATAL_FAILURE(child.join(), "planted");
}

TEST(Harness, ReportsAFailureInAGrandchild) {
  auto child = Child::exec([](Parent&) { Child::fork(fail).join(); });
  EXPECT_NONFATAL_FAILURE(child.join(), "planted");
}

TEST(Harness, ReportsAFailureThatCameBeforeAKill) {
  auto child = Child::fork([](Parent& parent) {
    fail(parent);
    linger(parent);
  });
  child.await();
  EXPECT_NONFATAL_FAILURE(child.kill(), "planted");
}

TEST(Harness, ReportsAnException) {
  auto child = Child::exec([](Parent&) { throw std::runtime_error("planted"); });
  EXPECT_NONFATAL_FAILURE(child.join(), "uncaught exception: planted");
}

TEST(Harness, ReportsAnEndThatItDidNotCause) {
  auto signalled = Child::fork([](Parent&) { ::kill(::getpid(), SIGKILL); });
  EXPECT_NONFATAL_FAILURE(signalled.join(), "signal 9");
  auto exited = Child::fork([](Parent&) { ::_exit(3); });
  EXPECT_NONFATAL_FAILURE(exited.join(), "status 3");
}

TEST(Harness, EveryWaitHasADeadline) {
  auto child = Child::fork(linger);
  child.await();
  EXPECT_ERROR(child.await(10ms), std::runtime_error, "nothing in 10 ms");
  EXPECT_NONFATAL_FAILURE(child.join(10ms), "still runs");
  EXPECT_ERROR(child.await(), std::runtime_error, "has ended");
  EXPECT_FALSE(eventually(10ms, [] { return false; }));
}

TEST(Harness, CarriesAnyBytesBothWays) {
  const std::string binary("a\0b", 3);
  const std::string large(mib, 'x');
  auto child = Child::exec(
      [](Parent& parent) { parent.post(parent.arg(0) + parent.arg(1) + parent.await()); },
      {binary, ""});
  EXPECT_TRUE(child.ask(large) == binary + large);
  child.join();
}

TEST(Harness, SendsRealSignals) {
  auto child = Child::exec(linger);
  child.await();
  child.stop();
  EXPECT_EQ(state_of(child.pid()), 'T');
  child.resume();
  EXPECT_TRUE(eventually([&] { return state_of(child.pid()) == 'S'; }));
  child.kill_unreaped();
  EXPECT_EQ(state_of(child.pid()), 'Z');
  child.kill();
  EXPECT_EQ(state_of(child.pid()), '-');
}

TEST(Harness, LeavesNoDescendantBehind) {
  pid_t grandchild_pid = 0;
  {
    auto child = Child::exec([](Parent& parent) {
      auto grandchild = Child::exec(linger);
      grandchild.await();
      parent.post_and_linger(std::to_string(grandchild.pid()));
    });
    grandchild_pid = std::stoi(child.await());
  }
  EXPECT_TRUE(eventually([&] {
    const char state = state_of(grandchild_pid);
    return state == '-' || state == 'Z';
  }));
}

TEST(Harness, IsolatesPidsAndDevShm) {
  const Isolation isolation{.dev_shm = mib, .pids = true};
  SKIP_IF_REFUSED(isolation);
  const std::string path = "/dev/shm/" + unique_name();
  const auto body = [](Parent& parent) {
    EXPECT_EQ(::getpid(), 1);
    EXPECT_EQ(dev_shm_used(), 0U);
    std::ofstream(parent.arg(0)) << std::string(2 * mib, 'x');
    EXPECT_EQ(dev_shm_used(), mib);
  };
  Child::exec(body, {path}, isolation).join();
  EXPECT_NE(::access(path.c_str(), F_OK), 0);
}

TEST(Harness, ThrowsChecksTheTypeAndTheWords) {
  const auto thrower = [] { throw std::range_error("one two"); };
  EXPECT_TRUE(throws<std::runtime_error>(thrower, {"one", "two"}));
  EXPECT_FALSE(throws<std::runtime_error>(thrower, {"three"}));
  EXPECT_FALSE(throws<std::logic_error>(thrower));
  EXPECT_FALSE(throws<std::logic_error>([] {}));
}

}  // namespace
}  // namespace tensorlease::test
