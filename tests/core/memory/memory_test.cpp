// SPDX-License-Identifier: Apache-2.0
// Tests allocation, handles, giving memory back, and the statistics of all three.
#include <unistd.h>

#include <algorithm>
#include <any>
#include <array>
#include <future>
#include <map>
#include <random>

#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

using Memory = InDomain;
using SlowMemory = InDomain;
using Recycling = InSmallDomain;
using Statistics = InDomain;

std::uint64_t heap_bytes(const Domain& domain) {
  const Stats stats = domain.stats();
  return stats.committed_bytes - stats.registry_bytes;
}

// Returns the only item whose `field` equals `key`.
template <typename Item, typename Key>
Item only(const std::vector<Item>& items, Key Item::*field, const std::type_identity_t<Key>& key) {
  const auto matches = [&](const Item& item) { return item.*field == key; };
  if (std::count_if(items.begin(), items.end(), matches) != 1) {
    throw std::runtime_error("not listed exactly once: " + ::testing::PrintToString(key));
  }
  return *std::find_if(items.begin(), items.end(), matches);
}

TEST_F(Memory, StoragesAreAlignedAndDoNotOverlap) {
  std::mt19937 random(1);
  std::map<const std::byte*, Storage> live;
  for (int step = 0; step < 3000; ++step) {
    const std::size_t size = 1 + random() % (std::size_t{1} << random() % 20);
    const Storage storage = domain.allocate(size);
    ASSERT_EQ(storage.size(), size);
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(storage.data()) % (size < 4096 ? 64 : 4096), 0U);
    const auto after = live.lower_bound(storage.data() + size);
    if (after != live.begin()) {
      const Storage& before = std::prev(after)->second;
      ASSERT_LE(before.data() + before.size(), storage.data());
    }
    live.emplace(storage.data(), storage);
    if (random() % 3 == 0) live.erase(std::next(live.begin(), random() % live.size()));
  }
}

TEST_F(Memory, AStorageMayHaveNoBytes) {
  const Storage none = domain.allocate(0);
  EXPECT_TRUE(none);
  EXPECT_EQ(none.size(), 0U);
  EXPECT_NE(none, domain.allocate(0));
}

TEST_F(Memory, HandlesShareOneHoldUntilTheLast) {
  Storage first = domain.allocate(100);
  Storage second = first;
  Tensor view(second, uint8, {10});
  first = Storage();
  const Storage& same = second;
  second = same;
  Storage third = std::move(second);
  EXPECT_FALSE(second);  // NOLINT(bugprone-use-after-move): a move leaves a null handle
  EXPECT_EQ(third, view.storage());
  third = Storage();
  EXPECT_EQ(domain.stats().held, (Usage{1, 100}));
  view = Tensor();
  EXPECT_EQ(domain.stats().held, Usage{});
}

TEST(Handles, MayBeDestroyedInAnyOrder) {
  std::array<std::size_t, 4> order{0, 1, 2, 3};
  do {
    const std::string name = unique_name();
    std::array<std::any, 4> handles;
    {
      const Domain domain = Domain::open(name);
      const Queue queue = domain.queue("q", {.temporary = true});
      put(queue, numbered(domain, 1));
      handles = {domain, queue, domain.scope("s"), filled(domain, 64, 7)};
    }
    for (const std::size_t index : order) {
      EXPECT_EQ(Domain::join(name).name(), name);
      if (const auto* tensor = std::any_cast<Tensor>(&handles[3])) {
        EXPECT_TRUE(is_filled(*tensor, 7));
      }
      handles.at(index).reset();
    }
    EXPECT_ERROR(Domain::join(name), DomainError, name);
  } while (std::next_permutation(order.begin(), order.end()));
}

TEST(Handles, MayOutliveMain) {
  Child::exec([](Parent&) {
    // This is constructed before the library's own state, so it is destroyed after that state.
    static std::optional<Message> kept;
    const Domain domain = Domain::open(unique_name());
    static const Queue queue = domain.queue("q");
    put(queue, numbered(domain, 1));
    kept = next(queue);
    EXPECT_EQ(number_of(*kept), 1);
  }).join();
}

