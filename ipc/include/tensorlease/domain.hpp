// SPDX-License-Identifier: Apache-2.0
// `Domain`, through which a process allocates shared tensors and opens channels.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "tensorlease/cache.hpp"
#include "tensorlease/catalog.hpp"
#include "tensorlease/dtype.hpp"
#include "tensorlease/export.hpp"
#include "tensorlease/options.hpp"
#include "tensorlease/queue.hpp"
#include "tensorlease/stats.hpp"
#include "tensorlease/storage.hpp"
#include "tensorlease/tensor.hpp"
#include "tensorlease/ticket.hpp"
#include "tensorlease/topic.hpp"

namespace tensorlease {

namespace detail {
class DomainState;
}

/// The processes of one user that share one registry and one heap.
///
/// A process is a member for as long as it has a handle to the domain or to anything in the domain.
/// The domain lasts as long as it has a member. Every call is thread-safe. A forked child is a
/// member from the start and may use what it inherits, but it admits newcomers only once it has
/// opened the domain itself.
class TENSORLEASE_API Domain {
 public:
  /// Joins the domain of that name, or creates the domain. A name has 1 to 80 bytes. A name with a
  /// '/' is the path of a socket file, of up to 107 bytes, for containers that share a volume.
  /// Throws `InvalidArgument`, `DomainError`, `LimitError`, `OutOfMemory`, or `TimeoutError` if the
  /// domain's members do not answer.
  [[nodiscard]] static Domain open(std::string_view name, const DomainOptions& options = {});
  /// Opens the domain named in `TENSORLEASE_DOMAIN`, or else a domain with a random name. This
  /// process then stays a member until it exits.
  [[nodiscard]] static Domain open_default();
  /// Joins a domain as `open` does, but throws `DomainError` if the domain does not exist.
  [[nodiscard]] static Domain join(std::string_view name, Timeout timeout = default_timeout);
  /// Returns the domain that `storage` is in. Throws `InvalidArgument` for a null handle.
  [[nodiscard]] static Domain of(const Storage& storage);

  // A move copies, so that no handle is ever null.
  Domain(const Domain&) = default;
  Domain& operator=(const Domain&) = default;
  ~Domain() = default;

  /// Returns the name that another process passes to `open` or `join`. A path is made absolute.
  [[nodiscard]] const std::string& name() const noexcept;

  /// Allocates uninitialised bytes, which are already backed by memory. This call, `empty`, `zeros`
  /// and `copy` throw `OutOfMemory` or `LimitError` instead of waiting for others to release
  /// memory.
  [[nodiscard]] Storage allocate(std::size_t size) const;
  [[nodiscard]] Tensor empty(Dims shape, DType dtype) const;
  [[nodiscard]] Tensor zeros(Dims shape, DType dtype) const;
  /// Returns a contiguous copy of the elements at `data`, whose strides default to row-major.
  [[nodiscard]] Tensor copy(const void* data, Dims shape, DType dtype, Dims strides = {}) const;
  /// Returns a contiguous copy of a host tensor of this or another domain.
  [[nodiscard]] Tensor copy(const Tensor& tensor) const;

  /// Opens or creates a queue. The name of a queue, topic, cache or scope has 1 to 200 bytes.
  [[nodiscard]] Queue queue(std::string_view name, const QueueOptions& options = {}) const;
  /// Opens a queue, or returns nothing if the queue does not exist.
  [[nodiscard]] std::optional<Queue> find_queue(std::string_view name) const;
  /// Frees a queue's name at once. The queue and its messages end with the last handle to the
  /// queue. Returns false if there is no such queue.
  bool remove_queue(std::string_view name) const;  // NOLINT(modernize-use-nodiscard)

  /// These three calls do the same for topics. A topic and a queue may have the same name.
  [[nodiscard]] Topic topic(std::string_view name, const TopicOptions& options = {}) const;
  [[nodiscard]] std::optional<Topic> find_topic(std::string_view name) const;
  bool remove_topic(std::string_view name) const;  // NOLINT(modernize-use-nodiscard)

  /// These three calls do the same for caches.
  [[nodiscard]] Cache cache(std::string_view name, const CacheOptions& options = {}) const;
  [[nodiscard]] std::optional<Cache> find_cache(std::string_view name) const;
  bool remove_cache(std::string_view name) const;  // NOLINT(modernize-use-nodiscard)

  /// Returns a handle to the domain's catalog.
  [[nodiscard]] Catalog catalog() const;

  /// Opens or creates a scope.
  [[nodiscard]] Scope scope(std::string_view name) const;
  /// Returns a ticket: a few bytes that hold `tensor` until some process passes them to `redeem`,
  /// or the domain ends.
  [[nodiscard]] std::string ticket(const Tensor& tensor) const;
  /// Returns a ticket that is revoked when `scope` ends.
  [[nodiscard]] std::string ticket(const Tensor& tensor, const Scope& scope) const;

  /// Backs `bytes` of free heap with memory now, in one piece, so that any member's next
  /// allocations need no new pages. That memory stays with the domain, however long it is idle,
  /// until `trim` or a shortage of memory. It counts in `committed_bytes`, and is not held. Throws
  /// `OutOfMemory` if the capacity, /dev/shm, the cgroup or the machine has no room.
  void reserve(std::size_t bytes) const;
  /// Gives the memory that nobody holds back to the machine at once, ends every reservation, and
  /// returns the number of bytes. Without this call, memory that is not reserved goes back after 4
  /// idle seconds, or after up to 10 minutes once the domain has needed it again after a pause.
  /// The call first unpins the idle memory that this process has pinned, which waits for the GPU.
  std::size_t trim() const;  // NOLINT(modernize-use-nodiscard)
  [[nodiscard]] Stats stats() const;
  /// Waits until no member, message, catalog entry, cached value or ticket holds a storage, and
  /// throws `LeakError` if a storage is still held after `timeout`. This call is meant for tests.
  /// Open queues, topics, caches and scopes do not count as leaks.
  void check_no_leaks(Timeout timeout = std::chrono::seconds(1)) const;

  friend bool operator==(const Domain&, const Domain&) noexcept = default;

 private:
  friend class detail::DomainState;
  explicit Domain(std::shared_ptr<detail::DomainState> state) noexcept : state_(std::move(state)) {}

  std::shared_ptr<detail::DomainState> state_;
};

}  // namespace tensorlease
