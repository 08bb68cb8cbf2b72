// SPDX-License-Identifier: Apache-2.0
// Lets a language binding wait for channels through a descriptor. This is no part of the stable
// API. channel/channel_event.hpp describes the protocol.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "tensorlease/catalog.hpp"
#include "tensorlease/ipc/address.hpp"
#include "tensorlease/queue.hpp"
#include "tensorlease/topic.hpp"

namespace tensorlease::detail {

class ChannelEvent;
class Member;

/// Says whether one kind of call on a channel would end without waiting. A watch keeps its channel
/// open, and takes no message. This class is thread-safe.
class TENSORLEASE_API Watch {
 public:
  static Watch to_receive(const Queue& queue);
  static Watch to_receive(const Subscription& subscription);
  static Watch to_send(const Queue& queue);
  static Watch to_send(const Topic& topic);
  static Watch for_subscribers(const Topic& topic, std::size_t count);
  static Watch for_entry(const Catalog& catalog, std::string_view name, std::uint64_t newer_than);

  /// Also returns true if the call would fail, so that the call itself reports why.
  [[nodiscard]] bool is_ready() const noexcept;
  /// Two watches that exist at once have the same key only if they have the same condition.
  [[nodiscard]] std::uintptr_t key() const noexcept { return key_; }
  /// Returns a number that identifies the channel's domain.
  [[nodiscard]] std::uint64_t domain_key() const noexcept;

 private:
  friend class Bell;
  Watch(const Member& member, ChannelEvent& event, const void* key,
        std::function<bool()> condition) noexcept;

  const Member* member_;
  ChannelEvent* event_;
  std::uintptr_t key_;
  std::function<bool()> condition_;  // This owns the channel's state, and so the member.
};

/// A socket that becomes readable when a watch that it was armed for may be ready. It does not keep
/// its domain alive, and a forked child does not inherit it. Only one thread may use a bell.
///
/// Nothing rings for a member's death, so arm the watches again every `check_period`.
class TENSORLEASE_API Bell : boost::noncopyable {
 public:
  static constexpr std::uint32_t max_bells = 4096;
  static constexpr Timeout check_period = std::chrono::milliseconds(250);

  /// Makes a bell for all the watches of the domain that `watch` is in. Throws `LimitError` if the
  /// domain has `max_bells`, and `DomainError` if the system refuses a socket.
  explicit Bell(const Watch& watch);
  ~Bell();

  /// Returns the descriptor to poll, or -1 if the bell or the program has closed it.
  [[nodiscard]] int fd() const noexcept;
  /// Returns true if `watch` is ready. Otherwise the bell rings at the channel's next change.
  [[nodiscard]] bool arm(const Watch& watch) const noexcept;
  /// Discards the rings so far. Arm every watch again afterwards. Returns false if the descriptor
  /// is closed.
  [[nodiscard]] bool drain() const noexcept;
  void close() noexcept;

 private:
  std::optional<Address> address_;
  Fd socket_;
  std::uint32_t number_ = 0;
};

}  // namespace tensorlease::detail
