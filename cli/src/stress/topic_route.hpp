// SPDX-License-Identifier: Apache-2.0
// The route through a topic. Each worker that reads the topic has one subscription, which it
// replaces now and then. The supervisor subscribes to the waiting topic throughout, so no message
// of that topic may be lost.
#pragma once

#include <mutex>

#include "stress/routes.hpp"

namespace tensorlease::cli {

class TopicRoute final : public Route {
 public:
  TopicRoute(const RouteSetup& setup, const char* name, TopicPolicy policy)
      : Route(setup, cat("topic ", detail::quote(name))),
        waits_(policy == TopicPolicy::wait),
        topic_(domain_.topic(name, {.policy = policy, .capacity = waits_ ? waiting_capacity : 1})) {
  }

  [[nodiscard]] bool is_sender(Role role) const override { return role == Role::producer; }

  bool send(RouteUser& user, const CheckedTensors& tensors) override {
    const std::uint64_t id = storm_.deliveries.begin_send(index_);
    const std::uint64_t label = user.number << sender_shift | id;
    const bool accepted = topic_.send(pack(label, tensors, pick_padding(user)), pick_wait(user));
    if (waits_) storm_.deliveries.note_sent(id, accepted);
    if (!waits_ && accepted) shared_.has_latest = true;
    return accepted;
  }

  std::optional<CheckedTensors> receive(RouteUser& user) override {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return std::nullopt;
    if (!subscription_ || (!is_supervisor_ && user.random.one_in(64))) subscribe();
    const std::optional<Message> message = take(pick_wait(user));
    lock.unlock();
    if (!message) return std::nullopt;
    return unpack(*message, shared_.corrupt);
  }

  void maintain() override {
    if (!waits_) return;
    if (!subscription_) subscribe();
    is_supervisor_ = true;
    for (std::size_t count = 0; count < waiting_capacity && take(Timeout{0}); ++count) {
    }
  }

  void release_retained() override {
    // An empty message replaces the latest. If the send fails, the route is wedged, and the message
    // that it keeps counts as leaked.
    if (!waits_) static_cast<void>(topic_.try_send({}));
  }

  void remove() override { domain_.remove_topic(topic_.name()); }

 private:
  static constexpr std::size_t waiting_capacity = 24;
  // A message's label has the sending thread's number above its id in the delivery table.
  static constexpr int sender_shift = 32;

  void subscribe() {
    const bool had_latest = !waits_ && shared_.has_latest;
    subscription_.reset();
    order_.emplace(storm_.thread_count(), waits_ ? &shared_.successors : nullptr);
    subscription_ = topic_.subscribe();
    if (had_latest && subscription_->size() == 0) {
      storm_.fail(shared_.missing, name(), " has nothing for a new subscriber");
    }
  }

  std::optional<Message> take(Timeout wait) {
    std::optional<Message> message = subscription_.value().receive(wait);
    if (!message) return std::nullopt;
    ++shared_.topic_deliveries;
    const std::optional<std::uint64_t> label = id_of(*message);
    const auto id = static_cast<std::uint32_t>(label.value_or(0));
    DeliveryTable& deliveries = storm_.deliveries;
    if (!label || !(is_supervisor_ ? deliveries.note_received(id, index_)
                                   : deliveries.note_read(id, index_))) {
      ++shared_.corrupt;
    } else if (!order_.value().add(*label >> sender_shift, id)) {
      storm_.fail(shared_.disordered, "message ", id, " came out of turn on ", name());
    }
    return message;
  }

  const bool waits_;
  Topic topic_;
  std::mutex mutex_;  // A worker's threads take turns, so that their receives have one order.
  std::optional<Subscription> subscription_;
  std::optional<OrderChecker> order_;
  bool is_supervisor_ = false;
};

}  // namespace tensorlease::cli