TEST_F(Memory, ThreadsAllocateCopyAndDropAtOnce) {
  const Tensor shared = filled(domain, 64, 7);
  const auto work = [&](std::uint8_t mark) {
    std::mt19937 random(mark);
    std::vector<Tensor> mine(16);
    for (int step = 0; step < 2000; ++step) {
      Tensor& tensor = mine[random() % mine.size()];
      EXPECT_TRUE(!tensor || is_filled(tensor, mark));
      tensor = filled(domain, 1 + random() % 9000, mark);
      EXPECT_TRUE(is_filled(shared.slice(0, 1, 9), 7));
      if (step % 500 == 0) domain.trim();
    }
    return mine;
  };
  std::vector<std::future<std::vector<Tensor>>> threads;
  for (std::uint8_t mark = 1; mark <= 4; ++mark) {
    threads.push_back(std::async(std::launch::async, work, mark));
  }
  // This drops the storages in a thread that did not make them.
  for (auto& thread : threads) thread.get();
  EXPECT_EQ(domain.stats().held, (Usage{1, 64}));
}

TEST_F(Recycling, ZerosAreZeroOnUsedMemory) {
  for (const std::size_t size : {std::size_t{100}, 5 * kib + 1, most}) {
    const void* used = filled(domain, size, 0xEE).data();
    const Tensor zeros = domain.zeros({static_cast<std::int64_t>(size)}, uint8);
    ASSERT_EQ(zeros.data(), used);
    EXPECT_TRUE(is_filled(zeros, 0)) << size;
  }
}

TEST_F(Recycling, GivesEachStorageANewId) {
  const StorageId first = domain.allocate(most).id();
  EXPECT_NE(domain.allocate(most).id(), first);
}

TEST_F(Recycling, FreedPiecesMergeAndSplit) {
  for (const std::size_t size : {std::size_t{1000}, 64 * kib, 3 * mib}) {
    std::vector<Storage> pieces(12 * mib / size);
    for (Storage& piece : pieces) piece = domain.allocate(size);
    pieces.clear();
    EXPECT_TRUE(fits(domain, small_capacity)) << "after pieces of " << size;
  }
}

TEST_F(Recycling, StoragesOfAnyOneSizeFillTheWholeHeap) {
  for (const std::size_t size : {1024 * kib, 320 * kib, 12 * kib, std::size_t{960}}) {
    std::vector<Storage> pieces(small_capacity / size);
    for (Storage& piece : pieces) piece = domain.allocate(size);
    EXPECT_FALSE(fits(domain, size)) << size;
  }
}

TEST(ATinyDomain, GivesALargeStorageWhatSmallOnesLeave) {
  const Domain domain = Domain::open(unique_name(), {.capacity = chunk});
  const Queue queue = domain.queue("q");
  const Storage label = domain.allocate(8);
  EXPECT_TRUE(fits(domain, chunk - 128 * kib));
}

TEST_F(Memory, SmallStoragesThatOutliveLargerOnesKeepLittle) {
  const std::array<std::pair<std::size_t, std::size_t>, 5> labels_and_batches{
      {{8, 2 * mib}, {4 * kib, mib}, {300 * kib, 3 * mib}, {100, 40 * kib}, {16 * kib, 600 * kib}}};
  for (const auto& [label_size, batch_size] : labels_and_batches) {
    const Domain fresh = Domain::open(unique_name(), {.capacity = 128 * mib});
    std::vector<Tensor> labels;
    std::vector<Storage> batches;
    while (batches.size() < 96 * mib / batch_size) {
      batches.push_back(fresh.allocate(batch_size));
      labels.push_back(filled(fresh, label_size, 7));
    }
    batches.clear();
    fresh.trim();
    EXPECT_LE(heap_bytes(fresh), labels.size() * label_size + 5 * chunk) << label_size;
    EXPECT_TRUE(fits(fresh, 56 * mib)) << label_size;
    for (const Tensor& label : labels) ASSERT_TRUE(is_filled(label, 7));
  }
}

TEST_F(Memory, QueuesAndPayloadsThatOutliveLargeStoragesKeepLittle) {
  std::vector<Storage> batches;
  for (int index = 0; index < 40; ++index) {
    batches.push_back(domain.allocate(chunk));
    put(domain.queue(std::to_string(index)), {{}, std::string(1000, 'x')});
  }
  batches.clear();
  domain.trim();
  EXPECT_LE(heap_bytes(domain), 2 * chunk);
  EXPECT_TRUE(fits(domain, 500 * mib));
}

TEST_F(Recycling, TwoMembersThatAnswerEachOtherEndUpWithAnExtentEach) {
  if (sanitized) GTEST_SKIP() << "sanitizers slow the exchange until the cold path does not matter";
  const Queue there = domain.queue("there");
  const Queue back = domain.queue("back");
  // The signal to continue comes after the storage is dropped, so the other member can always
  // collect the storage.
  const auto take_turn = [this](const Queue& queue) {
    const auto address = reinterpret_cast<std::uintptr_t>(domain.allocate(4 * mib).data());
    put(queue, {{}, std::to_string(address)});
    return std::to_string(address);
  };
  auto partner = Child::fork([&](Parent&) {
    while (!next(there).payload().empty()) take_turn(back);
  });
  int apart = 0;
  for (int round = 0; round < 100'000 && apart < 100; ++round) {
    const std::string mine = take_turn(there);
    apart = next(back).payload() == mine ? 0 : apart + 1;
  }
  put(there, {});
  partner.join();
  EXPECT_EQ(apart, 100);
  EXPECT_LE(heap_bytes(domain), 8 * mib + chunk);
}

