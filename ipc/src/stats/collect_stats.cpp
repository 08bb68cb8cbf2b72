// SPDX-License-Identifier: Apache-2.0
// Counts the storages that each member and named object holds, and names the largest holders.
#include "tensorlease/ipc/collect_stats.hpp"

#include <algorithm>
#include <functional>

#include "tensorlease/core/holds.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::size_t holders_to_name = 8;

void add(Usage& usage, std::uint64_t bytes) noexcept {
  ++usage.storages;
  usage.bytes += bytes;
}

// What a member or a named object holds. A named object uses only `held` and `device_held`.
struct Counters : MemberStats {
  std::uint64_t holds = 0;
  std::uint32_t last_slot = 0;  // This keeps two holds on a storage from counting twice.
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

Stats collect_stats(const Region& region) {
  Stats stats;
  stats.backing = region.backing();
  stats.capacity = region.capacity();
  stats.committed_bytes = region.committed_bytes();
  stats.registry_bytes = region.registry_bytes();

  // Members and named objects that appear during the count are left out.
  std::vector<Counters> members(region.header->members_used.load());
  std::vector<Counters> objects(region.objects.used());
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
      std::vector<Counters>& holders = word.kind() == HoldWord::Kind::member ? members : objects;
      if (word.id() >= holders.size()) return;
      Counters& counters = holders[word.id()];
      ++counters.holds;
      if (std::exchange(counters.last_slot, slot) != slot) add(held_of(counters, kind), size);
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
    MemberStats& member = stats.members.emplace_back(members[id]);
    member.id = id;
    member.pid = region.members[id].pid;
    member.command = read_text(region.members[id].command);
  }
  for (std::uint32_t id = 0; id < objects.size(); ++id) {
    const ObjectRecord& object = region.objects[id];
    const Counters& counters = objects[id];
    const ObjectKind object_kind = object.kind;
    const auto add_to = [&](auto& list, auto item) {
      item.name = read_text(object.name);
      item.held = counters.held;
      item.device_held = counters.device_held;
      list.push_back(std::move(item));
    };
    if (object_kind == ObjectKind::scope) add_to(stats.scopes, ScopeStats{{}, counters.holds, {}});
    for_each_channel_kind([&](const auto& kind) {
      if (object_kind != kind.id) return;
      if (auto item = kind.read_stats(region, id)) add_to(stats.*kind.list, *std::move(item));
    });
  }
  return stats;
}

std::string describe_holders(const Stats& stats, bool on_device) {
  const auto held = [on_device](const auto& holder) {
    return on_device ? holder.device_held : holder.held;
  };
  std::vector<std::pair<std::uint64_t, std::string>> holders;
  const auto add_holder = [&holders](const std::string& holder_name, const Usage& usage) {
    if (usage.storages == 0) return;
    holders.emplace_back(
        usage.bytes, cat(holder_name, " holds ", format_bytes(usage.bytes), " in ", usage.storages,
                         usage.storages == 1 ? " storage" : " storages"));
  };
  for (const MemberStats& member : stats.members) {
    add_holder(cat("pid ", member.pid, " (", quote(member.command), ")"), held(member));
  }
  for_each_channel_kind([&](const auto& kind) {
    for (const auto& channel : stats.*kind.list) {
      add_holder(cat(kind.noun, " ", quote(channel.name)), held(channel));
    }
  });
  for (const ScopeStats& scope : stats.scopes) {
    add_holder(
        scope.name.empty() ? "the domain's scope of tickets" : "ticket scope " + quote(scope.name),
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
