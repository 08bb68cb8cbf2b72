// SPDX-License-Identifier: Apache-2.0
// The state behind a `Queue` handle.
#pragma once

#include <optional>
#include <string>

#include "channel/stream_end.hpp"
#include "channel/waiter.hpp"
#include "message/returned_messages.hpp"
#include "queue/ring.hpp"
#include "tensorlease/core/named_object.hpp"
#include "tensorlease/queue.hpp"

namespace tensorlease::detail {

/// Opens or creates a queue's named object, and checks `options` against the queue.
OpenObject open_queue(Member& member, std::string_view name, const QueueOptions& options);

/// The state that this process's handles to one queue share. It adds waiting and the end of the
/// stream to the steps of `Ring`. This class is thread-safe.
class QueueState : boost::noncopyable {
 public:
  QueueState(Member& member, OpenObject object);
  ~QueueState() { send_again(); }

  bool send(const Message& message, Timeout timeout);
  std::optional<Message> receive(Timeout timeout);
  bool ended();
  /// These two calls return whether a receive, or a send, would end without waiting.
  bool can_receive();
  bool can_send();
  /// These two calls do the work of `Redelivery`.
  void give_back(Message message);
  void send_again() noexcept;

  [[nodiscard]] const Member& member() const noexcept { return member_; }
  [[nodiscard]] QueueBody& body() const noexcept { return ring_.body(); }
  [[nodiscard]] StreamEnd& end() noexcept { return end_; }
  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] QueueStats stats() const noexcept { return ring_.stats(); }
  [[nodiscard]] std::size_t size() const noexcept { return stats().depth + returned_.size(); }

 private:
  /// Puts a message in a cell. Returns false if there is no room before the `CallDeadline`.
  bool place(const Context& context, OutgoingMessage& outgoing);
  [[nodiscard]] std::span<SharedWord> senders() const noexcept;

  Member& member_;
  Storage control_storage_;  // This handle also keeps the member alive.
  Ring ring_;
  StreamEnd end_;
  std::string name_;
  Waiter waiter_;
  ReturnedMessages returned_{member_};
};

}  // namespace tensorlease::detail
