// SPDX-License-Identifier: Apache-2.0
#include "tensorlease/ipc/status.hpp"

#include "tensorlease/ipc/control_client.hpp"

namespace tensorlease::detail {

namespace {

void encode(Usage usage, proto::Snapshot::Usage* encoded) {
  encoded->set_storages(usage.storages);
  encoded->set_bytes(usage.bytes);
}

template <typename Holder, typename Encoded>
void encode_held(const Holder& holder, Encoded& encoded) {
  encode(holder.held, encoded.mutable_held());
  encode(holder.device_held, encoded.mutable_device_held());
}

Usage decode(const proto::Snapshot::Usage& usage) { return {usage.storages(), usage.bytes()}; }

Stats decode(const proto::Snapshot& snapshot) {
  Stats stats;
  stats.backing = static_cast<Backing>(snapshot.backing());
  stats.capacity = snapshot.capacity();
  stats.committed_bytes = snapshot.committed_bytes();
  stats.registry_bytes = snapshot.registry_bytes();
  stats.held = decode(snapshot.held());
  stats.limbo = decode(snapshot.limbo());
  stats.device_held = decode(snapshot.device_held());
  stats.device_limbo = decode(snapshot.device_limbo());
  stats.device_mapped = decode(snapshot.device_mapped());
  for (const auto& member : snapshot.members()) {
    stats.members.push_back({member.id(), member.pid(), member.command(), decode(member.held()),
                             decode(member.limbo()), decode(member.device_held()),
                             decode(member.device_limbo()), decode(member.device_mapped())});
  }
  for (const auto& queue : snapshot.queues()) {
    stats.queues.push_back({queue.name(), queue.capacity(), queue.depth(), queue.sent(),
                            queue.received(), queue.closed(), decode(queue.held()),
                            decode(queue.device_held())});
  }
  for (const auto& scope : snapshot.scopes()) {
    stats.scopes.push_back(
        {scope.name(), scope.tickets(), decode(scope.held()), decode(scope.device_held())});
  }
  for (const auto& topic : snapshot.topics()) {
    stats.topics.push_back({topic.name(), static_cast<TopicPolicy>(topic.policy()),
                            topic.capacity(), topic.depth(), topic.sent(), topic.closed(),
                            decode(topic.held()), decode(topic.device_held())});
    for (const auto& subscriber : topic.subscribers()) {
      stats.topics.back().subscribers.push_back({subscriber.pid(), subscriber.unread()});
    }
  }
  for (const auto& entry : snapshot.catalog()) {
    stats.catalog.push_back(
        {entry.name(), entry.version(), decode(entry.held()), decode(entry.device_held())});
  }
  return stats;
}

}  // namespace

void encode_stats(const Stats& stats, proto::Snapshot& snapshot) {
  snapshot.set_backing(static_cast<std::uint32_t>(stats.backing));
  snapshot.set_capacity(stats.capacity);
  snapshot.set_committed_bytes(stats.committed_bytes);
  snapshot.set_registry_bytes(stats.registry_bytes);
  encode(stats.held, snapshot.mutable_held());
  encode(stats.limbo, snapshot.mutable_limbo());
  encode(stats.device_held, snapshot.mutable_device_held());
  encode(stats.device_limbo, snapshot.mutable_device_limbo());
  encode(stats.device_mapped, snapshot.mutable_device_mapped());
  for (const MemberStats& member : stats.members) {
    auto& encoded = *snapshot.add_members();
    encoded.set_id(member.id);
    encoded.set_pid(member.pid);
    encoded.set_command(member.command);
    encode(member.held, encoded.mutable_held());
    encode(member.limbo, encoded.mutable_limbo());
    encode(member.device_held, encoded.mutable_device_held());
    encode(member.device_limbo, encoded.mutable_device_limbo());
    encode(member.device_mapped, encoded.mutable_device_mapped());
  }
  for (const QueueStats& queue : stats.queues) {
    auto& encoded = *snapshot.add_queues();
    encoded.set_name(queue.name);
    encoded.set_capacity(queue.capacity);
    encoded.set_depth(queue.depth);
    encoded.set_sent(queue.sent);
    encoded.set_received(queue.received);
    encoded.set_closed(queue.closed);
    encode_held(queue, encoded);
  }
  for (const ScopeStats& scope : stats.scopes) {
    auto& encoded = *snapshot.add_scopes();
    encoded.set_name(scope.name);
    encoded.set_tickets(scope.tickets);
    encode_held(scope, encoded);
  }
  for (const TopicStats& topic : stats.topics) {
    auto& encoded = *snapshot.add_topics();
    encoded.set_name(topic.name);
    encoded.set_policy(static_cast<std::uint32_t>(topic.policy));
    encoded.set_capacity(topic.capacity);
    encoded.set_depth(topic.depth);
    encoded.set_sent(topic.sent);
    encoded.set_closed(topic.closed);
    encode_held(topic, encoded);
    for (const SubscriberStats& subscriber : topic.subscribers) {
      auto& one = *encoded.add_subscribers();
      one.set_pid(subscriber.pid);
      one.set_unread(subscriber.unread);
    }
  }
  for (const EntryStats& entry : stats.catalog) {
    auto& encoded = *snapshot.add_catalog();
    encoded.set_name(entry.name);
    encoded.set_version(entry.version);
    encode_held(entry, encoded);
  }
}

std::optional<Stats> ask_for_stats(const Address& address, Timeout timeout) {
  proto::Request request;
  request.mutable_status();
  PeerDeadline deadline(timeout);
  const std::optional<Answer> answer = ask(address, request, deadline);
  if (!answer) return std::nullopt;
  Stats stats = decode(answer->reply.snapshot());
  stats.name = address.name();
  return stats;
}

}  // namespace tensorlease::detail
