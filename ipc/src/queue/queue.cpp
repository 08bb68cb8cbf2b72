// SPDX-License-Identifier: Apache-2.0
// The public calls that open and use a queue.
#include "tensorlease/queue.hpp"

#include "queue/queue_state.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/domain_state.hpp"
#include "tensorlease/ipc/queue_hint.hpp"
#include "tensorlease/ipc/redelivery.hpp"

namespace tensorlease {

using namespace detail;

namespace {

// Does what `with_context` does, but leaves a `TaskError` its message.
template <typename Receive>
auto receive_from(const std::string& name, Receive receive) {
  try {
    return receive();
  } catch (const TaskError&) {
    throw;
  } catch (const Error&) {
    rethrow_with_context(cannot("receive from queue", name)());
  }
}

}  // namespace

Queue Domain::queue(std::string_view name, const QueueOptions& options) const {
  return with_context(cannot("open queue", name), [&] {
    return Queue(state_->share_channel<QueueState>(open_queue(state_->member(), name, options)));
  });
}

std::optional<Queue> Domain::find_queue(std::string_view name) const {
  auto state = with_context(cannot("open queue", name),
                            [&] { return state_->find_channel<QueueState>(queue_kind.id, name); });
  return state ? std::optional(Queue(std::move(state))) : std::nullopt;
}

bool Domain::remove_queue(std::string_view name) const {
  return with_context(cannot("remove queue", name),
                      [&] { return remove_object(state_->member(), queue_kind.id, name); });
}

void Queue::send(const Message& message) const { static_cast<void>(send(message, Timeout::max())); }

bool Queue::send(const Message& message, Timeout timeout) const {
  return with_context(cannot("send on queue", name()),
                      [&] { return state_->send(message, timeout); });
}

std::optional<Message> Queue::receive(Timeout timeout) const {
  return receive_from(name(), [&] { return state_->receive(timeout); });
}

std::optional<Task> Queue::take(Timeout timeout) const {
  std::optional<LeasedMessage> taken = receive_from(name(), [&] { return state_->take(timeout); });
  if (!taken) return std::nullopt;
  return Task(state_, taken->lease, std::move(taken->message));
}

void Queue::close() const {
  with_context(cannot("close queue", name()), [this] { state_->end().close(); });
}

bool Queue::ended() const {
  return with_context(cannot("check queue", name()), [this] { return state_->ended(); });
}

void Queue::begin_sending() const {
  with_context(cannot("begin sending on queue", name()), [this] { state_->end().begin_sending(); });
}

void Queue::finish_sending() const {
  with_context(cannot("finish sending on queue", name()),
               [this] { state_->end().finish_sending(); });
}

const std::string& Queue::name() const noexcept { return state_->name(); }

std::size_t Queue::capacity() const noexcept { return state_->stats().capacity; }

std::size_t Queue::size() const { return state_->size(); }

bool detail::may_have_queue(const Domain& domain, std::string_view name) noexcept {
  return may_have_object(DomainState::of(domain).member().region(), queue_kind.id, name);
}

void detail::Redelivery::give_back(const Queue& queue, Message message) {
  queue.state_->give_back(std::move(message));
}

void detail::Redelivery::send_again() {
  for (const std::shared_ptr<void>& state : DomainState::open_channels(queue_kind.id)) {
    static_cast<QueueState*>(state.get())->send_again();
  }
}

}  // namespace tensorlease
