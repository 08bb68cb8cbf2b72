// SPDX-License-Identifier: Apache-2.0
// The route through a queue whose messages are taken as tasks. No kill excuses a loss here.
#pragma once

#include "stress/routes.hpp"

namespace tensorlease::cli {

class TaskRoute final : public Route {
 public:
  explicit TaskRoute(const RouteSetup& setup)
      : Route(setup, "queue \"tasks\""),
        queue_(domain_.queue("tasks", {.capacity = 5, .max_attempts = 1000})) {}

  [[nodiscard]] std::size_t weight() const override { return 2; }

  bool send(RouteUser& user, const CheckedTensors& tensors) override {
    const std::uint64_t id = storm_.deliveries.begin_send(index_);
    const bool accepted = queue_.send(pack(id, tensors, pick_padding(user)), pick_wait(user));
    storm_.deliveries.note_sent(id, accepted);
    return accepted;
  }

  std::optional<CheckedTensors> receive(RouteUser& user) override {
    const bool is_supervisor = user.worker == StressOptions::max_workers;
    std::optional<Task> task = queue_.take(pick_wait(user));
    if (!task || (!is_supervisor && user.random.one_in(16))) return std::nullopt;
    // A taker may have died between recording its task and finishing it, so only a first attempt
    // can be a duplicate.
    const std::optional<std::uint64_t> id = id_of(task->message());
    if (!id || !storm_.deliveries.note_received(*id, index_, task->attempt() > 1)) {
      ++shared_.corrupt;
    }
    task->finish();
    return unpack(task->message(), shared_.corrupt);
  }

  void remove() override { domain_.remove_queue(queue_.name()); }

 private:
  Queue queue_;
};

}  // namespace tensorlease::cli
