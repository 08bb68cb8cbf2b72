// SPDX-License-Identifier: Apache-2.0
// Tests a process's costs as tensors and members multiply, and the stated limits.
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using FlatCost = InDomain;
using SlowLimits = InDomain;

// A process's own allocator maps a little as its handles multiply, and a sanitizer's does more.
constexpr std::size_t mapping_slack = sanitized ? 100 : 8;

// A group of forked members. Unlike a `Child`, such a member costs the parent no descriptor.
class ForkedMembers {
 public:
  ForkedMembers() = default;
  ForkedMembers(const ForkedMembers&) = delete;
  ForkedMembers& operator=(const ForkedMembers&) = delete;
  ~ForkedMembers() {
    for (const pid_t pid : pids_) ::kill(pid, SIGKILL);
    for (const pid_t pid : pids_) ::waitpid(pid, nullptr, 0);
  }

  // Adds members that run `body` and then wait to be killed. Returns false if the system refuses a
  // process.
  bool add(std::size_t count, const std::function<void()>& body) noexcept {
    for (; count > 0; --count) {
      const pid_t pid = ::fork();
      if (pid < 0) return false;
      if (pid == 0) {
        ::prctl(PR_SET_PDEATHSIG, SIGKILL);
        body();
        std::this_thread::sleep_for(10 * wait_limit);
        ::_exit(0);
      }
      pids_.push_back(pid);
    }
    return true;
  }

 private:
  std::vector<pid_t> pids_;
};

