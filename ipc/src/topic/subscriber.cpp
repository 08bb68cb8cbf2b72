// SPDX-License-Identifier: Apache-2.0
#include "topic/subscriber.hpp"

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

// Keeps the seat for one call, unless the subscription was closed before it.
class Subscriber::Visit {
 public:
  explicit Visit(Subscriber& subscriber) noexcept
      : subscriber_(subscriber), seated_((subscriber.visits_.fetch_add(one_visit) & closed) == 0) {}
  ~Visit() {
    if (subscriber_.visits_.fetch_sub(one_visit) == one_visit + closed &&
        !subscriber_.has_left_.exchange(true)) {
      subscriber_.log_.leave_seat(*subscriber_.seat_);
    }
  }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;

  explicit operator bool() const noexcept { return seated_; }

 private:
  Subscriber& subscriber_;
  bool seated_;
};

Subscriber::Subscriber(std::shared_ptr<TopicState> topic)
    : topic_(std::move(topic)),
      log_(topic_->log()),
      owner_(topic_->member().context().self),
      seat_(log_.take_seat(owner_)) {
  if (seat_ != nullptr) return;
  log_.evict_the_dead();
  seat_ = log_.take_seat(owner_);
  if (seat_ == nullptr) {
    throw LimitError(cat("it has reached its limit of ", Topic::max_subscribers, " subscribers"));
  }
}

void Subscriber::check_own() const {
  if (topic_->member().self() == owner_) return;
  throw InvalidArgument(
      "this forked process inherited the subscription, which stays its parent's; subscribe again");
}

std::optional<Message> Subscriber::take(const Context& context) {
  for (Retries retries(context);; retries.count()) {
    std::uint64_t cursor = seat_->cursor.load();
    const std::optional<std::uint64_t> number = log_.next(cursor);
    if (!number) return std::nullopt;
    // Either step fails only if a newer message, or another thread, came first.
    std::optional<Message> message = log_.read(topic_->member(), context, *number);
    critical_window();
    if (!message || !seat_->cursor.compare_exchange_strong(cursor, *number + 1)) continue;
    critical_window();
    log_.release();
    return message;
  }
}

bool Subscriber::is_at_end(bool probe_senders) noexcept {
  return is_closed() || (returned_.size() == 0 && topic_->end().is_closed(probe_senders) &&
                         log_.settle(owner_) && !log_.next(seat_->cursor.load()));
}

std::optional<Message> Subscriber::receive(Timeout timeout) {
  check_own();
  const Visit visit(*this);
  if (!visit) return std::nullopt;
  Deadline deadline(timeout);
  std::optional<Message> message;
  waiter_.wait(log_.body().readable, deadline.left(), [&] {
    if (returned_.is_pending()) message = returned_.pop();
    if (message) return true;
    if (log_.next(seat_->cursor.load())) {
      message = within(topic_->member(), deadline.left(),
                       [this](const Context& context) { return take(context); });
      if (message || deadline.passed()) return true;
    }
    return is_at_end(false);
  });
  return message;
}

void Subscriber::give_back(Message message) {
  if (is_closed()) return;
  returned_.push(std::move(message));
  log_.body().readable.notify_all();
}

void Subscriber::close() noexcept {
  while (returned_.pop()) {
  }
  if (topic_->member().self() != owner_) return;
  const Visit visit(*this);
  // Wakes this subscription's other threads, if any are in a call.
  if (visits_.fetch_or(closed) > one_visit + closed) log_.body().readable.notify_all();
}

bool Subscriber::ended() {
  check_own();
  const Visit visit(*this);
  return !visit || is_at_end(true);
}

std::size_t Subscriber::unread() {
  check_own();
  const Visit visit(*this);
  return visit ? log_.unread(seat_->cursor.load()) + returned_.size() : 0;
}

}  // namespace tensorlease::detail
