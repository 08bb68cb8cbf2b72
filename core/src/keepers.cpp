// SPDX-License-Identifier: Apache-2.0
#include "keepers.hpp"

#include <algorithm>

#include "registry.hpp"
#include "text.hpp"

namespace tensorlease::detail {

namespace {

void check_name(std::string_view name) {
  if (name.empty() || name.size() > max_keeper_name) {
    throw InvalidArgument(
        cat("the name has ", name.size(), " bytes, but must have 1 to ", max_keeper_name));
  }
}

bool has_name(const Keeper& keeper, KeeperKind kind, std::string_view name) noexcept {
  return keeper.kind == kind && keeper.named != 0 && keeper.name.size == name.size() &&
         std::equal(name.begin(), name.end(), keeper.name.bytes.begin());
}

// The keeper of that name, or 0. One whose members are all gone is ended here rather than revived,
// so that what a name means does not depend on when the last sweep ran.
std::uint32_t look_up(Transaction& transaction, KeeperKind kind, std::string_view name) noexcept {
  const Region& region = transaction.region;
  for (std::uint32_t id = 1; id < region.keepers.used(); ++id) {
    const Keeper& keeper = region.keepers[id];
    if (!has_name(keeper, kind, name)) continue;
    if (keeper.permanent != 0) return id;
    find_word(region, keeper.anchor, [&region](const SharedWord& shared) {
      const HoldWord holder = shared.load();
      if (holder.kind() != HoldWord::Kind::member) return is_live(region, holder);
      return !bury_if_dead(region, holder);
    });
    return collect_slot(transaction, keeper.anchor) ? 0 : id;
  }
  return 0;
}

std::uint32_t create(Transaction& transaction, KeeperKind kind, std::string_view name,
                     const KeeperRecipe& recipe, const Storage& anchor) {
  const Region& region = transaction.region;
  const std::uint32_t id = take_record(transaction, region.keepers, &Keeper::anchor);
  if (id == 0) return 0;
  Keeper& keeper = region.keepers[id];
  StorageRecord& record = region.storages[anchor.id().slot];
  write_text(keeper.name, name);
  if (recipe.format_body) recipe.format_body(id, record.offset);
  transaction.set(keeper.anchor, anchor.id().slot);
  transaction.set(keeper.named, 1);
  transaction.set(keeper.permanent, recipe.permanent ? 1 : 0);
  transaction.set(keeper.kind, kind);
  transaction.set(record.tag, id);
  transaction.set(record.kind, StorageKind::anchor);
  transaction.commit();
  return id;
}

}  // namespace

std::optional<OpenKeeper> find_keeper(Member& member, const Context& context, KeeperKind kind,
                                      std::string_view name) {
  check_name(name);
  std::uint32_t id = 0;
  Hold hold;
  {
    Transaction transaction(context);
    id = look_up(transaction, kind, name);
    if (id == 0) return std::nullopt;
    hold = add_hold(transaction, transaction.region.keepers[id].anchor);
  }
  return OpenKeeper{id, member.adopt(hold)};
}

OpenKeeper open_keeper(Member& member, const Context& context, KeeperKind kind,
                       std::string_view name, const KeeperRecipe& recipe) {
  const Region& region = member.region();
  for (bool reclaimed = false;;) {
    if (std::optional<OpenKeeper> found = find_keeper(member, context, kind, name))
      return *std::move(found);

    Storage anchor = member.allocate(context, recipe.anchor_size);
    if (recipe.format_anchor) recipe.format_anchor(anchor.data());
    region.reserve(region.keepers, 2);
    {
      Transaction transaction(context);
      if (look_up(transaction, kind, name) != 0) continue;
      if (const std::uint32_t id = create(transaction, kind, name, recipe, anchor); id != 0) {
        return {id, std::move(anchor)};
      }
    }
    if (std::exchange(reclaimed, true)) {
      throw LimitError(cat("the domain has reached its limit of ", region.keepers.limit - 1,
                           " queues, topics, catalog entries and scopes"));
    }
    bury_the_dead(region);
    collect_keepers(context);
  }
}

bool remove_keeper(Member& member, KeeperKind kind, std::string_view name) {
  check_name(name);
  Transaction transaction(member.context());
  const std::uint32_t id = look_up(transaction, kind, name);
  if (id == 0) return false;
  Keeper& keeper = transaction.region.keepers[id];
  transaction.set(keeper.named, 0);
  transaction.set(keeper.permanent, 0);
  transaction.commit();
  collect_slot(transaction, keeper.anchor);
  return true;
}

bool may_have_keeper(const Region& region, KeeperKind kind, std::string_view name) noexcept {
  for (std::uint32_t id = 1; id < region.keepers.used(); ++id) {
    if (name.size() <= max_keeper_name && has_name(region.keepers[id], kind, name)) return true;
  }
  return false;
}

std::uint32_t keeper_of(const Storage& anchor) noexcept {
  const LocalHold& local = *Access::local(anchor);
  return local.member->region().storages[local.hold.slot].tag;
}

void attach_to_keeper(Transaction& transaction, const Storage& storage, std::uint32_t id) noexcept {
  const Region& region = transaction.region;
  StorageRecord& record = region.storages[storage.id().slot];
  const std::uint64_t serial = region.keepers[id].next_serial.fetch_add(1);
  transaction.set(record.owner, HoldWord(HoldWord::Kind::keeper, id, serial));
  transaction.set(record.kind, StorageKind::attached);
}

void format_keepers(Transaction& transaction) {
  const Region& region = transaction.region;
  region.reserve(region.keepers, 1);
  transaction.set(region.keepers.state->used, 1);
  transaction.set(region.keepers[domain_scope].permanent, 1);
  transaction.set(region.keepers[domain_scope].kind, KeeperKind::scope);
}

void end_keeper(Transaction& transaction, std::uint32_t id) noexcept {
  Keeper& keeper = transaction.region.keepers[id];
  transaction.set(keeper.kind, KeeperKind::unused);
  give_record(transaction, transaction.region.keepers, &Keeper::anchor, id);
  transaction.commit_and_publish(keeper.floor, keeper.next_serial.load());
}

}  // namespace tensorlease::detail
