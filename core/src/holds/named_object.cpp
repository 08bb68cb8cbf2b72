// SPDX-License-Identifier: Apache-2.0
// Finding, creating, removing and ending named objects.
#include "tensorlease/core/named_object.hpp"

#include <algorithm>

#include "memory/registry.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/core/tsan_annotations.hpp"

namespace tensorlease::detail {

namespace {

bool has_name(const ObjectRecord& object, ObjectKind kind, std::string_view name) noexcept {
  return object.kind == kind && object.named != 0 && object.name.size == name.size() &&
         std::equal(name.begin(), name.end(), object.name.bytes.begin());
}

// Returns the id of the named object with that name, or 0. An object whose members are all gone is
// ended here rather than revived, so that what a name means does not depend on when the last sweep
// ran.
std::uint32_t look_up(Transaction& transaction, ObjectKind kind, std::string_view name) noexcept {
  const Region& region = transaction.region;
  for (std::uint32_t id = 1; id < region.objects.used(); ++id) {
    const ObjectRecord& object = region.objects[id];
    if (!has_name(object, kind, name)) continue;
    if (object.permanent != 0) return id;
    // Reap the dead holders, up to the first holder that is alive.
    find_word(region, object.control, [&region](const SharedWord& shared) {
      const HoldWord holder = shared.load();
      if (holder.kind() != HoldWord::Kind::member) return is_live(region, holder);
      return !reap_if_dead(region, holder);
    });
    return collect_slot(transaction, object.control) ? 0 : id;
  }
  return 0;
}

std::uint32_t create(Transaction& transaction, ObjectKind kind, std::string_view name,
                     const ObjectSpec& spec, const Storage& control) {
  const Region& region = transaction.region;
  const std::uint32_t id = take_record(transaction, region.objects, &ObjectRecord::control);
  if (id == 0) return 0;
  ObjectRecord& object = region.objects[id];
  StorageRecord& record = region.storages[control.id().slot];
  write_text(object.name, name);
  if (spec.format_body) spec.format_body(id, record.offset);
  transaction.set(object.control, control.id().slot);
  transaction.set(object.named, 1);
  transaction.set(object.permanent, spec.permanent ? 1 : 0);
  transaction.set(object.kind, kind);
  transaction.set(record.tag, id);
  transaction.set(record.kind, StorageKind::control);
  transaction.commit();
  return id;
}

}  // namespace

std::optional<OpenObject> find_object(Member& member, const Context& context, ObjectKind kind,
                                      std::string_view name) {
  check_name_size(name, max_object_name);
  std::uint32_t id = 0;
  Hold hold;
  {
    Transaction transaction(context);
    id = look_up(transaction, kind, name);
    if (id == 0) return std::nullopt;
    hold = add_hold(transaction, transaction.region.objects[id].control);
  }
  return OpenObject{id, member.adopt(hold)};
}

OpenObject open_object(Member& member, const Context& context, ObjectKind kind,
                       std::string_view name, const ObjectSpec& spec) {
  const Region& region = member.region();
  for (bool reclaimed = false;;) {
    if (std::optional<OpenObject> found = find_object(member, context, kind, name))
      return *std::move(found);

    Storage control = member.allocate(context, spec.control_size);
    if (spec.format_control) spec.format_control(control.data());
    region.reserve(region.objects, 2);
    {
      Transaction transaction(context);
      if (look_up(transaction, kind, name) != 0) continue;
      if (const std::uint32_t id = create(transaction, kind, name, spec, control); id != 0) {
        return {id, std::move(control)};
      }
    }
    if (std::exchange(reclaimed, true)) {
      throw LimitError(cat("the domain has reached its limit of ", region.objects.limit - 1, " ",
                           member.hooks().kind_names));
    }
    reap_dead_members(region);
    collect_objects(context);
  }
}

bool remove_object(Member& member, ObjectKind kind, std::string_view name) {
  check_name_size(name, max_object_name);
  Transaction transaction(member.context());
  const std::uint32_t id = look_up(transaction, kind, name);
  if (id == 0) return false;
  ObjectRecord& object = transaction.region.objects[id];
  transaction.set(object.named, 0);
  transaction.set(object.permanent, 0);
  transaction.commit();
  collect_slot(transaction, object.control);
  return true;
}

bool may_have_object(const Region& region, ObjectKind kind, std::string_view name) noexcept {
  for (std::uint32_t id = 1; id < region.objects.used(); ++id) {
    if (name.size() <= max_object_name && has_name(region.objects[id], kind, name)) return true;
  }
  return false;
}

std::uint32_t object_of(const Storage& control) noexcept {
  const LocalHold& local = *StorageAccess::local(control);
  return local.member->region().storages[local.hold.slot].tag;
}

void attach_to_object(Transaction& transaction, const Storage& storage, std::uint32_t id) noexcept {
  const Region& region = transaction.region;
  StorageRecord& record = region.storages[storage.id().slot];
  const std::uint64_t serial = region.objects[id].next_serial.fetch_add(1);
  transaction.set(record.owner, HoldWord(HoldWord::Kind::object, id, serial));
  transaction.set(record.kind, StorageKind::attached);
  annotate_heap_release();
}

void format_objects(Transaction& transaction) {
  const Region& region = transaction.region;
  region.reserve(region.objects, 1);
  transaction.set(region.objects.state->used, 1);
  transaction.set(region.objects[domain_scope].permanent, 1);
  transaction.set(region.objects[domain_scope].kind, ObjectKind::scope);
}

void end_object(Transaction& transaction, std::uint32_t id) noexcept {
  ObjectRecord& object = transaction.region.objects[id];
  transaction.set(object.kind, ObjectKind::unused);
  return_record(transaction, transaction.region.objects, &ObjectRecord::control, id);
  transaction.commit_and_publish(object.floor, object.next_serial.load());
}

}  // namespace tensorlease::detail
