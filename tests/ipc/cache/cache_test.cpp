// SPDX-License-Identifier: Apache-2.0
// Tests a cache's keys, values, capacity, policies and lifetime.
#include <atomic>
#include <map>
#include <random>
#include <thread>

#include "support/cgroup.hpp"
#include "support/in_domain.hpp"

namespace tensorlease::test {
namespace {

constexpr std::size_t value_size = 64 * kib;

struct Caches : InSmallDomain {
  // Returns a cache with room for `count` values of `value_size`.
  [[nodiscard]] Cache with_room_for(std::size_t count,
                                    CachePolicy policy = CachePolicy::lru) const {
    return domain.cache("c", {count * value_size + value_size / 2, policy});
  }
  [[nodiscard]] Message value(int byte, std::size_t size = value_size) const {
    return {{"t", filled(domain, size, static_cast<std::uint8_t>(byte))}};
  }
  static std::vector<int> keys_below(int end, const Cache& cache) {
    std::vector<int> keys;
    for (int key = 0; key < end; ++key) {
      if (cache.contains(key)) keys.push_back(key);
    }
    return keys;
  }
};

TEST_F(Caches, PutGetAndRemove) {
  const Cache cache = domain.cache("c", {.capacity = mib});
  EXPECT_FALSE(cache.get(1));
  const Message first = numbered(domain, 10);
  EXPECT_TRUE(cache.put(1, first));
  EXPECT_EQ(cache.get(1).value().at("n").data(), first.at("n").data());
  EXPECT_TRUE(cache.put(1, numbered(domain, 20)));
  EXPECT_TRUE(cache.put(2, {}));
  EXPECT_EQ(number_of(domain.cache("c").get(1).value()), 20);
  EXPECT_EQ(cache.get(2).value().size(), 0U);
  EXPECT_TRUE(cache.contains(2) && !cache.contains(3));

  for (const CacheStats& stats : {cache.stats(), domain.stats().caches.at(0)}) {
    EXPECT_EQ(std::tie(stats.name, stats.capacity, stats.entries, stats.hits, stats.misses),
              std::tuple("c", mib, 2U, 3U, 1U));
    EXPECT_EQ(stats.held, (Usage{1, 8}));
    EXPECT_EQ(stats.hit_rate(), 0.75);
  }
  EXPECT_ERROR(domain.check_no_leaks(0s), LeakError, "cache \"c\" holds 8 B");
  EXPECT_TRUE(cache.remove(1));
  EXPECT_FALSE(cache.remove(1));
  EXPECT_EQ(cache.size(), 1U);
  cache.clear();
  EXPECT_EQ(std::tuple(cache.size(), cache.stats().bytes), std::tuple(0U, 0U));
}

TEST_F(Caches, TellKeysApartByTypeAndEveryByte) {
  const Cache cache = domain.cache("c");
  const std::string longest(CacheKey::max_size, 'k');
  const std::array one{std::byte{'1'}};
  const std::vector<CacheKey> keys{1,
                                   "1",
                                   std::span<const std::byte>(one),
                                   -1,
                                   UINT64_MAX,
                                   "",
                                   std::string(1, '\0'),
                                   longest,
                                   longest.substr(1) + "l"};
  for (std::size_t at = 0; at < keys.size(); ++at) cache.put(keys[at], {{}, std::to_string(at)});
  for (std::size_t at = 0; at < keys.size(); ++at) {
    EXPECT_EQ(cache.get(keys[at]).value().payload(), std::to_string(at));
  }
  EXPECT_EQ(cache.get(std::uint8_t{1}).value().payload(), "0");
  EXPECT_ERROR(cache.get(longest + "k"), InvalidArgument, "4097 bytes", "limit is 4096");
}

TEST_F(Caches, RefuseOptionsThatDifferAndValuesOfOtherDomains) {
  const Cache cache = domain.cache("c", {mib, CachePolicy::keep});
  EXPECT_EQ(std::tuple(domain.cache("c").capacity(), domain.cache("c").policy()),
            std::tuple(mib, CachePolicy::keep));
  EXPECT_ERROR(domain.cache("c", {.capacity = 1}), InvalidArgument, "cache \"c\"",
               "1048576, not 1");
  EXPECT_ERROR(domain.cache("c", {.policy = CachePolicy::lru}), InvalidArgument, "keep, not lru");
  EXPECT_ERROR(domain.cache("c", {.temporary = true}), InvalidArgument, "not temporary");
  EXPECT_ERROR(domain.cache("d", {.capacity = SIZE_MAX}), InvalidArgument, "limit is 32");

  cache.put("\x1b[2J", numbered(domain, 1));
  EXPECT_ERROR(cache.put("\x1b[2J", numbered(Domain::open(unique_name()), 2)), InvalidArgument,
               R"(cannot put key "\x1b[2J" of cache "c")", "another domain");
  EXPECT_EQ(number_of(cache.get("\x1b[2J").value()), 1);
}

TEST_F(Caches, EvictWhatWasLeastRecentlyUsed) {
  const Cache cache = with_room_for(4);
  for (const int key : {0, 1, 2, 3}) cache.put(key, value(key));
  for (const int key : {3, 2, 0, 1}) EXPECT_TRUE(cache.get(key));
  cache.put(4, value(4));
  EXPECT_EQ(keys_below(9, cache), (std::vector{0, 1, 2, 4}));
  // A value that grows makes room among the others, although it is the oldest itself.
  cache.put(2, value(2, 3 * value_size));
  EXPECT_EQ(keys_below(9, cache), (std::vector{2, 4}));
  EXPECT_EQ(cache.stats().evictions, 3U);
}

TEST_F(Caches, KeepTheirHotKeysWhileOthersPassThrough) {
  const Cache cache = domain.cache("c", {.capacity = 40 * kib});
  for (int key = 0; key < 100; ++key) cache.put(key, {});
  for (int cold = 100; cold < 5000; ++cold) {
    ASSERT_TRUE(cache.get(cold % 100)) << cold;
    cache.put(cold, {});
  }
  EXPECT_GT(cache.stats().evictions, 4000U);
}

TEST_F(Caches, KeepWhatTheyHaveUnderThatPolicy) {
  const Cache cache = with_room_for(3, CachePolicy::keep);
  for (int key = 0; key < 6; ++key) EXPECT_EQ(cache.put(key, value(key)), key < 3);
  EXPECT_TRUE(cache.put(0, value(7)));
  EXPECT_TRUE(is_filled(cache.get(0).value().at("t"), 7));
  // The old value must not be served after a put, even if the new one has no room.
  EXPECT_FALSE(cache.put(1, value(8, 2 * value_size)));
  EXPECT_EQ(keys_below(6, cache), (std::vector{0, 2}));
  EXPECT_EQ(std::tuple(cache.stats().rejections, cache.stats().evictions), std::tuple(4U, 0U));
}

TEST_F(Caches, ReturnAValueLargerThanTheCapacityAndEvictNothingForIt) {
  const Cache cache = with_room_for(2);
  cache.put(0, value(0));
  const Message large = cache.get_or_compute(1, [this] { return value(9, 3 * value_size); });
  EXPECT_TRUE(is_filled(large.at("t"), 9));
  EXPECT_EQ(keys_below(2, cache), std::vector{0});
}

TEST_F(Caches, CountAStorageOnceHoweverManyValuesViewIt) {
  const Cache cache = with_room_for(2);
  const Tensor rows = filled(domain, 2 * value_size, 1).reshape({64, 2048});
  for (int row = 0; row < 64; ++row) EXPECT_TRUE(cache.put(row, {{"t", rows.select(0, row)}}));
  EXPECT_TRUE(cache.put(0, {{"a", rows.select(0, 1)}, {"b", rows.select(0, 2)}}));
  EXPECT_EQ(std::tuple(cache.size(), cache.stats().held),
            std::tuple(64U, Usage{1, 2 * value_size}));
  // The storage's room comes free only with the last of its views.
  EXPECT_TRUE(cache.put(64, value(2)));
  EXPECT_EQ(std::tuple(cache.size(), cache.stats().held), std::tuple(1U, Usage{1, value_size}));
}

TEST_F(Caches, LetAHolderKeepAnEvictedValue) {
  const Cache cache = domain.cache("c", {.capacity = most + 4 * kib});
  cache.put(0, value(7, most));
  std::optional<Message> kept = cache.get(0);
  cache.put(1, value(1));
  EXPECT_FALSE(cache.contains(0));
  scribble(domain);
  EXPECT_TRUE(is_filled(kept.value().at("t"), 7));
  kept.reset();
  EXPECT_TRUE(fits(domain, most));
}

TEST_F(Caches, OutliveAKilledFillerUntilTheyAreRemoved) {
  const auto fill = [](Parent& parent) {
    const Domain joined = Domain::join(parent.arg(0));
    joined.cache("c", {.capacity = 2 * most}).put("k", {{"t", filled(joined, most, 7)}});
    const Cache temporary = joined.cache("t", {.temporary = true});
    temporary.put("k", numbered(joined, 1));
    parent.post_and_linger();
  };
  auto filler = Child::exec(fill, {domain.name()});
  filler.await();
  filler.kill();
  scribble(domain);
  EXPECT_FALSE(domain.find_cache("t"));
  std::optional<Cache> cache = domain.find_cache("c");
  EXPECT_TRUE(domain.remove_cache("c"));
  EXPECT_TRUE(is_filled(cache.value().get("k").value().at("t"), 7));
  EXPECT_FALSE(domain.cache("c").contains("k"));
  cache.reset();
  domain.check_no_leaks(0s);
  EXPECT_TRUE(fits(domain, most));
}

TEST_F(Caches, AgreeWithAMapThroughGrowthAndEviction) {
  const Cache cache = domain.cache("c", {.capacity = mib});
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
  std::map<std::string, std::string> written;
  for (int step = 0; step < 20'000; ++step) {
    const std::size_t number = random() % 4000;
    const std::string key = std::to_string(number) + std::string(number % 70, 'k');
    if (random() % 8 == 0) {
      cache.remove(key);
      written.erase(key);
    } else if (random() % 2 == 0) {
      // Some of these spill, and some have a storage.
      const std::string payload = std::to_string(step) + std::string(random() % 400, 'v');
      Message message = step % 2 == 0 ? Message() : value(step, 1 + random() % 500);
      message.set_payload(written[key] = payload);
      ASSERT_TRUE(cache.put(key, message) && cache.contains(key));
      ASSERT_LE(cache.stats().bytes, mib);
    } else if (const std::optional<Message> found = cache.get(key)) {
      ASSERT_EQ(found->payload(), written[key]);
    }
  }
  const CacheStats stats = cache.stats();
  EXPECT_TRUE(stats.evictions > 100 && stats.entries > 1024) << stats.evictions;
  EXPECT_EQ(stats.entries, std::ranges::count_if(written, [&](const auto& item) {
              return cache.contains(item.first);
            }));
  EXPECT_EQ(stats.held, domain.stats().held);
  cache.clear();
  EXPECT_EQ(cache.stats().bytes, 0U);
  domain.check_no_leaks(0s);
}

TEST_F(Caches, NeverMissAKeyThatIsOnlyReplacedWhileTheTableGrows) {
  const Cache cache = domain.cache("c");
  cache.put(-1, numbered(domain, 0));
  std::atomic<bool> done = false;
  const std::jthread reader([&] {
    for (std::int64_t last = 0; !done.load();) {
      const std::optional<Message> found = cache.get(-1);
      ASSERT_TRUE(found);
      const std::int64_t number = number_of(*found);
      ASSERT_LE(std::exchange(last, number), number);
    }
  });
  for (int key = 0; key < 5000; ++key) {
    cache.put(key, {});
    cache.put(-1, numbered(domain, key));
  }
  done.store(true);
}

TEST_F(Caches, OfTheDefaultCapacityLeaveAQuarterOfTheDomain) {
  std::vector<Cache> caches;
  for (const char* name : {"a", "b", "c"}) {
    const Cache& cache = caches.emplace_back(domain.cache(name, {.policy = CachePolicy::keep}));
    domain.trim();  // Rejected values are not free until they are collected.
    for (int key = 0; key < 200; ++key) {
      // After a pause the cache measures again, with arenas that are partly used.
      if (key < 64 && key % 8 == 0) std::this_thread::sleep_for(25ms);
      cache.put(key, value(key));
    }
  }
  EXPECT_EQ(caches[0].capacity(), small_capacity / 2);
  EXPECT_GT(caches[0].stats().bytes, small_capacity / 2 - 2 * value_size);
  EXPECT_GT(caches[1].stats().bytes, small_capacity / 4 - 6 * value_size);
  EXPECT_TRUE(fits(domain, small_capacity / 16));
  EXPECT_LE(caches[0].stats().bytes + caches[1].stats().bytes, small_capacity / 4 * 3);
  EXPECT_LE(caches[2].stats().bytes, small_capacity / 32);
}

TEST_F(UnderACgroupLimit, ACacheOfTheDefaultCapacityLeavesTheJobAQuarter) {
  run_inside([] {
    const std::string before(120 * mib, 'b');
    const Domain domain = Domain::open(unique_name());
    const Cache cache = domain.cache("c");
    for (int key = 0; key < 256; ++key) cache.put(key, {{"t", filled(domain, mib, 7)}});
    EXPECT_TRUE(cache.size() > 32 && cache.size() < 76) << cache.size();
    const std::string after(48 * mib, 'a');
    EXPECT_EQ(before.find('a'), after.find('b'));
  });
}

}  // namespace
}  // namespace tensorlease::test
