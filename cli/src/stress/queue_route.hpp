// SPDX-License-Identifier: Apache-2.0
// The route through a queue, which workers of one role send to and workers of later roles receive
// from.
#pragma once

#include <poll.h>

#include "stress/routes.hpp"
#include "tensorlease/ipc/watch.hpp"

namespace tensorlease::cli {

class QueueRoute final : public Route {
 public:
  QueueRoute(const RouteSetup& setup, const char* name, std::size_t capacity, Role sender)
      : Route(setup, cat("queue ", detail::quote(name))),
        queue_(domain_.queue(name, {.capacity = capacity})),
        sender_(sender) {}

  [[nodiscard]] bool is_sender(Role role) const override { return role == sender_; }
  [[nodiscard]] bool is_receiver(Role role) const override { return role > sender_; }

  bool send(RouteUser& user, const CheckedTensors& tensors) override {
    constexpr std::size_t max_backlog = 200;
    if (queue_.size() > max_backlog) return false;
    const std::uint64_t id = storm_.deliveries.begin_send(index_);
    const bool accepted = queue_.send(pack(id, tensors, pick_padding(user)), pick_wait(user));
    storm_.deliveries.note_sent(id, accepted);
    return accepted;
  }

  std::optional<CheckedTensors> receive(RouteUser& user) override {
    if (user.random.one_in(32)) wait_on_bell(user);
    user.thread.receiving = static_cast<std::uint8_t>(index_ + 1);
    const std::optional<Message> message = queue_.receive(pick_wait(user));
    if (message) {
      const std::optional<std::uint64_t> id = id_of(*message);
      if (!id || !storm_.deliveries.note_received(*id, index_)) ++shared_.corrupt;
    }
    user.thread.receiving = user.thread.taking = 0;
    if (!message) return std::nullopt;
    return unpack(*message, shared_.corrupt);
  }

  void remove() override { domain_.remove_queue(queue_.name()); }

 private:
  // Waits as an event loop does, so that senders are also killed while they ring.
  void wait_on_bell(const RouteUser& user) const {
    const detail::Watch watch = detail::Watch::to_receive(queue_);
    const detail::Bell bell(watch);
    if (!bell.arm(watch)) detail::sleep_on_descriptor(bell.fd(), POLLIN, user.longest_wait);
  }

  Queue queue_;
  Role sender_;
};

}  // namespace tensorlease::cli
