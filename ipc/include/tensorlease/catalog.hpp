// SPDX-License-Identifier: Apache-2.0
// `Catalog`, which keeps messages under names.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorlease/export.hpp"
#include "tensorlease/message.hpp"
#include "tensorlease/options.hpp"

namespace tensorlease {

namespace detail {
class CatalogState;
class Watch;
}  // namespace detail

/// A domain's messages kept under names, such as a model's weights. An entry outlives its
/// publisher, until the entry is replaced or removed or the domain ends.
///
/// Every call is thread-safe, and a forked child may use the handles that it inherits. A name has 1
/// to 200 bytes; any other name throws `InvalidArgument`. Keep the handle: it remembers the names
/// that it used last, and reads their entries without a lock between processes.
class TENSORLEASE_API Catalog {
 public:
  struct Entry {
    /// The version is above 0. It rises by one with each replacement, and never repeats for a name,
    /// even if the name was removed in between.
    std::uint64_t version = 0;
    /// The message stays whole and valid when the entry is replaced or removed. Every reader gets
    /// the same memory, so treat the tensors as read-only.
    Message message;
  };

  // A move copies, so that no handle is ever null.
  Catalog(const Catalog&) = default;
  Catalog& operator=(const Catalog&) = default;
  ~Catalog() = default;

  /// Adds or replaces an entry in one step, and returns its version. It shares the tensors and
  /// throws as `Queue::send` does. It also throws `TimeoutError` if another publisher of that name
  /// is stopped halfway.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  std::uint64_t publish(std::string_view name, const Message& message) const;

  /// Returns the current entry, or nothing if the name has none.
  [[nodiscard]] std::optional<Entry> get(std::string_view name) const;
  /// Returns the current entry once its version is above `newer_than`, or nothing after `timeout`.
  /// The name need not exist yet.
  [[nodiscard]] std::optional<Entry> wait(std::string_view name, std::uint64_t newer_than = 0,
                                          Timeout timeout = Timeout::max()) const;
  /// Returns the current version, or 0 if there is no such entry.
  [[nodiscard]] std::uint64_t version(std::string_view name) const;
  /// Returns the names of all entries, sorted.
  [[nodiscard]] std::vector<std::string> names() const;

  /// Removes an entry. Returns false if there is no such entry, and throws `TimeoutError` as
  /// `publish` does.
  bool remove(std::string_view name) const;  // NOLINT(modernize-use-nodiscard)

 private:
  friend class Domain;
  friend class detail::Watch;
  explicit Catalog(std::shared_ptr<detail::CatalogState> state) noexcept
      : state_(std::move(state)) {}

  std::shared_ptr<detail::CatalogState> state_;
};

}  // namespace tensorlease
