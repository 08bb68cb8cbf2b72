// SPDX-License-Identifier: Apache-2.0
// The state behind a `Cache` handle, which turns the protocol's steps into calls that retry or
// wait.
#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <string_view>

#include "cache/cache_claims.hpp"
#include "cache/cache_writer.hpp"
#include "channel/waiter.hpp"

namespace tensorlease::detail {

/// Opens or creates a cache's named object. Throws `InvalidArgument` if it exists with other
/// options.
OpenObject open_cache(Member& member, std::string_view name, const CacheOptions& options);

/// What all of a process's handles to one cache share. This class is thread-safe.
class CacheState : boost::noncopyable {
 public:
  CacheState(Member& member, OpenObject object);

  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] const CacheTable& table() const noexcept { return table_; }
  [[nodiscard]] std::size_t size() const {
    member_.check_joined();
    return table_.body.entries;
  }
  [[nodiscard]] CacheStats stats() const;

  /// Returns a key's value, and counts a hit or a miss.
  std::optional<Message> get(const HashedKey& key);
  /// Returns a key's value, and counts nothing.
  std::optional<Message> read(const HashedKey& key);
  [[nodiscard]] bool contains(const HashedKey& key) const;
  /// Returns a key's value, or else nothing once the caller is to compute it. If the result may be
  /// kept, `claim` is then set, and must go to `release`.
  std::optional<Message> get_or_claim(const HashedKey& key, Timeout timeout, IfClaimed if_claimed,
                                      ClaimRef& claim);
  void release(ClaimRef claim) const noexcept;

  /// Returns whether the value is kept. A computed value has a `claim`, which must still be
  /// current.
  bool put(const HashedKey& key, const Message& value, std::optional<ClaimRef> claim);
  void count_rejection() const noexcept;
  /// Returns the most bytes that a new key's value could take now.
  std::uint64_t room();
  bool remove(const HashedKey& key, HoldWord holder = {}) const;  // NOLINT(modernize-use-nodiscard)
  void clear() const;

 private:
  void count_lookup(bool is_hit) const noexcept;
  std::uint64_t limit();
  bool is_full();
  void add_level(const Context& context) const;

  Member& member_;
  Storage control_storage_;
  CacheTable table_;
  std::string name_;
  Waiter waiter_;
  // A cache with the default capacity may grow to this size, until the memory is measured again.
  std::atomic<std::uint64_t> ceiling_;
  RateLimiter measurements_{std::chrono::milliseconds(20)};
};

}  // namespace tensorlease::detail
