// SPDX-License-Identifier: Apache-2.0
#include "tensorlease/core/collect_stats.hpp"

#include <algorithm>
#include <functional>

#include "tensorlease/core/holds.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::size_t holders_to_name = 8;

void add(Usage& usage, std::uint64_t bytes) noexcept {
  ++usage.storages;
  usage.bytes += bytes;
}

struct Tally {
  Usage held;
  Usage limbo;
  Usage device_held;
  Usage device_limbo;
  Usage device_mapped;
  std::uint64_t holds = 0;
  std::uint32_t last_slot = 0;
};

template <typename Counts>
Usage& held_of(Counts& counts, StorageKind kind) noexcept {
  if (kind == StorageKind::data) return counts.held;
  return kind == StorageKind::device ? counts.device_held : counts.device_mapped;
}

template <typename Counts>
Usage& limbo_of(Counts& counts, StorageKind kind) noexcept {
  return kind == StorageKind::data ? counts.limbo : counts.device_limbo;
}

}  // namespace

CollectedStats collect_stats(const Region& region) {
  CollectedStats collected;
  Stats& stats = collected.stats;
  stats.backing = region.backing();
  stats.capacity = region.capacity();
  stats.committed_bytes = region.committed_bytes();
  stats.registry_bytes = region.registry_bytes();

  // Members and named objects that appear during the count are left out of it.
  std::vector<Tally> members(region.header->members_used.load());
  std::vector<Tally> objects(region.objects.used());
  for (std::uint32_t slot = 1; slot < region.slots.used(); ++slot) {
    const StorageRecord& record = region.storages[slot];
    const StorageKind kind = record.kind;
    if (kind != StorageKind::data && kind != StorageKind::device && kind != StorageKind::block) {
      continue;
    }
    const std::uint64_t size = record.size;
    const HoldWord producer = record.owner;
    bool held = false;
    bool held_by_producer = false;
    for_each_hold(region, slot, [&](HoldWord word) {
      held = true;
      held_by_producer |= word == producer;
      std::vector<Tally>& tallies = word.kind() == HoldWord::Kind::member ? members : objects;
      if (word.id() >= tallies.size()) return;
      Tally& tally = tallies[word.id()];
      ++tally.holds;
      if (std::exchange(tally.last_slot, slot) != slot) add(held_of(tally, kind), size);
    });
    if (held) add(held_of(stats, kind), size);
    if (!held || held_by_producer || kind == StorageKind::block) continue;
    add(limbo_of(stats, kind), size);
    if (producer.id() < members.size() && is_live(region, producer)) {
      add(limbo_of(members[producer.id()], kind), size);
    }
  }

  for (std::uint32_t id = 0; id < members.size(); ++id) {
    if (!member_with_id(region, id)) continue;
    const MemberRecord& record = region.members[id];
    const Tally& tally = members[id];
    stats.members.push_back({id, record.pid, read_text(record.command), tally.held, tally.limbo,
                             tally.device_held, tally.device_limbo, tally.device_mapped});
  }
  for (std::uint32_t id = 0; id < objects.size(); ++id) {
    const ObjectRecord& object = region.objects[id];
    const Tally& tally = objects[id];
    const auto list = [&](auto& all) -> auto& {
      auto& one = all.emplace_back();
      one.name = read_text(object.name);
      one.held = tally.held;
      one.device_held = tally.device_held;
      return one;
    };
    switch (object.kind) {
      case ObjectKind::unused:
        break;
      case ObjectKind::scope:
        list(stats.scopes).tickets = tally.holds;
        break;
      case ObjectKind::queue:
        list(stats.queues);
        collected.queue_objects.push_back(id);
        break;
      case ObjectKind::topic:
        list(stats.topics);
        collected.topic_objects.push_back(id);
        break;
      case ObjectKind::entry:
        list(stats.catalog);
        collected.entry_objects.push_back(id);
        break;
    }
  }
  return collected;
}

std::string describe_holders(const Stats& stats, bool on_device) {
  const auto held = [on_device](const auto& of) { return on_device ? of.device_held : of.held; };
  std::vector<std::pair<std::uint64_t, std::string>> holders;
  const auto note = [&holders](const std::string& who, const Usage& usage) {
    if (usage.storages == 0) return;
    holders.emplace_back(usage.bytes,
                         cat(who, " holds ", format_bytes(usage.bytes), " in ", usage.storages,
                             usage.storages == 1 ? " storage" : " storages"));
  };
  for (const MemberStats& member : stats.members) {
    note(cat("pid ", member.pid, " (", quote(member.command), ")"), held(member));
  }
  for (const QueueStats& queue : stats.queues) note("queue " + quote(queue.name), held(queue));
  for (const TopicStats& topic : stats.topics) note("topic " + quote(topic.name), held(topic));
  for (const EntryStats& entry : stats.catalog) {
    note("catalog entry " + quote(entry.name), held(entry));
  }
  for (const ScopeStats& scope : stats.scopes) {
    note(scope.name.empty() ? "the domain's scope of tickets" : "ticket scope " + quote(scope.name),
         held(scope));
  }
  if (holders.empty()) return "Nobody holds any storage";

  std::ranges::sort(holders, std::greater<>());
  std::string text =
      cat("Of the ", format_bytes(held(stats).bytes), on_device ? " held on GPUs, " : " held, ");
  for (std::size_t i = 0; i < std::min(holders.size(), holders_to_name); ++i) {
    text += cat(i == 0 ? "" : "; ", holders[i].second);
  }
  if (holders.size() > holders_to_name) {
    text += cat("; ", holders.size() - holders_to_name, " others hold less");
  }
  return text;
}

}  // namespace tensorlease::detail
