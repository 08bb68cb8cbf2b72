// SPDX-License-Identifier: Apache-2.0
// Tests `Domain::reserve`, and the huge pages that back the heap.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <random>

#include "support/in_domain.hpp"
#include "support/sandbox.hpp"

namespace tensorlease::test {
namespace {

using Reserve = InDomain;
using HugePages = InDomain;

constexpr int madv_collapse = 25;

std::uint64_t committed_heap(const Domain& domain) {
  const Stats stats = domain.stats();
  return stats.committed_bytes - stats.registry_bytes;
}

TEST_F(Reserve, CommitsMemoryThatNobodyHoldsUntilATrim) {
  const Tensor held = filled(domain, 8 * mib, 7);
  for (const std::size_t bytes : {32 * mib, 32 * mib, 4 * mib, std::size_t{0}}) {
    domain.reserve(bytes);
    EXPECT_EQ(committed_heap(domain), 40 * mib);
    EXPECT_EQ(domain.stats().held, (Usage{1, 8 * mib}));
  }
  EXPECT_EQ(domain.trim(), 32 * mib);
  EXPECT_TRUE(is_filled(held, 7));
}

TEST_F(Reserve, ServesStoragesOfEverySizeAfterItsMemberIsKilled) {
  auto reserver = Child::fork([&](Parent& parent) {
    domain.reserve(64 * mib);
    parent.post_and_linger();
  });
  reserver.await();
  reserver.kill();

  std::mt19937 random(1);
  std::vector<Tensor> tensors;
  const auto value_of = [](std::size_t index) { return static_cast<std::uint8_t>(index | 1); };
  for (std::size_t total = 0; total < 56 * mib; total += tensors.back().nbytes()) {
    const std::size_t size = 1 + random() % (std::size_t{1} << random() % 23);
    tensors.push_back(filled(domain, size, value_of(tensors.size())));
  }
  EXPECT_EQ(committed_heap(domain), 64 * mib);
  for (std::size_t n = 0; n < tensors.size(); ++n) ASSERT_TRUE(is_filled(tensors[n], value_of(n)));
  tensors.clear();
  domain.trim();
  EXPECT_EQ(committed_heap(domain), 0U);
}

TEST_F(Reserve, SaysWhyTheCapacityHasNoRoom) {
  const Storage held = domain.allocate(8 * mib);
  for (const std::size_t bytes : {512 * mib + 1, SIZE_MAX}) {
    EXPECT_ERROR(domain.reserve(bytes), OutOfMemory, domain.name(), "cannot reserve", "capacity");
  }
  EXPECT_ERROR(domain.reserve(508 * mib), OutOfMemory, "cannot reserve", "504.0 MiB", "8.0 MiB");
  EXPECT_EQ(committed_heap(domain), 8 * mib);
}

TEST_F(Reserve, RefusesWhatDevShmCouldNotKeep) {
  constexpr Isolation shm{.dev_shm = 64 * mib};
  SKIP_IF_REFUSED(shm);
  const auto body = [](Parent&) {
    const Domain own = Domain::open(unique_name(), {.backing = Backing::shm});
    EXPECT_ERROR(own.reserve(64 * mib), OutOfMemory, "cannot reserve", "/dev/shm is full");
    EXPECT_ERROR(own.reserve(62 * mib), OutOfMemory, "cannot reserve", "sixteenth", "memfd");
    EXPECT_EQ(committed_heap(own), 0U);
    own.reserve(56 * mib);
  };
  Child::exec(body, {}, shm).join();
}

long page_faults() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt;
}

TEST_F(HugePages, LetANewProcessReadAChunkWithOneFault) {
  if (sanitized) GTEST_SKIP() << "a sanitizer's own memory faults too";
  const Tensor probe = filled(domain, chunk, 7);
  const Tensor tensor = filled(domain, 32 * mib, 7);
  std::byte* const aligned = probe.storage().data();
  ASSERT_EQ(reinterpret_cast<std::uintptr_t>(aligned) % chunk, 0U);
  if (madvise(aligned, chunk, madv_collapse) != 0) GTEST_SKIP() << "the kernel gives no huge page";
  const auto read = [](Parent& parent) {
    const Tensor own = redeem(parent.arg(0));
    const long before = page_faults();
    EXPECT_TRUE(is_filled(own, 7));
    // Small pages would take 32 faults for each chunk.
    EXPECT_LT(page_faults() - before, 16 * 16);
  };
  Child::exec(read, {domain.ticket(tensor)}).join();
}

TEST_F(HugePages, AreNotNeeded) {
  Child::fork([&](Parent&) {
    intercept({SYS_madvise, 2, madv_collapse}, EINVAL);
    const Tensor untouched = domain.empty({8 * mib}, uint8);
    EXPECT_EQ(committed_heap(domain), 8 * mib);
    EXPECT_TRUE(is_filled(filled(domain, 8 * mib, 7), 7));
  }).join();
}

}  // namespace
}  // namespace tensorlease::test
