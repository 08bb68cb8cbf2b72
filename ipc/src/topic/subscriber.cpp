// SPDX-License-Identifier: Apache-2.0
// Receives from a topic, and ends a subscription.
#include "topic/subscriber.hpp"

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

// Keeps the subscriber slot for the length of one call, unless the subscription was closed before
// the call.
class Subscriber::ActiveCall : boost::noncopyable {
 public:
  explicit ActiveCall(Subscriber& subscriber) noexcept
      : subscriber_(subscriber), is_open_((subscriber.calls_.fetch_add(one_call) & closed) == 0) {}
  ~ActiveCall() {
    if (subscriber_.calls_.fetch_sub(one_call) == one_call + closed &&
        !subscriber_.slot_freed_.exchange(true)) {
      subscriber_.log_.free_subscriber_slot(*subscriber_.slot_);
    }
  }

  explicit operator bool() const noexcept { return is_open_; }

 private:
  Subscriber& subscriber_;
  bool is_open_;
};

Subscriber::Subscriber(std::shared_ptr<TopicState> topic)
    : topic_(std::move(topic)),
      log_(topic_->log()),
      owner_(topic_->member().context().self),
      slot_(log_.claim_subscriber_slot(owner_)) {
  if (slot_ != nullptr) return;
  log_.evict_dead_subscribers();
  slot_ = log_.claim_subscriber_slot(owner_);
  if (slot_ == nullptr) {
    throw LimitError(cat("it has reached its limit of ", Topic::max_subscribers, " subscribers"));
  }
}

void Subscriber::check_owner() const {
  if (topic_->member().self() == owner_) return;
  throw InvalidArgument(
      "this forked process inherited the subscription, which stays its parent's; subscribe again");
}

std::optional<Message> Subscriber::take(const Context& context) {
  for (RetryDeadline retries(context);; retries.check()) {
    std::uint64_t cursor = slot_->cursor.load();
    const std::optional<std::uint64_t> number = log_.next(cursor);
    if (!number) return std::nullopt;
    // The read and the CAS fail only if a newer message, or another thread, came first.
    std::optional<Message> message = log_.read(topic_->member(), context, *number);
    critical_window();
    if (!message || !slot_->cursor.compare_exchange_strong(cursor, *number + 1)) continue;
    critical_window();
    log_.release();
    return message;
  }
}

bool Subscriber::is_at_end(bool probe_senders) noexcept {
  return is_closed() || (returned_.size() == 0 && topic_->end().is_closed(probe_senders) &&
                         log_.spin_or_repair(owner_) && !log_.next(slot_->cursor.load()));
}

std::optional<Message> Subscriber::receive(Timeout timeout) {
  check_owner();
  const ActiveCall call(*this);
  if (!call) return std::nullopt;
  Deadline deadline(timeout);
  std::optional<Message> message;
  waiter_.wait(log_.body().readable, deadline.left(), [&] {
    if (returned_.is_pending()) message = returned_.pop();
    if (message) return true;
    if (log_.next(slot_->cursor.load())) {
      message = run_with_timeout(topic_->member(), deadline.left(),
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
  const ActiveCall call(*this);
  // If other threads are in a call on this subscription, they must wake and see that it is closed.
  if (calls_.fetch_or(closed) > one_call + closed) log_.body().readable.notify_all();
  // A watch makes no call while it waits.
  log_.body().readable.notify_bells();
}

bool Subscriber::ended() {
  check_owner();
  const ActiveCall call(*this);
  return !call || is_at_end(true);
}

bool Subscriber::can_receive() {
  check_owner();
  const ActiveCall call(*this);
  return !call || returned_.size() != 0 || log_.next(slot_->cursor.load()) || is_at_end(false);
}

std::size_t Subscriber::unread() {
  check_owner();
  const ActiveCall call(*this);
  return call ? log_.unread(slot_->cursor.load()) + returned_.size() : 0;
}

}  // namespace tensorlease::detail
