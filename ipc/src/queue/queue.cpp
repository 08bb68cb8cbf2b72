// SPDX-License-Identifier: Apache-2.0
#include "tensorlease/queue.hpp"

#include "queue/queue_state.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease {

using detail::cannot;
using detail::with_context;

void Queue::send(const Message& message) const { static_cast<void>(send(message, Timeout::max())); }

bool Queue::send(const Message& message, Timeout timeout) const {
  return with_context(cannot("send on queue", name()),
                      [&] { return state_->send(message, timeout); });
}

std::optional<Message> Queue::receive(Timeout timeout) const {
  return with_context(cannot("receive from queue", name()),
                      [&] { return state_->receive(timeout); });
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

std::size_t Queue::capacity() const noexcept { return state_->count().capacity; }

std::size_t Queue::size() const { return state_->size(); }

}  // namespace tensorlease
