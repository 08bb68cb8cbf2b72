// SPDX-License-Identifier: Apache-2.0
// The conditions that can be watched, and the socket of a bell.
#include "tensorlease/ipc/watch.hpp"

#include <array>
#include <cstring>

#include "catalog/catalog_state.hpp"
#include "queue/queue_state.hpp"
#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/domain_state.hpp"
#include "topic/subscriber.hpp"

namespace tensorlease::detail {

Watch::Watch(const Member& member, ChannelEvent& event, const void* key,
             std::function<bool()> condition) noexcept
    : member_(&member),
      event_(&event),
      key_(reinterpret_cast<std::uintptr_t>(key)),
      condition_(std::move(condition)) {}

Watch Watch::to_receive(const Queue& queue) {
  ChannelEvent& event = queue.state_->body().readable;
  return {queue.state_->member(), event, &event,
          [state = queue.state_] { return state->can_receive(); }};
}

Watch Watch::to_receive(const Subscription& subscription) {
  const TopicState& topic = subscription.state_->topic();
  return {topic.member(), topic.log().body().readable, subscription.state_.get(),
          [state = subscription.state_] { return state->can_receive(); }};
}

Watch Watch::to_send(const Queue& queue) {
  ChannelEvent& event = queue.state_->body().writable;
  return {queue.state_->member(), event, &event,
          [state = queue.state_] { return state->can_send(); }};
}

Watch Watch::to_send(const Topic& topic) {
  ChannelEvent& event = topic.state_->log().body().writable;
  return {topic.state_->member(), event, &event,
          [state = topic.state_] { return state->can_send(); }};
}

Watch Watch::for_subscribers(const Topic& topic, std::size_t count) {
  const auto own = std::make_shared<const Topic>(topic);
  return {topic.state_->member(), topic.state_->log().body().writable, own.get(), [own, count] {
            return own->wait_for_subscribers(count, Timeout{0}) ||
                   own->state_->end().is_marked_closed();
          }};
}

Watch Watch::for_entry(const Catalog& catalog, std::string_view name, std::uint64_t newer_than) {
  const Member& member = catalog.state_->member();
  const std::shared_ptr<TopicState> entry =
      with_context(cannot("wait for catalog entry", name),
                   [&] { return catalog.state_->open(member.context(), name); });
  return {member, entry->log().body().readable, entry.get(),
          [entry, newer_than] { return entry->log().version() > newer_than; }};
}

bool Watch::is_ready() const noexcept {
  const Uninterruptible cannot_throw;
  bool ready = true;
  // The call that is waited for meets the same error.
  ignore_errors([&] {
    member_->check_joined();
    ready = condition_();
  });
  return ready;
}

std::uint64_t Watch::domain_key() const noexcept {
  std::uint64_t key = 0;
  std::memcpy(&key, member_->region().header->identity.id.data(), sizeof key);
  return key;
}

// The kernel frees a bell's address when its member dies, so taking the address takes the number.
Bell::Bell(const Watch& watch) {
  const std::shared_ptr<DomainState> domain = DomainState::owner_of(*watch.member_);
  with_context(cannot("make a socket to wait on in domain", domain->name()), [&] {
    for (; number_ < max_bells; ++number_) {
      socket_ = address_.emplace(domain->address_of_bell(number_)).listen();
      if (socket_) return;
    }
    throw LimitError(cat(max_bells, " event loops and threads wait in it, which is the limit"));
  });
}

Bell::~Bell() { close(); }

int Bell::fd() const noexcept { return socket_.get(); }

bool Bell::arm(const Watch& watch) const noexcept {
  watch.event_->arm(number_);
  return watch.is_ready();
}

bool Bell::drain() const noexcept {
  const int fd = socket_.get();
  if (fd < 0) return false;
  // Any further datagrams keep the socket readable.
  std::array<mmsghdr, 16> discarded{};
  recvmmsg(fd, discarded.data(), discarded.size(), 0, nullptr);
  return true;
}

void Bell::close() noexcept {
  socket_ = Fd();
  if (address_) address_->remove_if_stale();
  address_.reset();
}

}  // namespace tensorlease::detail
