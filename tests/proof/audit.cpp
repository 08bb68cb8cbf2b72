// SPDX-License-Identifier: Apache-2.0
// This file has the checks of a domain's file. They do not rely on the code that they check.
#include "proof/audit.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <set>

#include "memory/heap.hpp"
#include "proof/record_checker.hpp"
#include "queue/task_table.hpp"
#include "tensorlease/core/holds.hpp"
#include "topic/log.hpp"

namespace tensorlease::test {

using namespace detail;

namespace {

void audit_free_lists(const Region& region, std::set<std::uint32_t> unlisted) {
  for (std::uint32_t id = 0; id < pool_count; ++id) {
    const Pool& pool = region.header->pools[id];
    for (std::uint32_t group = 0; group < size_classes; ++group) {
      const std::uint32_t first = pool.free_extents[group];
      const bool marked = (pool.occupied_classes[group / 64] >> (group % 64) & 1) != 0;
      if (first == 0 && !marked) continue;
      require(first != 0 && marked, "the bitmap of pool ", id, " is wrong about class ", group);
      for (std::uint32_t index = first, previous = 0; index != 0;) {
        require(unlisted.erase(index) == 1, "extent ", index, " is listed twice, or is not free");
        const Extent& extent = region.extents[index];
        require(extent.pool == id && size_class(extent.size) == group &&
                    extent.previous_free == previous,
                "extent ", index, " is wrongly linked into class ", group, " of pool ", id);
        previous = std::exchange(index, extent.next_free);
      }
    }
  }
  require(unlisted.empty(), unlisted.size(), " free extents are on no list");
}

void audit_pools(const Region& region) {
  std::array<std::uint64_t, pool_count> bytes{};
  for (std::uint32_t index = 1; index != 0; index = region.extents[index].after) {
    const Extent& extent = region.extents[index];
    bytes.at(extent.pool) += extent.size;
    if (extent.is_free == 0) continue;
    bool in_a_used_arena = false;
    for (const std::uint32_t other : {extent.before.get(), extent.after.get()}) {
      if (other == 0 || region.extents[other].pool != extent.pool) continue;
      require(region.extents[other].is_free == 0, "free extent ", index, " is unmerged");
      in_a_used_arena = true;
    }
    require(in_a_used_arena || extent.pool == main_pool, "free arena ", index,
            " was not given back");
  }
  for (std::uint32_t id = 0; id < pool_count; ++id) {
    require(region.header->pools[id].bytes == bytes.at(id), "pool ", id, " miscounts its bytes");
  }
}

// Returns the extents that are taken.
std::set<std::uint32_t> audit_heap(const Region& region) {
  std::set<std::uint32_t> free;
  std::set<std::uint32_t> taken;
  RecordChecker checker("extent", region.extents.used());
  std::uint64_t end = 0;
  std::uint32_t before = 0;
  // A merge keeps the lower record, so the first extent ever made stays first.
  checker.follow(1, region.extents, &Extent::after, [&](std::uint32_t index) {
    const Extent& extent = region.extents[index];
    require(extent.offset == end && extent.size != 0 && extent.before == before, "extent ", index,
            " does not follow extent ", before);
    (extent.is_free != 0 ? free : taken).insert(index);
    end += extent.size;
    before = index;
  });
  require(end == region.capacity(), "the extents cover ", end, " of ", region.capacity(), " bytes");
  checker.finish(region.extents, &Extent::next_free);
  audit_free_lists(region, std::move(free));
  audit_pools(region);
  return taken;
}

void audit_storages(const Region& region, std::set<std::uint32_t> unowned) {
  RecordChecker slots("slot", region.slots.used());
  RecordChecker blocks("overflow block", region.overflow.used());
  for (std::uint32_t slot = 1; slot < region.slots.used(); ++slot) {
    const StorageRecord& record = region.storages[slot];
    const std::uint32_t overflow = region.slots[slot].overflow.load();
    if (record.kind == StorageKind::unused) {
      require(overflow == 0, "unused slot ", slot, " has overflow blocks");
      continue;
    }
    slots.found(slot);
    blocks.follow(overflow, region.overflow, &Slot::overflow, [](std::uint32_t) {});
    if (record.kind == StorageKind::pin) {
      require(region.chunks[record.tag].pin == slot, "pin ", slot, " is not its chunk's");
      continue;
    }
    require(unowned.erase(record.extent) == 1, "slot ", slot, " has no extent of its own");
    const Extent& extent = region.extents[record.extent];
    require(record.offset == extent.offset && record.size <= extent.size, "slot ", slot,
            " lies outside its extent");
    require(record.kind != StorageKind::control || region.objects[record.tag].control == slot,
            "control storage ", slot, " is not its named object's");
  }
  require(unowned.empty(), unowned.size(), " taken extents belong to no storage");
  slots.finish(region.storages, &StorageRecord::tag);
  blocks.finish(region.overflow, &Slot::overflow);
}

void audit_objects(const Region& region) {
  RecordChecker checker("named object", region.objects.used());
  for (std::uint32_t id = 1; id < region.objects.used(); ++id) {
    const ObjectRecord& object = region.objects[id];
    if (object.kind == ObjectKind::unused) continue;
    checker.found(id);
    const StorageRecord& control = region.storages[object.control];
    require(control.kind == StorageKind::control && control.tag == id, "named object ", id,
            " has no control storage");
  }
  checker.finish(region.objects, &ObjectRecord::control);
}

void audit_chunks(const Region& region) {
  std::uint64_t least = region.registry_bytes();
  // A member may have died between committing a step of a table and recording that.
  std::uint64_t most = least + region.header->committed_table_bytes.size() * (64 << 10);
  for (std::uint32_t index = 0; index < region.chunks.size(); ++index) {
    const HoldWord state = region.chunks[index].state.load();
    const auto start = static_cast<off_t>(region.offset_of(region.heap) + index * chunk_size);
    const auto end = static_cast<off_t>(start + chunk_size);
    if (state == Chunk::empty) {
      const off_t data = lseek(region.fd(), start, SEEK_DATA);
      require(data < 0 || data >= end, "empty chunk ", index, " has pages");
      continue;
    }
    require(index < region.header->bottom_chunks_used.load() ||
                region.chunks.size() - index <= region.header->top_chunks_used.load(),
            "chunk ", index, " is beyond the marks");
    most += chunk_size;
    if (state != Chunk::committed) continue;
    require(lseek(region.fd(), start, SEEK_HOLE) >= end, "committed chunk ", index, " has a hole");
    least += chunk_size;
  }
  const std::uint64_t actual = region.committed_bytes();
  require(least <= actual && actual <= most, "the file takes ", actual, " bytes, not ", least,
          " to ", most);
}

// This asks the kernel, so as not to trust the code that reaps.
bool is_alive(const Region& region, std::uint32_t id) {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  lock.l_start = id;
  lock.l_len = 1;
  return fcntl(region.fd(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

// Adds the hold words of a queue's tasks, each of which must wait or have a live taker.
void audit_tasks(const Ring& ring, std::set<std::uint64_t>& waiting) {
  using State = TaskWord::State;
  const TaskTable tasks(ring);
  for (std::uint32_t index = 0; index < tasks.size(); ++index) {
    const TaskWord word = tasks.record(index).word.load();
    if (word.state() == State::free) continue;
    require(word.state() == State::waiting ||
                (word.state() == State::running && is_alive(ring.region(), word.member_id())),
            "task record ", index, " is still busy");
    waiting.insert(tasks.holder(index).bits());
  }
}

// Returns the hold words of the messages that wait, and of the unfinished tasks.
std::set<std::uint64_t> audit_cells(const Region& region) {
  std::set<std::uint64_t> waiting;
  for (std::uint32_t id = 1; id < region.objects.used(); ++id) {
    if (region.objects[id].kind != queue_kind.id) continue;
    audit_tasks(Ring(region, id), waiting);
    const QueueBody& body = Ring(region, id).body();
    std::uint64_t count = body.cells;
    for (const Level& level : body.levels) {
      if (level.offset.load() == 0) break;
      const auto* cells = reinterpret_cast<const Cell*>(region.base() + level.offset.load());
      for (std::uint64_t index = 0; index < count; ++index) {
        const Stamp stamp = cells[index].stamp.load();
        require(!stamp.is_busy(), "cell ", index, " of queue ", id, " is still busy");
        if (stamp.state() != Stamp::State::full) continue;
        waiting.insert(HoldWord(HoldWord::Kind::message, id, level.first_serial + index).bits());
      }
      count *= 2;
    }
  }
  return waiting;
}

bool is_log(const ObjectRecord& object) {
  return object.kind == topic_kind.id || object.kind == catalog_entry_kind.id;
}

// Adds the hold words of the messages that logs keep, which must be exactly the messages that can
// still be read.
void audit_logs(const Region& region, std::set<std::uint64_t>& waiting) {
  for (std::uint32_t id = 1; id < region.objects.used(); ++id) {
    if (!is_log(region.objects[id])) continue;
    const LogBody& body = Log(region, id).body();
    require(!body.writer.load(), "log ", id, " still has a writer");
    const std::uint64_t head = region.objects[id].floor.load() - body.first_serial;
    const std::uint64_t tail = body.tail.load();
    if (body.policy == TopicPolicy::latest) {
      require(tail - head <= 1, "log ", id, " keeps ", tail - head, " latest messages");
    } else {
      const std::byte* cells_end =
          region.base() + body.control_offset + body.cells * sizeof(SharedMessage);
      std::uint64_t slowest = tail;
      for (const SubscriberSlot& subscriber :
           std::span(reinterpret_cast<const SubscriberSlot*>(cells_end),
                     body.subscriber_slots_used.load())) {
        const HoldWord owner = subscriber.owner.load();
        if (!owner || is_reaped(region, owner) || !is_alive(region, owner.id())) continue;
        slowest = std::min(slowest, subscriber.cursor.load());
      }
      require(head == slowest, "log ", id, " starts at message ", head, ", not ", slowest);
    }
    for (std::uint64_t number = head; number < tail; ++number) {
      waiting.insert(HoldWord(HoldWord::Kind::message, id, body.first_serial + number).bits());
    }
  }
}

bool has_holder(const Region& region, HoldWord word, const std::set<std::uint64_t>& waiting) {
  switch (word.kind()) {
    case HoldWord::Kind::member:
      return is_alive(region, word.id());
    case HoldWord::Kind::message:
      return waiting.contains(word.bits());
    case HoldWord::Kind::ticket:
      return region.objects[word.id()].kind == ObjectKind::scope;
    default:
      return false;
  }
}

}  // namespace

bool has_message_hold(const Region& region) {
  bool found = false;
  for (std::uint32_t slot = 1; slot < region.slots.used(); ++slot) {
    for_each_hold(region, slot,
                  [&found](HoldWord word) { found |= word.kind() == HoldWord::Kind::message; });
  }
  return found;
}

bool has_writer(const Region& region) {
  for (std::uint32_t id = 1; id < region.objects.used(); ++id) {
    if (is_log(region.objects[id]) && Log(region, id).body().writer.load()) return true;
  }
  return false;
}

void audit_structure(const Context& context) {
  const Region& region = context.region;
  const Transaction recovers_the_journal(context);
  audit_storages(region, audit_heap(region));
  audit_objects(region);
  audit_chunks(region);
}

void audit_recovered(const Context& context) {
  audit_structure(context);
  const Region& region = context.region;
  std::set<std::uint64_t> waiting = audit_cells(region);
  audit_logs(region, waiting);
  waiting.merge(audit_caches(region));
  require(!has_claim(region), "a claim is left");
  for (std::uint32_t slot = 1; slot < region.slots.used(); ++slot) {
    for_each_hold(region, slot, [&](HoldWord word) {
      require(region.storages[slot].kind != StorageKind::unused, "unused slot ", slot, " is held");
      require(has_holder(region, word, waiting), "slot ", slot, " has a hold of kind ",
              static_cast<int>(word.kind()), " whose holder is gone");
    });
  }
}

void audit_empty(const Context& context) {
  audit_recovered(context);
  const Region& region = context.region;
  for (std::uint32_t slot = 1; slot < region.slots.used(); ++slot) {
    require(region.storages[slot].kind == StorageKind::unused, "slot ", slot, " has leaked");
  }
  for (const Chunk& chunk : region.chunks) {
    require(chunk.state.load() == Chunk::empty, "a chunk was not given back");
  }
}

}  // namespace tensorlease::test
