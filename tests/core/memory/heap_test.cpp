// SPDX-License-Identifier: Apache-2.0
// Tests the slow path through its private headers: the heap against a model, the cold lock, and the
// heap's pages.
#include "memory/heap.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <map>
#include <random>

#include "memory/registry.hpp"
#include "support/in_domain.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::test {
namespace {

using namespace detail;

struct Inside : InSmallDomain {
  std::shared_ptr<DomainState> state =
      DomainState::open(Address(domain.name()), {}, DomainState::IfAbsent::return_null);
  Member& member = state->member();
  const Region& region = member.region();
};

using Ranges = std::map<std::uint64_t, std::uint64_t>;  // This maps an offset to a size.

// The model is only the taken ranges. Everything between them is free.
Ranges gaps(const Ranges& taken) {
  Ranges free;
  std::uint64_t at = 0;
  for (const auto& [offset, size] : taken) {
    EXPECT_GE(offset, at) << "two extents overlap";
    if (offset > at) free[at] = offset - at;
    at = offset + size;
  }
  EXPECT_LE(at, small_capacity);
  if (at < small_capacity) free[at] = small_capacity - at;
  return free;
}

Ranges free_extents(const Transaction& transaction) {
  Ranges free;
  for_each_free_extent(transaction, cache_line,
                       [&free](const Extent& extent) { free[extent.offset] = extent.size; });
  return free;
}

// Free extents of different pools may be neighbours.
Ranges joined(const Ranges& ranges) {
  Ranges whole;
  for (const auto& [offset, size] : ranges) {
    if (!whole.empty() && whole.rbegin()->first + whole.rbegin()->second == offset) {
      whole.rbegin()->second += size;
    } else {
      whole[offset] = size;
    }
  }
  return whole;
}

std::uint64_t smallest_gap_for(const Ranges& free, Footprint need) {
  std::uint64_t best = 0;
  for (const auto& [offset, size] : free) {
    if (round_up(offset, need.alignment) + need.bytes > offset + size) continue;
    if (best == 0 || size < best) best = size;
  }
  return best;
}

TEST_F(Inside, TheHeapAgreesWithAModelThroughRandomChangesAndRollbacks) {
  std::mt19937_64 random(20);
  Ranges taken;
  std::map<std::uint64_t, std::uint32_t> extent_at;
  int refusals = 0;
  for (int step = 0; step < 6000 && !HasFailure(); ++step) {
    Transaction transaction(member.context());
    const Ranges free = gaps(taken);
    ASSERT_EQ(joined(free_extents(transaction)), free) << "at step " << step;

    const bool keep = random() % 8 != 0;
    const bool filling = step / 1000 % 2 == 0;
    if (taken.empty() || random() % 10 < (filling ? 7 : 3)) {
      const Footprint need(random() % (std::uint64_t{2} << random() % 22));
      std::optional<Fit> fit = find_fit(transaction, need, Search::quick);
      if (fit) {
        EXPECT_EQ(region.extents[fit->extent].pool.get(), pool_for(need.bytes));
      } else {
        merge_across_pools(transaction);
        ASSERT_EQ(free_extents(transaction), free) << "at step " << step;
        fit = find_fit(transaction, need, Search::anywhere);
        ASSERT_EQ(fit ? region.extents[fit->extent].size.get() : 0, smallest_gap_for(free, need));
      }
      if (!fit) {
        ++refusals;
        continue;
      }
      const Fit place = *fit;
      EXPECT_EQ(place.offset % (need.bytes >= 4096 ? 4096 : 64), 0U);
      const std::uint32_t extent = take_extent(transaction, place, need.bytes);
      if (!keep) continue;
      taken[place.offset] = need.bytes;
      extent_at[place.offset] = extent;
    } else {
      const auto victim = std::next(taken.begin(), static_cast<long>(random() % taken.size()));
      free_extent(transaction, extent_at[victim->first]);
      if (!keep) continue;
      taken.erase(victim);
    }
    transaction.commit();
  }
  EXPECT_GT(refusals, 10) << "the heap was never near full";

  Transaction transaction(member.context());
  for (const auto& [offset, size] : taken) {
    free_extent(transaction, extent_at[offset]);
    transaction.commit();
  }
  EXPECT_EQ(free_extents(transaction), (Ranges{{0, small_capacity}}));
}

TEST(SizeClass, NeverFallsAsSizesRiseAndSpansAtMostASixteenth) {
  std::uint64_t first_of_class = cache_line;
  for (std::uint64_t size = 2 * cache_line; size < 8 * mib; size += cache_line) {
    const std::uint32_t step = size_class(size) - size_class(size - cache_line);
    ASSERT_LE(step, 1U) << size;
    if (step == 1) first_of_class = size;
    ASSERT_LE(size - first_of_class, first_of_class / 16) << size;
  }
}

// Takes the cold lock and most of the heap, without committing.
Child start_lock_holder(Member& member) {
  auto holder = Child::fork([&member](Parent& parent) {
    Transaction transaction(member.context());
    const Footprint all(most);
    const std::optional<Fit> fit = find_fit(transaction, all, Search::anywhere);
    if (!fit) throw std::runtime_error("the heap has no room");
    take_extent(transaction, *fit, all.bytes);
    parent.post_and_linger();
  });
  holder.await();
  return holder;
}

TEST_F(Inside, TheChangesOfAMemberKilledUnderTheLockAreUndone) {
  start_lock_holder(member).kill();
  EXPECT_EQ(domain.allocate(small_capacity).size(), small_capacity);
}

TEST_F(Inside, AMemberStoppedUnderTheLockIsNamedInATimeoutAndKeepsIt) {
  auto holder = start_lock_holder(member);
  holder.stop();
  const Context impatient{region, member.self(), 100ms};
  EXPECT_TRUE(lasts(100ms, [&] {
    EXPECT_ERROR(Transaction(impatient), TimeoutError, "pid " + std::to_string(holder.pid()));
  }));
  EXPECT_EQ(domain.stats().members.size(), 2U);
}

TEST_F(Inside, ASendThatNeedsTheHeapKeepsItsTimeoutBehindAStoppedMember) {
  const Queue queue = domain.queue("large");
  const Message message({}, std::string(mib, 'x'));
  auto holder = start_lock_holder(member);
  holder.stop();
  const auto start = Clock::now();
  EXPECT_FALSE(queue.send(message, 300ms));
  EXPECT_LT(Clock::now() - start, default_timeout);
  holder.kill();
  EXPECT_TRUE(queue.try_send(message));
}

TEST_F(Inside, ARememberedEntryIsReadWithoutTheLock) {
  const Catalog catalog = domain.catalog();
  catalog.publish("w", numbered(domain, 7));
  const auto holder = start_lock_holder(member);
  EXPECT_EQ(catalog.version("w"), 1U);
  EXPECT_TRUE(catalog.get("w"));
  EXPECT_TRUE(catalog.wait("w", 0, wait_limit));
  EXPECT_FALSE(catalog.wait("w", 1, 0s));
}

TEST_F(Inside, APinnedChunkIsNotPunchedUntilItsPinnerLetsGoOrDies) {
  const auto heap_bytes = [this] {
    domain.trim();
    return region.committed_bytes() - region.registry_bytes();
  };
  std::optional<Storage> storage = domain.allocate(3 * chunk);
  const Hold mine = pin_chunk(member.context(), 0);
  auto other = Child::fork([this](Parent& parent) {
    pin_chunk(member.context(), 0);
    pin_chunk(member.context(), 1);
    parent.post_and_linger();
  });
  other.await();
  storage.reset();
  EXPECT_EQ(heap_bytes(), 3 * chunk);  // The child inherited the storage.
  other.kill();
  EXPECT_EQ(heap_bytes(), chunk);
  mine.release();
  EXPECT_EQ(heap_bytes(), 0U);
}

TEST_F(Inside, ASteadyStreamTakesNoLockAndNoPageFault) {
  const Queue queue = domain.queue("stream");
  const auto hand_off = [&] {
    put(queue, {{"x", filled(domain, mib, 1)}});
    EXPECT_EQ(next(queue).at("x").nbytes(), mib);
  };
  for (int i = 0; i < 100; ++i) hand_off();

  const Transaction lock(member.context());
  rusage before{};
  rusage after{};
  getrusage(RUSAGE_THREAD, &before);
  for (int i = 0; i < 100; ++i) hand_off();
  getrusage(RUSAGE_THREAD, &after);
  // Fresh memory would take 256 faults for each message. Sanitizers cause some faults of their own.
  EXPECT_LE(after.ru_minflt - before.ru_minflt, sanitized ? 200 : 2);
}

}  // namespace
}  // namespace tensorlease::test
