// SPDX-License-Identifier: Apache-2.0
// The parts of a cache's calls, for a language binding that runs its own code between them. They
// are exported, but are not a stable API.
#pragma once

#include <boost/core/noncopyable.hpp>

#include <cstdint>
#include <optional>
#include <string_view>

#include "tensorlease/cache.hpp"
#include "tensorlease/core/hold_word.hpp"

namespace tensorlease::detail {

/// A claim on a key, as it was taken or seen. The owner is empty if there is no claim.
struct ClaimRef {
  std::uint32_t index = 0;
  HoldWord owner;
};

/// What a caller does about another's claim on its key.
enum class IfClaimed : std::uint8_t {
  wait,  ///< It waits, and throws `TimeoutError` at its timeout.
  /// It takes a second claim at its timeout. If the cache has no room for a value of the average
  /// size, it computes at once without a claim, because the callers would otherwise take turns.
  wait_or_compute,
};

struct TENSORLEASE_API CacheAccess {
  static CacheState& state_of(const Cache& cache) noexcept { return *cache.state_; }
  static std::string_view bytes_of(const CacheKey& key) noexcept { return key.encoded_; }
  /// Returns the key of an integer of any size, given in decimal.
  static CacheKey integer_key(std::string_view digits) { return {CacheKey::Type::integer, digits}; }
  /// Returns text such as `5`, `"cat.jpg"` or `b"\x00"`.
  static std::string describe(const CacheKey& key);
  /// Has the effect of a `put` whose value is too large to keep.
  static void reject(const Cache& cache, const CacheKey& key);
};

/// One call of `Cache::get_or_compute`. Only the thread that constructs it may use it, and the
/// cache and the key must outlive it.
class TENSORLEASE_API CacheLookup : boost::noncopyable {
 public:
  CacheLookup(const Cache& cache, const CacheKey& key) noexcept : cache_(cache), key_(key) {}
  /// Lets the next caller compute the key, if it still has no value.
  ~CacheLookup();

  /// Returns the key's value, or nothing once the caller is to compute it. Call this once.
  std::optional<Message> get_or_claim(Timeout timeout, IfClaimed if_claimed = IfClaimed::wait);
  /// Returns the most bytes that the computed value may take, to have a chance of being kept.
  [[nodiscard]] std::uint64_t room() const;
  /// Puts the computed value, unless the key has been put or removed meanwhile. Returns the value
  /// that the key then has, or nothing if it has none.
  [[nodiscard]] std::optional<Message> keep(const Message& value) const;
  /// Counts the computed value as rejected, without offering it.
  void reject() const noexcept;

 private:
  const Cache& cache_;
  const CacheKey& key_;
  ClaimRef claim_;
};

}  // namespace tensorlease::detail
