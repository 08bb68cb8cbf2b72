// SPDX-License-Identifier: Apache-2.0
// Tests that a domain works, or says why it cannot, where system calls are missing and under tools
// that read all of a mapping.
#include "support/sandbox.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using Sandbox = InSmallDomain;
using SparseFile = WithCapacity<64 * mib>;

TEST_F(Sandbox, WithoutHolePunchingTrimReturnsNothingAndMemoryIsReused) {
  const auto body = [](Parent&) {
    refuse_hole_punching();
    const Domain own = Domain::open(unique_name(), {.capacity = small_capacity});
    for (std::uint8_t round = 1; round < 4; ++round) {
      EXPECT_TRUE(is_filled(filled(own, most, round), round));
      EXPECT_EQ(own.trim(), 0U);
      EXPECT_GE(own.stats().committed_bytes, most);
    }
    EXPECT_ERROR(std::pair(own.allocate(most), own.allocate(most)), OutOfMemory, "is full");
    // A further attempt to punch would now be an error.
    intercept({SYS_fallocate, 1, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE}, EIO);
    EXPECT_EQ(own.trim(), 0U);
  };
  Child::exec(body).join();
}

TEST_F(Sandbox, AMemberThatCanPunchGivesBackWhatAnotherCouldNot) {
  const auto body = [](Parent& parent) {
    refuse_hole_punching();
    const Domain joined = Domain::join(parent.arg(0));
    filled(joined, most, 1);
    EXPECT_EQ(joined.trim(), 0U);
  };
  Child::exec(body, {domain.name()}).join();
  domain.trim();
  EXPECT_TRUE(eventually([&] { return domain.stats().committed_bytes < chunk; }));
}

TEST_F(Sandbox, PagesGoBackByMadviseWhereFallocateCannotPunch) {
  const auto body = [](Parent&) {
    intercept({SYS_fallocate, 1, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE}, EPERM);
    const Domain own = Domain::open(unique_name(), {.capacity = small_capacity});
    filled(own, most, 1);
    EXPECT_EQ(own.trim(), most);
    EXPECT_LT(own.stats().committed_bytes, chunk);
  };
  Child::exec(body).join();
}

TEST_F(Sandbox, CommittedBytesLeaveOutHolesThatTheSystemCounts) {
  if (sanitized) GTEST_SKIP() << "a sanitizer's runtime must be the first library";
  const auto body = [](Parent&) {
    const Domain own = Domain::open(unique_name(), {.capacity = gib});
    const Tensor tensor = filled(own, most, 1);
    EXPECT_EQ(own.stats().committed_bytes, own.stats().registry_bytes + most);
  };
  Child::fork([&body](Parent&) {
    preload_gvisor_answers();
    Child::exec(body).join();
  }).join();
}

TEST_F(Sandbox, WithoutLocksOpeningFailsWithARemedy) {
  const auto body = [](Parent& parent) {
    intercept({SYS_fcntl, 1, F_OFD_GETLK}, EPERM);
    EXPECT_ERROR(Domain::open(unique_name()), DomainError, "seccomp", "F_OFD_GETLK");
    intercept({SYS_fcntl, 1, F_OFD_SETLK}, EINVAL);
    EXPECT_ERROR(Domain::open(unique_name()), DomainError, "open-file-description", "gVisor");
    EXPECT_ERROR(Domain::join(parent.arg(0)), DomainError, "open-file-description", "gVisor");
  };
  Child::exec(body, {domain.name()}).join();
}

// The sanitizers replace `mlockall` with a function that does nothing.
bool lock_memory(int flags) { return syscall(SYS_mlockall, flags) == 0; }

TEST_F(SparseFile, IsNotFilledByLockingFutureMappings) {
  if (sanitized) GTEST_SKIP() << "a sanitizer's own mappings are too large to lock";
  const auto body = [](Parent& parent) {
    if (parent.arg(0) == "limited") {
      // Only a privileged user is exempt from the limit, which is below the file's size.
      set_limit(RLIMIT_MEMLOCK, 4 * mib);
      pthread_attr_t small_stack;
      pthread_attr_init(&small_stack);
      pthread_attr_setstacksize(&small_stack, 256 * kib);
      pthread_setattr_default_np(&small_stack);
      if (geteuid() == 0) checked(setresuid(1, 1, 0), "setresuid");
    }
    ASSERT_TRUE(lock_memory(MCL_FUTURE));
    const Domain own = Domain::open(unique_name(), {.capacity = 64 * mib});
    EXPECT_TRUE(is_filled(filled(own, chunk, 7), 7));
    EXPECT_LT(own.stats().committed_bytes, 2 * chunk);
  };
  Child::exec(body, {"limited"}).join();
  if (geteuid() == 0) Child::exec(body, {"unlimited"}).join();
}

// Reads every page of the mapping that a tensor is in.
void read_whole_mapping(const Tensor& tensor) {
  const auto inside = reinterpret_cast<std::uintptr_t>(tensor.data());
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const std::uintptr_t start = std::stoull(line, nullptr, 16);
    const std::uintptr_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    if (inside < start || inside >= end) continue;
    const Descriptor memory(checked(open("/proc/self/mem", O_RDONLY), "open"));
    for (std::uintptr_t at = start; at < end; at += 4 * kib) {
      char byte = 0;
      ASSERT_EQ(pread(memory.get(), &byte, 1, static_cast<off_t>(at)), 1);
    }
  }
}

TEST_F(SparseFile, TrimGivesBackWhatAReaderOfTheWholeMappingCommitted) {
  const Queue queue = domain.queue("q", {.capacity = Queue::unbounded});
  const Tensor kept = filled(domain, 3 * mib, 7);
  put(queue, numbered(domain, -1));
  const std::uint64_t before = domain.stats().committed_bytes;
  read_whole_mapping(kept);
  const std::uint64_t filled_up = domain.stats().committed_bytes;
  ASSERT_GT(filled_up, 2 * domain.stats().capacity);

  EXPECT_GT(domain.trim(), filled_up - before - mib);
  EXPECT_LT(domain.stats().committed_bytes, before + mib);
  EXPECT_TRUE(is_filled(kept, 7));
  // This many storages make the tables grow into the pages that were punched.
  for (int n = 0; n < 5000; ++n) put(queue, numbered(domain, n));
  for (int n = -1; n < 5000; ++n) ASSERT_EQ(number_of(next(queue)), n);
}

TEST_F(SparseFile, TrimmingStrayPagesSparesWhatAnotherMemberIsAllocating) {
  const auto grow = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    parent.ask();
    const auto value_of = [](std::size_t n) { return static_cast<std::uint8_t>(n | 1); };
    std::vector<std::optional<Tensor>> live(30'000);
    for (std::size_t n = 0; n < live.size(); ++n) live[n] = filled(joined, kib, value_of(n));
    for (std::size_t n = 0; n < live.size(); ++n) {
      ASSERT_TRUE(is_filled(live[n].value(), value_of(n)));
    }
    EXPECT_EQ(joined.stats().held.storages, live.size() + 1);
    static_cast<void>(joined.queue("done").try_send({}));
  };
  const Tensor kept = filled(domain, 64, 7);
  const Queue done = domain.queue("done");
  auto child = Child::exec(grow, {domain.name()});
  child.await();
  read_whole_mapping(kept);
  child.post();
  EXPECT_TRUE(eventually([&] {
    domain.trim();
    read_whole_mapping(kept);
    return done.try_receive().has_value();
  }));
  child.join();
}

}  // namespace
}  // namespace tensorlease::test
