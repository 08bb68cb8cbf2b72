// SPDX-License-Identifier: Apache-2.0
// Keeps the messages that were given back, and drops those inherited through a fork.
#include "message/returned_messages.hpp"

namespace tensorlease::detail {

void ReturnedMessages::push(Message message) {
  std::vector<Message> inherited;  // These messages must be dropped with the gate open.
  const ForkGate gate;
  if (owner_.exchange(member_.self()) != member_.self()) inherited.swap(messages_);
  messages_.push_back(std::move(message));
  count_ = messages_.size();
}

std::optional<Message> ReturnedMessages::pop() noexcept {
  if (!is_pending()) return std::nullopt;
  std::vector<Message> inherited;  // These messages must be dropped with the gate open.
  std::optional<Message> message;
  const ForkGate gate;
  if (owner_ != member_.self()) inherited.swap(messages_);
  if (!messages_.empty()) {
    message = std::move(messages_.back());
    messages_.pop_back();
  }
  count_ = messages_.size();
  return message;
}

}  // namespace tensorlease::detail