TEST_F(Memory, TrimGivesBackOnlyWhatNobodyHolds) {
  const Tensor before = filled(domain, mib, 1);
  Tensor dropped = filled(domain, 32 * mib, 2);
  const Tensor after = filled(domain, mib, 3);
  const std::uint64_t peak = heap_bytes(domain);
  EXPECT_GE(peak, 34 * mib);
  dropped = Tensor();

  const std::size_t returned = domain.trim();
  EXPECT_GE(returned, 32 * mib - 2 * chunk);
  EXPECT_EQ(heap_bytes(domain), peak - returned);
  EXPECT_EQ(domain.trim(), 0U);
  EXPECT_TRUE(is_filled(before, 1) && is_filled(after, 3));
  EXPECT_TRUE(is_filled(filled(domain, 32 * mib, 4), 4));
}

TEST_F(SlowMemory, IdleMemoryGoesBackByItself) {
  const Tensor kept = filled(domain, 64, 7);
  auto idle_producer = Child::fork([&](Parent& parent) {
    filled(domain, 16 * mib, 1);
    parent.post_and_linger();
  });
  idle_producer.await();
  filled(domain, 32 * mib, 2);
  EXPECT_GE(heap_bytes(domain), 32 * mib);
  EXPECT_TRUE(eventually(15s, [&] { return heap_bytes(domain) <= chunk; })) << heap_bytes(domain);
  EXPECT_TRUE(is_filled(kept, 7));
}

TEST_F(Statistics, DescribeANewDomain) {
  const Stats stats = domain.stats();
  EXPECT_EQ(stats.name, domain.name());
  EXPECT_EQ(stats.capacity, 512 * mib);
  EXPECT_GT(stats.registry_bytes, 0U);
  EXPECT_LE(stats.committed_bytes, 8 * mib);
  EXPECT_EQ(stats.held, Usage{});
  EXPECT_TRUE(stats.queues.empty());
  ASSERT_EQ(stats.members.size(), 1U);
  EXPECT_EQ(stats.members[0].pid, ::getpid());
  EXPECT_TRUE(mentions(stats.members[0].command, {"core_test"}));
}

TEST_F(Statistics, SayWhoHoldsWhat) {
  const auto holder = start_holder(domain);
  const Queue queue = domain.queue("q", {.capacity = 8});
  const Scope scope = domain.scope("s");
  const Tensor everywhere = filled(domain, 1000, 1);
  put(queue, {});
  next(queue);
  put(queue, {{"a", everywhere}, {"b", everywhere}});
  put(queue, {{"a", everywhere}, {"b", filled(domain, 30, 1)}});
  queue.close();
  const std::array tickets{domain.ticket(everywhere, scope), domain.ticket(everywhere, scope),
                           domain.ticket(filled(domain, 5, 1))};

  const Stats stats = domain.stats();
  EXPECT_EQ(stats.held, (Usage{4, most + 1035}));
  EXPECT_EQ(stats.limbo, (Usage{3, most + 35}));
  EXPECT_EQ(stats.members.size(), 2U);
  EXPECT_EQ(only(stats.members, &MemberStats::pid, holder.pid()).held, (Usage{1, most}));
  const MemberStats self = only(stats.members, &MemberStats::pid, ::getpid());
  EXPECT_EQ(self.held, (Usage{1, 1000}));
  EXPECT_EQ(self.limbo, stats.limbo);

  const QueueStats queued = only(stats.queues, &QueueStats::name, "q");
  EXPECT_EQ(queued.capacity, 8U);
  EXPECT_EQ(queued.depth, 2U);
  EXPECT_EQ(queued.sent, 3U);
  EXPECT_EQ(queued.received, 1U);
  EXPECT_TRUE(queued.closed);
  EXPECT_EQ(queued.held, (Usage{2, 1030}));

  EXPECT_EQ(only(stats.scopes, &ScopeStats::name, "s").tickets, 2U);
  EXPECT_EQ(only(stats.scopes, &ScopeStats::name, "s").held, (Usage{1, 1000}));
  EXPECT_EQ(only(stats.scopes, &ScopeStats::name, "").held, (Usage{1, 5}));
}

}  // namespace
}  // namespace tensorlease::test
