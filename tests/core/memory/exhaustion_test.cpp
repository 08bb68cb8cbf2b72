// SPDX-License-Identifier: Apache-2.0
// Tests that running out of memory of any kind is an exception at the call, and never a signal.
#include <sys/resource.h>

#include <fstream>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using ErrorsNotSignals = InSmallDomain;

constexpr Isolation small_shm{.dev_shm = 64 * mib};
constexpr Isolation no_shm{.dev_shm = 0};

// Writes to every byte that the domain gives, up to `limit`, and returns how many that was.
std::size_t exhaust(const Domain& domain, std::size_t limit) {
  std::vector<Tensor> taken;
  EXPECT_TRUE(throws<OutOfMemory>([&] {
    while (taken.size() <= limit / mib) taken.push_back(filled(domain, mib, 7));
  }));
  for (const Tensor& tensor : taken) EXPECT_TRUE(is_filled(tensor, 7));
  return taken.size() * mib;
}

TEST_F(ErrorsNotSignals, TheErrorSaysWhatWasAskedWhatIsFreeAndWhoHoldsTheRest) {
  const auto holder = start_holder(domain);
  put(domain.queue("backlog"), {{"t", filled(domain, 2 * mib, 1)}});
  EXPECT_ERROR(domain.allocate(7 * mib), OutOfMemory, domain.name(), "7.0 MiB", "free",
               std::to_string(holder.pid()), "10.0 MiB", "backlog", "2.0 MiB");
}

TEST_F(ErrorsNotSignals, AnAbsurdSizeChangesNothing) {
  for (const std::size_t size : {small_capacity + 1, gib << 20, SIZE_MAX / 2, SIZE_MAX}) {
    EXPECT_ERROR(domain.allocate(size), OutOfMemory);
  }
  EXPECT_ERROR(domain.zeros({1 << 20, 1 << 20}, float32), OutOfMemory);
  EXPECT_EQ(exhaust(domain, small_capacity), small_capacity);
}

TEST_F(ErrorsNotSignals, ASendThatDoesNotFitLeavesTheQueueUsable) {
  const Queue queue = domain.queue("q", {.capacity = 1});
  EXPECT_ERROR(put(queue, {{{"t", filled(domain, most, 1)}}, std::string(most, 'x')}), OutOfMemory);
  EXPECT_EQ(domain.stats().held, Usage{});
  EXPECT_TRUE(queue.try_send(numbered(domain, 1)));
  EXPECT_EQ(number_of(next(queue)), 1);
}

TEST_F(ErrorsNotSignals, AnUnboundedQueueStopsAtTheEndOfMemoryAndLosesNothing) {
  const Queue queue = domain.queue("q", {.capacity = Queue::unbounded});
  const Storage ballast = domain.allocate(14 * mib);
  std::size_t sent = 0;
  EXPECT_TRUE(throws<OutOfMemory>([&] {
    for (; sent < 2 * mib; ++sent) put(queue, {{}, std::to_string(sent)});
  }));
  for (std::size_t n = 0; n < sent; ++n) ASSERT_EQ(next(queue).payload(), std::to_string(n));
  EXPECT_FALSE(queue.try_receive());
}

TEST_F(ErrorsNotSignals, ASmallDevShmIsAvoidedByDefault) {
  SKIP_IF_REFUSED(small_shm);
  const auto body = [](Parent&) {
    const Domain fresh = Domain::open(unique_name());
    EXPECT_EQ(fresh.stats().backing, Backing::memfd);
    EXPECT_TRUE(is_filled(filled(fresh, 80 * mib, 7), 7));
    EXPECT_EQ(dev_shm_used(), 0U);
  };
  Child::exec(body, {}, small_shm).join();
}

TEST_F(ErrorsNotSignals, ADevShmIsUsedByDefaultOnlyIfTheWholeDomainFits) {
  const Isolation large_shm{.dev_shm = 2 * gib};
  SKIP_IF_REFUSED(large_shm);
  const auto body = [](Parent&) {
    const Domain large = Domain::open(unique_name(), {.capacity = 3 * gib});
    if (large.stats().capacity > 2 * gib) {
      EXPECT_EQ(large.stats().backing, Backing::memfd);
    }
    const Domain fresh = Domain::open(unique_name(), {.capacity = 256 * mib});
    EXPECT_EQ(fresh.stats().backing, Backing::shm);
    EXPECT_GT(dev_shm_used(), 0U);
  };
  Child::exec(body, {}, large_shm).join();
}

TEST_F(ErrorsNotSignals, ASmallDevShmFillsUp) {
  SKIP_IF_REFUSED(small_shm);
  const auto body = [](Parent&) {
    const Domain fresh = Domain::open(unique_name(), {.backing = Backing::shm});
    EXPECT_ERROR(fresh.allocate(80 * mib), OutOfMemory);
    EXPECT_GE(exhaust(fresh, 64 * mib), 56 * mib);
    EXPECT_TRUE(is_filled(filled(fresh, 48 * mib, 1), 1));
  };
  Child::exec(body, {}, small_shm).join();
}

