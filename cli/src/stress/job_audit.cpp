// SPDX-License-Identifier: Apache-2.0
// Adds up a domain's counters, and sorts its holders into those that leak and those that keep.
#include "stress/job_audit.hpp"

#include "tensorlease/ipc/collect_stats.hpp"

namespace tensorlease::cli {

using detail::cat;

std::uint64_t count_traffic(const Stats& stats) {
  // A sum would miss a count that falls while another rises.
  std::uint64_t hash = 0;
  const auto add = [&hash](std::uint64_t count) {
    if (count != 0) hash = hash * 1'000'003 + count;
  };
  for (const QueueStats& queue : stats.queues) add(queue.sent + queue.received);
  for (const TopicStats& topic : stats.topics) {
    add(topic.sent);
    for (const SubscriberStats& subscriber : topic.subscribers) add(subscriber.unread);
  }
  for (const EntryStats& entry : stats.catalog) add(entry.version);
  for (const CacheStats& cache : stats.caches) {
    add(cache.hits + cache.misses + cache.entries + cache.evictions);
  }
  for (const ScopeStats& scope : stats.scopes) add(scope.tickets);
  return hash;
}

std::string describe_queues(const Stats& stats) {
  constexpr std::size_t most = 8;
  std::string text;
  for (std::size_t i = 0; i < std::min(stats.queues.size(), most); ++i) {
    const QueueStats& queue = stats.queues[i];
    text += cat("; queue ", detail::quote(queue.name), " has ", queue.depth, " unread");
  }
  return text;
}

Leftovers find_leftovers(Stats stats, const JobMembers& members) {
  Leftovers left;
  const auto keep = [&left](const auto& holder) {
    left.kept_bytes += holder.held.bytes + holder.device_held.bytes;
    return true;
  };
  std::erase_if(stats.catalog, keep);
  std::erase_if(stats.caches, keep);
  std::erase_if(stats.topics, [&keep](const TopicStats& topic) {
    return topic.policy == TopicPolicy::latest && keep(topic);
  });
  const std::vector<JobMember> orphans = members.find(stats);
  stats.members.clear();
  for (const JobMember& orphan : orphans) {
    if (!orphan.process.must_finish()) stats.members.push_back(orphan.stats);
  }

  std::uint64_t on_host = 0;
  std::uint64_t on_devices = 0;
  const auto add = [&](const auto& holders) {
    for (const auto& holder : holders) {
      on_host += holder.held.bytes;
      on_devices += holder.device_held.bytes;
    }
  };
  add(stats.members);
  add(stats.queues);
  add(stats.topics);
  add(stats.scopes);
  // A storage counts for each of its holders, but only once in the domain's total.
  stats.held.bytes = std::min(stats.held.bytes, on_host);
  stats.device_held.bytes = std::min(stats.device_held.bytes, on_devices);
  left.leaked_bytes = stats.held.bytes + stats.device_held.bytes;
  if (left.leaked_bytes != 0) left.holders = detail::describe_holders(stats, on_host == 0);
  return left;
}

}  // namespace tensorlease::cli
