// SPDX-License-Identifier: Apache-2.0
// Creating storages, and collecting the storages that nobody holds.
#include "memory/registry.hpp"

#include "guard/poison.hpp"
#include "memory/pages.hpp"
#include "tensorlease/core/named_object.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

std::uint32_t take_slot(Transaction& transaction, StorageKind kind) {
  const Region& region = transaction.region;
  region.reserve(region.slots, 2);
  const std::uint32_t slot = take_record(transaction, region.storages, &StorageRecord::tag);
  if (slot != 0) transaction.set(region.storages[slot].kind, kind);
  return slot;
}

// Returns whether nothing but holds keeps the storage. Without the cold lock, the result is only a
// hint.
bool is_collectable(const Region& region, const StorageRecord& record) noexcept {
  const StorageKind kind = record.kind;
  if (kind == StorageKind::unused) return false;
  if (kind == StorageKind::attached) return !is_live(region, record.owner);
  if (kind != StorageKind::control) return true;
  const std::uint32_t id = record.tag;
  return id < region.objects.used() && region.objects[id].permanent == 0;
}

bool looks_free(const Region& region, std::uint32_t slot) noexcept {
  return is_collectable(region, region.storages[slot]) && is_unheld(region, slot);
}

// Frees a storage that nobody holds. Returns true if another live member could have recycled it.
// The cold lock is taken only for a slot that looks free, and for one slot at a time.
bool collect(const Context& context, std::uint32_t slot) {
  if (!looks_free(context.region, slot)) return false;
  Transaction transaction(context);
  const StorageRecord& record = context.region.storages[slot];
  const bool belongs_to_another = record.kind == StorageKind::data &&
                                  record.owner.get() != context.self &&
                                  is_live(context.region, record.owner);
  return collect_slot(transaction, slot) && belongs_to_another;
}

// Visits `budget` slots, starting where the last call with this cursor, by any member, stopped.
template <typename Visit>
void visit_next_slots(const Region& region, Guarded<std::uint32_t>& cursor, std::uint64_t budget,
                      Visit visit) {
  const std::uint32_t used = region.slots.used();
  std::uint32_t slot = cursor;
  for (std::uint64_t count = 0; count < budget && count + 1 < used; ++count) {
    slot = slot + 1 < used ? slot + 1 : 1;
    visit(slot);
  }
  cursor.overwrite(slot);
}

}  // namespace

void format_registry(const Context& context) {
  Transaction transaction(context);
  format_heap(transaction);
  format_objects(transaction);
  transaction.commit();
}

void reserve_records(const Region& region) {
  constexpr std::uint32_t spare = 16;
  // Tiny storages take several times their size in records and handles, so the remaining memory is
  // checked even if their chunks are committed.
  constexpr std::uint32_t slots_per_check = 4096;
  constexpr std::uint64_t bytes_per_slot = 256;
  if (const std::uint32_t used = region.slots.used();
      used % slots_per_check == slots_per_check - 1 && region.slots.state->first_unused == 0 &&
      used + 1 < region.slots.limit) {
    check_memory_for(region, slots_per_check * bytes_per_slot);
  }
  region.reserve(region.slots, spare);
  region.reserve(region.storages, spare);
  region.reserve(region.extents, 2 * spare);
}

Hold create_storage(Transaction& transaction, Fit fit, std::uint64_t size) {
  const std::uint32_t slot = take_slot(transaction, StorageKind::data);
  if (slot == 0) return {};
  StorageRecord& record = transaction.region.storages[slot];
  transaction.set(record.extent, take_extent(transaction, fit, Footprint(size).bytes));
  // An unused record's other fields mean nothing, so these writes need no undoing.
  record.offset.overwrite(fit.offset);
  record.size.overwrite(size);
  record.owner.overwrite(transaction.self);
  return add_hold(transaction, slot);
}

bool collect_slot(Transaction& transaction, std::uint32_t slot) noexcept {
  const Region& region = transaction.region;
  StorageRecord& record = region.storages[slot];
  if (!is_collectable(region, record) || !try_retire(transaction, slot)) return false;

  const StorageKind kind = record.kind;
  const std::uint32_t tag = record.tag;
  if (kind == StorageKind::pin) {
    transaction.set(region.chunks[tag].pin, 0);
  } else {
    if (region.is_guarded() && kind == StorageKind::data) poison_retired(region, record);
    const Extent& extent = region.extents[record.extent];
    const std::uint32_t now = region.header->tick.load();
    for (Chunk& chunk : chunks_of(region, extent.offset, extent.size)) {
      // Writing the same tick again would evict the record from the other members' caches.
      if (chunk.freed_at != now) chunk.freed_at.overwrite(now);
    }
    free_extent(transaction, record.extent);
  }
  transaction.set(record.kind, StorageKind::unused);
  return_record(transaction, region.storages, &StorageRecord::tag, slot);
  if (kind == StorageKind::control) {
    end_object(transaction, tag);
  } else {
    transaction.commit();
  }
  return true;
}

bool collect_some(const Context& context, std::uint64_t budget) {
  bool took_from_another = false;
  visit_next_slots(context.region, context.region.header->collect_cursor, budget,
                   [&](std::uint32_t slot) { took_from_another |= collect(context, slot); });
  return took_from_another;
}

void collect_objects(const Context& context) {
  const Table<ObjectRecord>& objects = context.region.objects;
  for (std::uint32_t id = 1; id < objects.used(); ++id) {
    // Without the lock, this read may instead give a link between unused records.
    const std::uint32_t control = objects[id].control;
    if (objects[id].kind != ObjectKind::unused && control < context.region.slots.used()) {
      collect(context, control);
    }
  }
}

void collect_all(const Context& context) {
  collect_objects(context);
  collect_some(context, max_slots);
  Transaction transaction(context);
  merge_across_pools(transaction);
}

void collect_idle(const Context& context, std::uint64_t budget, std::uint32_t min_age) {
  const Region& region = context.region;
  const std::uint32_t now = region.header->tick.load();
  visit_next_slots(region, region.header->sweep_cursor, budget, [&](std::uint32_t slot) {
    if (!looks_free(region, slot)) return;
    StorageRecord& record = region.storages[slot];
    const auto generation = static_cast<std::uint32_t>(generation_of(region, slot) + 1);
    if (record.idle_generation != generation) {
      record.idle_generation.overwrite(generation);
      record.idle_since.overwrite(now);
    } else if (now - record.idle_since >= min_age) {
      collect(context, slot);
    }
  });
}

Hold pin_chunk(const Context& context, std::uint32_t chunk) {
  const Region& region = context.region;
  reserve_records(region);
  Transaction transaction(context);
  Guarded<std::uint32_t>& pin = region.chunks[chunk].pin;
  if (pin == 0) {
    const std::uint32_t slot = take_slot(transaction, StorageKind::pin);
    if (slot == 0) {
      throw LimitError(cat("cannot pin memory: the domain has reached its limit of ",
                           region.slots.limit - 1, " storages"));
    }
    transaction.set(region.storages[slot].tag, chunk);
    transaction.set(pin, slot);
  }
  return add_hold(transaction, pin);
}

}  // namespace tensorlease::detail
