// SPDX-License-Identifier: Apache-2.0
// The public calls that open and use a topic or a subscription.
#include "tensorlease/topic.hpp"

#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/domain_state.hpp"
#include "tensorlease/ipc/redelivery.hpp"
#include "topic/subscriber.hpp"
#include "topic/topic_state.hpp"

namespace tensorlease {

using namespace detail;

Topic Domain::topic(std::string_view name, const TopicOptions& options) const {
  return with_context(cannot("open topic", name), [&] {
    return Topic(state_->share_channel<TopicState>(open_topic(state_->member(), name, options)));
  });
}

std::optional<Topic> Domain::find_topic(std::string_view name) const {
  auto state = with_context(cannot("open topic", name),
                            [&] { return state_->find_channel<TopicState>(topic_kind.id, name); });
  return state ? std::optional(Topic(std::move(state))) : std::nullopt;
}

bool Domain::remove_topic(std::string_view name) const {
  return with_context(cannot("remove topic", name),
                      [&] { return remove_object(state_->member(), topic_kind.id, name); });
}

std::optional<Message> Subscription::receive(Timeout timeout) const {
  return with_context(cannot("receive from topic", state_->name()),
                      [&] { return state_->receive(timeout); });
}

void Subscription::close() const noexcept { state_->close(); }

bool Subscription::ended() const {
  return with_context(cannot("check topic", state_->name()), [this] { return state_->ended(); });
}

std::size_t Subscription::size() const {
  return with_context(cannot("check topic", state_->name()), [this] { return state_->unread(); });
}

void Topic::send(const Message& message) const { static_cast<void>(send(message, Timeout::max())); }

bool Topic::send(const Message& message, Timeout timeout) const {
  return with_context(cannot("send on topic", name()),
                      [&] { return state_->send(message, timeout); });
}

Subscription Topic::subscribe() const {
  return with_context(cannot("subscribe to topic", name()),
                      [this] { return Subscription(std::make_shared<Subscriber>(state_)); });
}

std::size_t Topic::subscribers() const {
  return with_context(cannot("check topic", name()),
                      [this] { return state_->count_subscribers(); });
}

bool Topic::wait_for_subscribers(std::size_t count, Timeout timeout) const {
  return with_context(cannot("wait for subscribers to topic", name()),
                      [&] { return state_->wait_for_subscribers(count, timeout); });
}

void Topic::close() const {
  with_context(cannot("close topic", name()), [this] { state_->end().close(); });
}

void Topic::begin_sending() const {
  with_context(cannot("begin sending on topic", name()), [this] { state_->end().begin_sending(); });
}

void Topic::finish_sending() const {
  with_context(cannot("finish sending on topic", name()),
               [this] { state_->end().finish_sending(); });
}

const std::string& Topic::name() const noexcept { return state_->name(); }

TopicPolicy Topic::policy() const noexcept { return state_->log().body().policy; }

std::size_t Topic::capacity() const noexcept { return state_->log().capacity(); }

void detail::Redelivery::give_back(const Subscription& subscription, Message message) {
  subscription.state_->give_back(std::move(message));
}

}  // namespace tensorlease
