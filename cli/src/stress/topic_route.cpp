// SPDX-License-Identifier: Apache-2.0
// Each worker that reads a topic has one subscription, which it replaces now and then. The
// supervisor has one to the waiting topic throughout, so there the ledger excuses no loss.
#include <mutex>

#include "stress/routes.hpp"

namespace tensorlease::cli {

namespace {

using detail::cat;

constexpr std::size_t waiting_capacity = 24;
constexpr int sender_shift = 32;  // the sending thread's number lies above the ledger's id

class TopicRoute final : public Route {
 public:
  TopicRoute(Storm& storm, const Domain& domain, std::size_t index, const char* name,
             TopicPolicy policy)
      : Route(storm, domain, index, cat("topic ", detail::quote(name))),
        waits_(policy == TopicPolicy::wait),
        topic_(domain.topic(name, {.policy = policy, .capacity = waits_ ? waiting_capacity : 1})) {}

  [[nodiscard]] bool is_fed_by(Role role) const override { return role == Role::producer; }

  bool send(Actor& actor, const Cargo& cargo) override {
    const std::uint64_t id = storm_.ledger.open(index_);
    const std::uint64_t label = actor.number << sender_shift | id;
    const bool accepted = topic_.send(pack(label, cargo, pick_padding(actor)), pick_wait(actor));
    if (waits_) storm_.ledger.note_sent(id, accepted);
    if (!waits_ && accepted) storm_.board->has_latest = true;
    return accepted;
  }

  std::optional<Cargo> receive(Actor& actor) override {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return std::nullopt;
    if (!subscription_ || (!is_witness_ && actor.random.one_in(64))) subscribe();
    const std::optional<Message> message = take(pick_wait(actor));
    lock.unlock();
    if (!message) return std::nullopt;
    return unpack(*message, storm_.board->corrupt);
  }

  void maintain() override {
    if (!waits_) return;
    if (!subscription_) subscribe();
    is_witness_ = true;
    for (std::size_t count = 0; count < waiting_capacity && take(Timeout{0}); ++count) {
    }
  }

  void let_go() override {
    // If this fails, the route is wedged, and what it keeps counts as leaked.
    if (!waits_) static_cast<void>(topic_.try_send({}));
  }

  void remove() override { domain_.remove_topic(topic_.name()); }

 private:
  void subscribe() {
    const bool had_latest = !waits_ && storm_.board->has_latest;
    subscription_.reset();
    sequence_.emplace(storm_.thread_count(), waits_ ? &storm_.board->successors : nullptr);
    subscription_ = topic_.subscribe();
    if (had_latest && subscription_->size() == 0) {
      storm_.blame(storm_.board->vanished, cat(name(), " has nothing for a new subscriber"));
    }
  }

  std::optional<Message> take(Timeout wait) {
    std::optional<Message> message = subscription_.value().receive(wait);
    if (!message) return std::nullopt;
    ++storm_.board->topic_deliveries;
    const std::optional<std::uint64_t> label = id_of(*message);
    const auto id = static_cast<std::uint32_t>(label.value_or(0));
    Ledger& ledger = storm_.ledger;
    if (!label ||
        !(is_witness_ ? ledger.note_received(id, index_) : ledger.note_read(id, index_))) {
      ++storm_.board->corrupt;
    } else if (!sequence_.value().add(*label >> sender_shift, id)) {
      storm_.blame(storm_.board->disordered, cat("message ", id, " came out of turn on ", name()));
    }
    return message;
  }

  const bool waits_;
  Topic topic_;
  std::mutex mutex_;  // a worker's threads take turns, so that what they see has one order
  std::optional<Subscription> subscription_;
  std::optional<Sequence> sequence_;
  bool is_witness_ = false;
};

}  // namespace

std::unique_ptr<Route> open_topic_route(Storm& storm, const Domain& domain, std::size_t index,
                                        TopicPolicy policy) {
  const char* name = policy == TopicPolicy::wait ? "waiting" : "latest";
  return std::make_unique<TopicRoute>(storm, domain, index, name, policy);
}

}  // namespace tensorlease::cli
