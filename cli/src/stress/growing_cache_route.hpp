// SPDX-License-Identifier: Apache-2.0
// The route through caches that never fill up. A cache's tables grow only while it is young, so the
// supervisor keeps replacing the cache with an empty one. Odd keys are put and removed. Even keys
// are only put and replaced, so every read must find one that has been put.
#pragma once

#include "stress/cache_audit.hpp"
#include "stress/routes.hpp"

namespace tensorlease::cli {

class GrowingCacheRoute final : public Route {
 public:
  explicit GrowingCacheRoute(const RouteSetup& setup) : Route(setup, "the growing caches") {}

  static std::string name_of(std::uint64_t generation) { return cat("growing-", generation); }

  [[nodiscard]] std::size_t weight() const override { return 1; }

  bool send(RouteUser& user, const CheckedTensors& /*tensors*/) override {
    const std::uint64_t generation = ledger_.generation;
    const std::optional<Cache> cache = domain_.find_cache(name_of(generation));
    if (!cache) return false;
    for (int count = 0; count < burst; ++count) {
      const std::size_t key = user.random.below(GrowingCacheLedger::key_count);
      if (key % 2 == 1 && user.random.one_in(2)) {
        during(user, Activity::removing, [&] { cache->remove(key); });
        continue;
      }
      const std::uint64_t label = label_of(key, storm_.deliveries.begin_send(index_));
      const Message value = pack(label, {}, user.random.spread(1, 64));
      if (!during(user, Activity::filling, [&] { return cache->put(key, value); })) {
        storm_.fail(shared_.missing, "cache ", cache->name(), " had room, but refused key ", key);
      }
      detail::raise_to(ledger_.stored.at(key), generation);
      ++ledger_.puts;
    }
    return true;
  }

  /// The values have no tensors, so this checks some of them and returns nothing.
  std::optional<CheckedTensors> receive(RouteUser& user) override {
    const std::uint64_t generation = ledger_.generation;
    const std::optional<Cache> cache = domain_.find_cache(name_of(generation));
    for (int count = 0; cache && count < burst; ++count) {
      get(user, *cache, generation, user.random.below(GrowingCacheLedger::key_count));
    }
    return std::nullopt;
  }

  void maintain() override {
    const std::uint64_t old = ledger_.generation;
    if (old != 0 && ledger_.puts < GrowingCacheLedger::key_count) return;
    static_cast<void>(domain_.cache(name_of(old + 1), {.capacity = ample_capacity}));
    ledger_.generation = old + 1;
    ledger_.puts = 0;
    domain_.remove_cache(name_of(old));
  }

  void drain(RouteUser& user) override {
    const Cache cache = domain_.cache(name_of(ledger_.generation));
    std::vector<Message> values;
    for (std::size_t key = 0; key < GrowingCacheLedger::key_count; ++key) {
      if (auto value = get(user, cache, ledger_.generation, key)) values.push_back(*value);
    }
    if (check_contents(storm_, cache.stats(), values)) clear_and_check(storm_, cache);
  }

  void remove() override { domain_.remove_cache(name_of(ledger_.generation)); }

 private:
  static constexpr int burst = 4;
  static constexpr std::size_t ample_capacity = GrowingCacheLedger::key_count << 10;

  std::optional<Message> get(RouteUser& user, const Cache& cache, std::uint64_t generation,
                             std::size_t key) {
    const bool must_hit = key % 2 == 0 && ledger_.stored.at(key) == generation;
    std::optional<Message> value = during(user, Activity::reading, [&] { return cache.get(key); });
    if (value) {
      check_hit(storm_, index_, cache, key, *value);
    } else if (must_hit) {
      storm_.fail(shared_.missing, "cache ", cache.name(), " has lost key ", key);
    }
    return value;
  }

  GrowingCacheLedger& ledger_ = shared_.growing_cache;
};

}  // namespace tensorlease::cli