TEST_F(ErrorsNotSignals, AnotherProgramFillsDevShm) {
  SKIP_IF_REFUSED(small_shm);
  const auto body = [](Parent&) {
    const Domain fresh = Domain::open(unique_name(), {.backing = Backing::shm});
    const Tensor untouched = fresh.empty({4 * mib}, uint8);
    std::ofstream("/dev/shm/hog") << std::string(64 * mib, 'x');
    ASSERT_EQ(dev_shm_used(), 64 * mib);

    std::memset(untouched.data(), 7, untouched.nbytes());
    EXPECT_ERROR(fresh.allocate(8 * mib), OutOfMemory, "/dev/shm");
    EXPECT_ERROR(Domain::open(unique_name(), {.backing = Backing::shm}), OutOfMemory, "/dev/shm");
    // The registry cannot grow either.
    std::vector<Storage> empties;
    EXPECT_TRUE(throws<OutOfMemory>([&] {
      while (empties.size() < mib) empties.push_back(fresh.allocate(0));
    }));
    EXPECT_EQ(fresh.stats().held.storages, empties.size() + 1);
    Child::fork([&](Parent&) { EXPECT_FALSE(fits(fresh, 8 * mib)); }).join();

    checked(std::remove("/dev/shm/hog"), "remove");
    EXPECT_TRUE(is_filled(filled(fresh, 32 * mib, 1), 1));
  };
  Child::exec(body, {}, small_shm).join();
}

TEST_F(ErrorsNotSignals, ThereIsNoDevShm) {
  SKIP_IF_REFUSED(no_shm);
  const auto body = [](Parent& parent) {
    EXPECT_ERROR(Domain::open(unique_name(), {.backing = Backing::shm}), DomainError, "/dev/shm");
    const Domain fresh = Domain::open(unique_name());
    EXPECT_EQ(fresh.stats().backing, Backing::memfd);
    EXPECT_TRUE(is_filled(redeem(parent.arg(0)), 7));
  };
  Child::exec(body, {domain.ticket(filled(domain, 64, 7))}, no_shm).join();
}

TEST_F(ErrorsNotSignals, TheFileSizeLimitLowersTheCapacity) {
  Child::exec([](Parent&) {
    set_limit(RLIMIT_FSIZE, 64 * mib);
    for (const Backing backing : {Backing::shm, Backing::memfd}) {
      const Domain fresh = Domain::open(unique_name(), {.backing = backing, .capacity = gib});
      EXPECT_LE(fresh.stats().capacity, 64 * mib);
      EXPECT_GE(exhaust(fresh, 64 * mib), 16 * mib);
    }
    set_limit(RLIMIT_FSIZE, 64 * kib);
    EXPECT_ERROR(Domain::open(unique_name()), DomainError, "RLIMIT_FSIZE");
  }).join();
}

TEST_F(ErrorsNotSignals, AJoinerHasALowerFileSizeLimitThanTheCreator) {
  const auto body = [](Parent& parent) {
    set_limit(RLIMIT_FSIZE, 64 * kib);
    // The call may succeed or throw, but the process must not die of SIGXFSZ.
    try {
      EXPECT_TRUE(is_filled(filled(Domain::join(parent.arg(0)), most, 7), 7));
    } catch (const Error& error) {
      EXPECT_TRUE(mentions(error.what(), {"RLIMIT_FSIZE"}));
    }
  };
  Child::exec(body, {domain.name()}).join();
  EXPECT_TRUE(fits(domain, most));
}

TEST_F(ErrorsNotSignals, TheAddressSpaceLimitLowersTheCapacity) {
  if (sanitized) GTEST_SKIP() << "sanitizers need unlimited address space";
  const Domain large = Domain::open(unique_name(), {.backing = Backing::memfd, .capacity = gib});
  const auto body = [](Parent& parent) {
    constexpr std::size_t room = 256 * mib;
    set_limit(RLIMIT_AS, address_space_bytes() + room);
    EXPECT_ERROR(Domain::join(parent.arg(0)), DomainError, "ulimit -v");
    const Domain fresh = Domain::open(unique_name());
    EXPECT_LT(fresh.stats().capacity, room);
    EXPECT_GE(exhaust(fresh, room), 16 * mib);
  };
  Child::exec(body, {large.name()}).join();
}

TEST_F(ErrorsNotSignals, DescriptorsRunOutAtEachStepOfOpening) {
  const auto body = [](Parent& parent) {
    const std::size_t open = descriptor_count() - 1;
    std::size_t limit = open;
    for (; limit < open + 64; ++limit) {
      set_limit(RLIMIT_NOFILE, limit);
      if (!throws<Error>([&] { filled(Domain::open(parent.arg(0), {.timeout = 1s}), 1, 1); }))
        break;
    }
    EXPECT_GT(limit, open);
    EXPECT_LT(limit, open + 64);
    set_limit(RLIMIT_NOFILE, open + 64);
  };
  if (sanitized) GTEST_SKIP() << "sanitizers need descriptors of their own";
  Child::exec(body, {unique_name()}).join();
  Child::exec(body, {domain.name()}).join();
}

}  // namespace
}  // namespace tensorlease::test
