// SPDX-License-Identifier: Apache-2.0
// tests/compatibility/pin wrote this from 0.1.0, commit 5669abf.
#include <tensorlease/stats.hpp>

#include "checks.hpp"

void use_stats_header() {
  using namespace tensorlease;
  {
    static_assert(sizeof(tensorlease::Usage) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::Usage::storages), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::Usage::bytes), std::uint64_t>);
    (void)tensorlease::Usage{value<std::uint64_t>(), value<std::uint64_t>()};
    (void)tensorlease::Usage{.storages = value<std::uint64_t>(), .bytes = value<std::uint64_t>()};
  }
  {
    static_assert(sizeof(tensorlease::MemberStats) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::MemberStats::id), std::uint32_t>);
    static_assert(std::is_same_v<decltype(tensorlease::MemberStats::pid), std::int32_t>);
    static_assert(std::is_same_v<decltype(tensorlease::MemberStats::command), std::string>);
    static_assert(std::is_same_v<decltype(tensorlease::MemberStats::held), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::MemberStats::limbo), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::MemberStats::device_held), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::MemberStats::device_limbo), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::MemberStats::device_mapped), tensorlease::Usage>);
    (void)tensorlease::MemberStats{value<std::uint32_t>(), value<std::int32_t>(), value<std::string>(), value<tensorlease::Usage>(), value<tensorlease::Usage>(), value<tensorlease::Usage>(), value<tensorlease::Usage>(), value<tensorlease::Usage>()};
    (void)tensorlease::MemberStats{.id = value<std::uint32_t>(), .pid = value<std::int32_t>(), .command = value<std::string>(), .held = value<tensorlease::Usage>(), .limbo = value<tensorlease::Usage>(), .device_held = value<tensorlease::Usage>(), .device_limbo = value<tensorlease::Usage>(), .device_mapped = value<tensorlease::Usage>()};
  }
  {
    static_assert(sizeof(tensorlease::QueueStats) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::QueueStats::name), std::string>);
    static_assert(std::is_same_v<decltype(tensorlease::QueueStats::capacity), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::QueueStats::depth), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::QueueStats::sent), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::QueueStats::received), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::QueueStats::closed), bool>);
    static_assert(std::is_same_v<decltype(tensorlease::QueueStats::held), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::QueueStats::device_held), tensorlease::Usage>);
    (void)tensorlease::QueueStats{value<std::string>(), value<std::uint64_t>(), value<std::uint64_t>(), value<std::uint64_t>(), value<std::uint64_t>(), value<bool>(), value<tensorlease::Usage>(), value<tensorlease::Usage>()};
    (void)tensorlease::QueueStats{.name = value<std::string>(), .capacity = value<std::uint64_t>(), .depth = value<std::uint64_t>(), .sent = value<std::uint64_t>(), .received = value<std::uint64_t>(), .closed = value<bool>(), .held = value<tensorlease::Usage>(), .device_held = value<tensorlease::Usage>()};
  }
  {
    static_assert(sizeof(tensorlease::SubscriberStats) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::SubscriberStats::pid), std::int32_t>);
    static_assert(std::is_same_v<decltype(tensorlease::SubscriberStats::unread), std::uint64_t>);
    (void)tensorlease::SubscriberStats{value<std::int32_t>(), value<std::uint64_t>()};
    (void)tensorlease::SubscriberStats{.pid = value<std::int32_t>(), .unread = value<std::uint64_t>()};
  }
  {
    static_assert(sizeof(tensorlease::TopicStats) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::TopicStats::name), std::string>);
    static_assert(std::is_same_v<decltype(tensorlease::TopicStats::policy), tensorlease::TopicPolicy>);
    static_assert(std::is_same_v<decltype(tensorlease::TopicStats::capacity), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::TopicStats::depth), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::TopicStats::sent), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::TopicStats::closed), bool>);
    static_assert(std::is_same_v<decltype(tensorlease::TopicStats::held), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::TopicStats::device_held), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::TopicStats::subscribers), std::vector<SubscriberStats>>);
    (void)tensorlease::TopicStats{value<std::string>(), value<tensorlease::TopicPolicy>(), value<std::uint64_t>(), value<std::uint64_t>(), value<std::uint64_t>(), value<bool>(), value<tensorlease::Usage>(), value<tensorlease::Usage>(), value<std::vector<SubscriberStats>>()};
    (void)tensorlease::TopicStats{.name = value<std::string>(), .policy = value<tensorlease::TopicPolicy>(), .capacity = value<std::uint64_t>(), .depth = value<std::uint64_t>(), .sent = value<std::uint64_t>(), .closed = value<bool>(), .held = value<tensorlease::Usage>(), .device_held = value<tensorlease::Usage>(), .subscribers = value<std::vector<SubscriberStats>>()};
  }
  {
    static_assert(sizeof(tensorlease::EntryStats) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::EntryStats::name), std::string>);
    static_assert(std::is_same_v<decltype(tensorlease::EntryStats::version), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::EntryStats::held), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::EntryStats::device_held), tensorlease::Usage>);
    (void)tensorlease::EntryStats{value<std::string>(), value<std::uint64_t>(), value<tensorlease::Usage>(), value<tensorlease::Usage>()};
    (void)tensorlease::EntryStats{.name = value<std::string>(), .version = value<std::uint64_t>(), .held = value<tensorlease::Usage>(), .device_held = value<tensorlease::Usage>()};
  }
  {
    static_assert(sizeof(tensorlease::ScopeStats) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::ScopeStats::name), std::string>);
    static_assert(std::is_same_v<decltype(tensorlease::ScopeStats::tickets), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::ScopeStats::held), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::ScopeStats::device_held), tensorlease::Usage>);
    (void)tensorlease::ScopeStats{value<std::string>(), value<std::uint64_t>(), value<tensorlease::Usage>(), value<tensorlease::Usage>()};
    (void)tensorlease::ScopeStats{.name = value<std::string>(), .tickets = value<std::uint64_t>(), .held = value<tensorlease::Usage>(), .device_held = value<tensorlease::Usage>()};
  }
  {
    static_assert(sizeof(tensorlease::Stats) > 0);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::name), std::string>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::backing), tensorlease::Backing>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::capacity), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::committed_bytes), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::registry_bytes), std::uint64_t>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::held), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::limbo), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::device_held), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::device_limbo), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::device_mapped), tensorlease::Usage>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::members), std::vector<MemberStats>>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::queues), std::vector<QueueStats>>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::scopes), std::vector<ScopeStats>>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::topics), std::vector<TopicStats>>);
    static_assert(std::is_same_v<decltype(tensorlease::Stats::catalog), std::vector<EntryStats>>);
    (void)tensorlease::Stats{value<std::string>(), value<tensorlease::Backing>(), value<std::uint64_t>(), value<std::uint64_t>(), value<std::uint64_t>(), value<tensorlease::Usage>(), value<tensorlease::Usage>(), value<tensorlease::Usage>(), value<tensorlease::Usage>(), value<tensorlease::Usage>(), value<std::vector<MemberStats>>(), value<std::vector<QueueStats>>(), value<std::vector<ScopeStats>>(), value<std::vector<TopicStats>>(), value<std::vector<EntryStats>>()};
    (void)tensorlease::Stats{.name = value<std::string>(), .backing = value<tensorlease::Backing>(), .capacity = value<std::uint64_t>(), .committed_bytes = value<std::uint64_t>(), .registry_bytes = value<std::uint64_t>(), .held = value<tensorlease::Usage>(), .limbo = value<tensorlease::Usage>(), .device_held = value<tensorlease::Usage>(), .device_limbo = value<tensorlease::Usage>(), .device_mapped = value<tensorlease::Usage>(), .members = value<std::vector<MemberStats>>(), .queues = value<std::vector<QueueStats>>(), .scopes = value<std::vector<ScopeStats>>(), .topics = value<std::vector<TopicStats>>(), .catalog = value<std::vector<EntryStats>>()};
  }
}
