// SPDX-License-Identifier: Apache-2.0
// The route through a cache that is too small for its keys. Senders put, replace, remove and clear.
// Receivers read, and compete to compute a few keys that are often missing.
//
// A value's label names its key and its id in the delivery table, so a reader notices the value of
// another key, and one that was replaced or removed before the read began.
#pragma once

#include "stress/routes.hpp"
#include "tensorlease/cache.hpp"

namespace tensorlease::cli {

class CacheRoute final : public Route {
 public:
  CacheRoute(const RouteSetup& setup, const char* name, CachePolicy policy);

  /// Returns the key with this index. Each number gives an integer, a string and bytes that are
  /// spelt alike, and a long string that differs from the other long ones only near its end.
  static CacheKey key_at(std::size_t index);

  [[nodiscard]] std::size_t weight() const override { return evicts_ ? 2 : 1; }

  bool send(RouteUser& user, const CheckedTensors& tensors) override;
  std::optional<CheckedTensors> receive(RouteUser& user) override;

  /// Checks the counters against the contents, computes every key, and clears the cache.
  void drain(RouteUser& user) override;
  void remove() override { domain_.remove_cache(cache_.name()); }

  // The next four calls take a key's index, and check and record what the cache does.

  bool put(RouteUser& user, std::size_t key, const CheckedTensors& tensors);
  void remove(RouteUser& user, std::size_t key);
  std::optional<Message> get(RouteUser& user, std::size_t key);
  /// Returns nothing if the function throws, as it does on purpose now and then, or if the wait
  /// ends. A patient call waits until anyone begins to compute the key, or throws `TimeoutError`.
  std::optional<Message> get_or_compute(RouteUser& user, std::size_t key, bool is_patient);

 private:
  void clear(RouteUser& user);
  Message compute(RouteUser& user, std::size_t key);
  void check_value(std::size_t key, const Message& value, std::uint64_t outdated);
  [[nodiscard]] Activity activity_of_storing(const Message& value) const;
  void check_lookups(const CacheStats& stats) const;

  const bool evicts_;
  const std::uint64_t capacity_;
  const detail::HoldWord self_;
  Cache cache_;
  CacheLedger& ledger_;
};

}  // namespace tensorlease::cli