TEST_F(FlatCost, DescriptorsAndMappingsDoNotGrowWithTensors) {
  const auto receive = [](Parent& parent) {
    set_limit(RLIMIT_NOFILE, 64);
    const Domain joined = Domain::join(parent.arg(0));
    const Queue queue = joined.queue("q");
    std::vector<Message> kept{next(queue)};
    const std::size_t descriptors = descriptor_count();
    const std::size_t mappings = mapping_count();
    while (auto message = queue.receive(wait_limit)) {
      message->add("own", redeem(joined.ticket(filled(joined, 64, 1))));
      kept.push_back(std::move(*message));
    }
    EXPECT_EQ(kept.size(), 10'000U);
    EXPECT_LE(descriptor_count(), descriptors);
    EXPECT_LE(mapping_count(), mappings + mapping_slack);
  };
  auto receiver = Child::exec(receive, {domain.name()});
  const Queue queue = domain.queue("q");
  for (int n = 0; n < 10'000; ++n) put(queue, {{"t", domain.empty({n % 5000}, uint8)}});
  queue.close();
  receiver.join();
}

TEST_F(FlatCost, DomainsAndMembersThatComeAndGoLeaveNothingBehind) {
  const auto visit = [&] {
    const Domain passing = Domain::open(unique_name());
    put(passing.queue("q"), numbered(passing, 1));
    Child::fork([](Parent&) {}).join();
    Child::exec([](Parent& parent) { filled(Domain::join(parent.arg(0)), 1, 1); }, {domain.name()})
        .join();
  };
  visit();
  const std::size_t descriptors = descriptor_count();
  const std::size_t threads = thread_count();
  const std::size_t mappings = mapping_count();
  for (std::size_t count = 0; count < 20; ++count) visit();
  EXPECT_TRUE(eventually([&] { return descriptor_count() <= descriptors; }));
  EXPECT_TRUE(eventually([&] { return thread_count() <= threads; }));
  EXPECT_LE(mapping_count(), mappings + mapping_slack);
}

TEST_F(FlatCost, ASteadyStreamTakesNoPageFaultsAndNoMoreMemory) {
  const Queue queue = domain.queue("q", {.capacity = 2});
  const auto faults_in = [&](int rounds) {
    rusage before{};
    rusage after{};
    ::getrusage(RUSAGE_THREAD, &before);
    for (; rounds > 0; --rounds) {
      put(queue, {{"t", filled(domain, mib, 1)}});
      next(queue);
    }
    ::getrusage(RUSAGE_THREAD, &after);
    return after.ru_minflt - before.ru_minflt;
  };
  faults_in(10);
  const std::uint64_t committed = domain.stats().committed_bytes;
  const auto faults = faults_in(200);
  // One fresh storage would take 256 faults. A sanitizer causes faults of its own.
  EXPECT_TRUE(sanitized || faults < 32) << faults;
  EXPECT_EQ(domain.stats().committed_bytes, committed);
}

TEST_F(SlowLimits, ADomainHas1024Members) {
  constexpr std::size_t others = 1023;
  const Queue queue = domain.queue("q", {.capacity = Queue::unbounded});
  const Tensor common = filled(domain, 64, 7);
  {
    ForkedMembers members;
    ASSERT_TRUE(members.add(others, [&] {
      put(queue, {{"t", common}, {"u", domain.copy(common)}});
    }));
    for (std::size_t n = 0; n < others; ++n) ASSERT_TRUE(is_filled(next(queue).at("u"), 7));
    const Stats stats = domain.stats();
    EXPECT_EQ(stats.members.size(), others + 1);
    for (const MemberStats& member : stats.members) EXPECT_GE(member.held.storages, 1U);
  }
  EXPECT_TRUE(eventually([&] { return domain.stats().members.size() == 1; }));
}

TEST_F(SlowLimits, AMemberBeyond4096GetsAnError) {
  if (sanitized) GTEST_SKIP() << "so many sanitized processes take too much memory";
  const Tensor tensor = filled(domain, 64, 7);
  {
    ForkedMembers members;
    if (!members.add(4095, [] {})) GTEST_SKIP() << "the system refuses 4,096 processes";
    Child::exec(
        [](Parent& parent) { EXPECT_ERROR(Domain::join(parent.arg(0)), LimitError, "4096"); },
        {domain.name()})
        .join();
    Child::fork([&](Parent&) {
      EXPECT_ERROR(tensor.data(), DomainError);
      EXPECT_ERROR(domain.allocate(1), DomainError);
    }).join();
  }
  Child::fork([&](Parent&) { EXPECT_TRUE(is_filled(tensor, 7)); }).join();
}

TEST_F(SlowLimits, ADomainHasTwoMillionLiveStorages) {
  constexpr std::size_t count = 2'000'000;
  const std::size_t descriptors = descriptor_count();
  std::vector<Storage> live(count);
  for (std::size_t n = 0; n < count; ++n) {
    live[n] = domain.allocate(64);
    std::memcpy(live[n].data(), &n, sizeof n);
  }
  EXPECT_EQ(domain.stats().held, (Usage{count, 64 * count}));
  EXPECT_LE(descriptor_count(), descriptors);
  for (std::size_t n = 0; n < count; ++n) ASSERT_EQ(std::memcmp(live[n].data(), &n, sizeof n), 0);
  live.clear();
  domain.trim();
  const Stats stats = domain.stats();
  EXPECT_EQ(stats.committed_bytes, stats.registry_bytes);
}

TEST_F(SlowLimits, ATensorOver4GiBCrossesProcesses) {
  static constexpr std::int64_t size = 4 * gib + mib;
  const Domain large =
      Domain::open(unique_name(), {.backing = Backing::memfd, .capacity = 5 * gib});
  const std::size_t memory = ::sysconf(_SC_PHYS_PAGES) * ::getpagesize();
  if (large.stats().capacity < 5 * gib || memory < 7 * gib) GTEST_SKIP() << "too little memory";

  const Tensor tensor = large.empty({size}, uint8);
  const Tensor tail = tensor.slice(0, size - mib, size);
  std::memset(tensor.data(), 1, mib);
  std::memset(tail.data(), 2, mib);
  put(large.queue("q"), {{"all", tensor}, {"tail", tail}});
  const auto check = [](Parent& parent) {
    const Message message = next(Domain::join(parent.arg(0)).queue("q"));
    EXPECT_EQ(message.at("all").numel(), size);
    EXPECT_TRUE(is_filled(message.at("all").slice(0, 0, mib), 1));
    EXPECT_EQ(message.at("tail").byte_offset(), 4 * gib);
    EXPECT_TRUE(is_filled(message.at("tail"), 2));
  };
  Child::exec(check, {large.name()}).join();
}

}  // namespace
}  // namespace tensorlease::test
