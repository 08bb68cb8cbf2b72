// SPDX-License-Identifier: Apache-2.0
// `Cache`, which keeps messages under keys, within a capacity in bytes.
#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "tensorlease/export.hpp"
#include "tensorlease/message.hpp"
#include "tensorlease/options.hpp"
#include "tensorlease/stats.hpp"

namespace tensorlease {

namespace detail {
class CacheState;
struct CacheAccess;
}  // namespace detail

/// The options of `Domain::cache`. An absent option takes its default in a new cache, and accepts
/// whatever an existing cache has. An option that differs from an existing cache's throws
/// `InvalidArgument`.
struct CacheOptions {
  /// The most bytes that the values, their keys and their records may take. The default is half of
  /// the domain's capacity. A cache with the default also stops growing when memory is short: it
  /// leaves free a quarter of the memory, or eight times its own size if that is less.
  std::optional<std::size_t> capacity = std::nullopt;
  /// The default is `CachePolicy::lru`.
  std::optional<CachePolicy> policy = std::nullopt;
  /// A temporary cache ends with its last handle. By default a cache lasts until it is removed.
  std::optional<bool> temporary = std::nullopt;
};

/// An integer, a string or bytes. As in Python, 1, "1" and the byte '1' are three keys. A string
/// is the same key as Python's `str` with that UTF-8.
class TENSORLEASE_API CacheKey {
 public:
  /// The most bytes in a key. A longer key throws `InvalidArgument`.
  static constexpr std::size_t max_size = 4096;

  // NOLINTBEGIN(google-explicit-constructor): converting is this type's purpose
  template <std::integral Integer>
  CacheKey(Integer number) : CacheKey(Type::integer, std::to_string(number)) {}
  CacheKey(std::string_view text) : CacheKey(Type::string, text) {}
  CacheKey(const std::string& text) : CacheKey(Type::string, text) {}
  CacheKey(const char* text) : CacheKey(Type::string, text) {}
  CacheKey(std::span<const std::byte> bytes)
      : CacheKey(Type::bytes, {reinterpret_cast<const char*>(bytes.data()), bytes.size()}) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend struct detail::CacheAccess;
  enum class Type : char { integer = 'i', string = 's', bytes = 'b' };
  CacheKey(Type type, std::string_view bytes);

  std::string encoded_;  // The type comes first. An integer is in decimal.
};

/// Messages under keys, which any number of members read and fill at once. A value outlives the
/// member that put it. Every reader gets the same memory, so treat the tensors as read-only. A
/// value stays whole and valid for whoever holds it, when it is replaced, removed or evicted.
///
/// Every call is thread-safe, and a forked child may use the handles that it inherits. The calls
/// that change a cache throw `TimeoutError` if a member is stopped while it changes the heap or a
/// cache.
class TENSORLEASE_API Cache {
 public:
  /// The most values in a cache. With that many, the cache is full whatever its capacity.
  static constexpr std::size_t max_entries = std::size_t{1} << 24;

  // A move copies, so that no handle is ever null.
  Cache(const Cache&) = default;
  Cache& operator=(const Cache&) = default;
  ~Cache() = default;

  /// Returns the key's value without copying a tensor, or nothing if the key has none.
  [[nodiscard]] std::optional<Message> get(const CacheKey& key) const;
  /// Adds or replaces a value in one step, and returns whether the value is kept. If it is not, the
  /// key is left without a value. It shares the tensors and throws as `Queue::send` does.
  bool put(const CacheKey& key, const Message& value) const;  // NOLINT(modernize-use-nodiscard)
  /// Returns the key's value. If the key has none, calls `compute`, and returns its result whether
  /// or not that is kept. Meanwhile other callers with this key wait. If `compute` throws, its
  /// process dies or its result is not kept, one of them computes next. The result is not kept if
  /// the key is put, removed or cleared while `compute` runs, and a value put then is returned.
  ///
  /// `compute` may ask for keys of this cache. A call that would wait for itself, also by way of
  /// other callers, computes at once and keeps nothing.
  ///
  /// Throws `TimeoutError`, which names the member that computes, after waiting for `timeout`.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  Message get_or_compute(const CacheKey& key, const std::function<Message()>& compute,
                         Timeout timeout = Timeout::max()) const;

  /// Returns whether the key has a value. This counts neither as a use nor as a hit or a miss.
  [[nodiscard]] bool contains(const CacheKey& key) const;
  /// Removes a key's value, and returns false if the key has none.
  bool remove(const CacheKey& key) const;  // NOLINT(modernize-use-nodiscard)
  /// Removes every value that was put before this call, one by one.
  void clear() const;

  [[nodiscard]] const std::string& name() const noexcept;
  [[nodiscard]] std::size_t capacity() const noexcept;
  [[nodiscard]] CachePolicy policy() const noexcept;
  /// Returns the number of values.
  [[nodiscard]] std::size_t size() const;
  /// Returns the counts of all members together, at a cost that does not depend on the size.
  [[nodiscard]] CacheStats stats() const;

 private:
  friend class Domain;
  friend struct detail::CacheAccess;
  explicit Cache(std::shared_ptr<detail::CacheState> state) noexcept : state_(std::move(state)) {}

  std::shared_ptr<detail::CacheState> state_;
};

}  // namespace tensorlease
