// SPDX-License-Identifier: Apache-2.0
// The steps that an allocation tries in turn, its error messages, and the sweep.
#include "memory/allocator.hpp"

#include "memory/registry.hpp"
#include "memory/retention.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/core/tsan_annotations.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::uint64_t slots_per_sweep = 1 << 15;
constexpr std::uint64_t chunks_per_sweep = 256;

constexpr std::string_view shm_is_full = "/dev/shm is full";
constexpr std::string_view shm_would_be_full = "that would leave less than a sixteenth of /dev/shm";

bool backing_lacks(const Region& region, std::uint64_t bytes) noexcept {
  return region.room_in_backing().value_or(bytes) < bytes;
}

std::string describe_room(const Context& context) {
  const Region& region = context.region;
  const auto [free, largest] = measure_free_space(context);
  std::string text =
      cat(format_bytes(free), " of the domain's ", format_bytes(region.capacity()), " is free");
  if (largest != free) text += cat(", at most ", format_bytes(largest), " in one piece");
  if (const auto room = region.room_in_backing()) {
    text += cat(", and /dev/shm has ", format_bytes(*room), " free");
  }
  return text;
}

[[noreturn]] void throw_out_of_memory(const Context& context, const ObjectHooks& hooks,
                                      std::string_view verb, std::uint64_t size,
                                      std::string_view cause) {
  const Region& region = context.region;
  const bool shm_is_short =
      backing_lacks(region, size) || cause == shm_is_full || cause == shm_would_be_full;
  throw OutOfMemory(cat("cannot ", verb, " ", size, " bytes (", format_bytes(size), "): ", cause,
                        ". ", describe_room(context), ". ", hooks.describe_holders(region),
                        ". Release tensors, or ",
                        shm_is_short ? "enlarge /dev/shm or set TENSORLEASE_BACKING=memfd"
                                     : "raise TENSORLEASE_CAPACITY or the memory limit"));
}

}  // namespace

FreeSpace measure_free_space(const Context& context, std::uint64_t smallest_hole) {
  FreeSpace space;
  for_each_free_extent(Transaction(context), smallest_hole, [&space](const Extent& extent) {
    space.total += extent.size;
    space.largest = std::max(space.largest, extent.size.get());
  });
  return space;
}

Hold Allocator::allocate(const Context& context, std::uint64_t size) {
  const Hold hold = find_room(context, size, "allocate");
  annotate_heap_acquire();
  return hold;
}

// A storage keeps the range while its pages are committed and marked. If this member dies, that
// storage is collected like any other.
void Allocator::reserve(const Context& context, std::uint64_t size) {
  if (size == 0) return;
  const Region& region = context.region;
  // Collecting first lets the reservation use the pages that the domain has already.
  collect_all(context);
  const Hold hold = find_room(context, size, "reserve");
  const bool is_refused = is_backing_nearly_full(region);
  if (!is_refused) reserve_chunks(region, region.storages[hold.slot].offset, size);
  hold.release();
  collect_all(context);
  if (!is_refused) return;
  give_back_all(context);
  throw_out_of_memory(context, hooks_, "reserve", size, shm_would_be_full);
}

Hold Allocator::find_room(const Context& context, std::uint64_t size, std::string_view verb) {
  const Region& region = context.region;
  if (size > region.capacity()) {
    reap_dead_members(region);
    throw_out_of_memory(context, hooks_, verb, size, "that is more than the capacity");
  }
  try {
    Hold hold = attempt(context, size, Search::quick, Pages::committed_only);
    // Searching for unheld storages before each small storage of a reservation would be too slow.
    if (hold.word == nullptr && size < smallest_large_size) {
      hold = attempt_in_kept_chunks(context, size);
    }
    if (hold.word == nullptr) hold = grow_instead_of_collecting(context, size);
    if (hold.word != nullptr) return hold;

    if (reap_limiter_.due()) reap_and_repair(context);
    // Checking one slot for each cache line of growth costs far less than the growth.
    const bool took_from_another = collect_some(context, std::max(size, chunk_size) / cache_line);
    hold = attempt_in_kept_chunks(context, size);
    if (hold.word == nullptr) hold = attempt(context, size, Search::quick, Pages::may_grow);
    if (hold.word != nullptr) {
      if (took_from_another) history_.note_taken_from_another(Footprint(size).bytes);
      return hold;
    }
    reap_and_repair(context);
    collect_all(context);
    hold = attempt_own_pool_first(context, size);
    if (hold.word != nullptr) return hold;
  } catch (const OutOfPages&) {
    // Punching free chunks elsewhere in the heap may release the pages that this allocation needs.
    give_back_all(context);
    try {
      if (const Hold hold = attempt_own_pool_first(context, size); hold.word) return hold;
    } catch (const OutOfPages& error) {
      give_back_all(context);
      throw_out_of_memory(context, hooks_, verb, size, error.what());
    }
  }
  if (region.slots.used() == region.slots.limit && region.slots.state->first_unused == 0) {
    throw LimitError(cat("cannot ", verb, " ", size, " bytes: the domain has reached its limit of ",
                         region.slots.limit - 1, " storages. ", hooks_.describe_holders(region)));
  }
  throw_out_of_memory(context, hooks_, verb, size, "the domain is full");
}

Hold Allocator::grow_instead_of_collecting(const Context& context, std::uint64_t size) {
  if (!history_.should_grow(Footprint(size).bytes)) return {};
  Hold hold;
  try {
    hold = attempt(context, size, Search::quick, Pages::may_grow);
  } catch (const OutOfPages&) {
    hold = {};  // Collecting may still find room.
  }
  if (hold.word == nullptr) history_.note_refusal();
  return hold;
}

// When memory is short, room in another pool's committed chunks is better than a new chunk.
Hold Allocator::attempt_own_pool_first(const Context& context, std::uint64_t size) {
  for (const Pages pages : {Pages::committed_only, Pages::may_grow}) {
    for (const Search search : {Search::quick, Search::anywhere}) {
      if (const Hold hold = attempt(context, size, search, pages); hold.word) return hold;
    }
  }
  return {};
}

Hold Allocator::attempt(const Context& context, std::uint64_t size, Search search, Pages pages) {
  const Region& region = context.region;
  const Footprint need(size);
  reserve_records(region);
  Hold hold;
  std::uint64_t missing = 0;
  {
    Transaction transaction(context);
    const std::optional<Fit> fit = find_fit(transaction, need, search);
    if (!fit) return {};
    missing = missing_bytes(region, fit->offset, need.bytes);
    if (missing != 0 && pages == Pages::committed_only) return {};
    hold = create_storage(transaction, *fit, size);
  }
  return prepare_pages(context, hold, missing);
}

// Tries every place that needs no new pages, even if it is not the best fit.
Hold Allocator::attempt_in_kept_chunks(const Context& context, std::uint64_t size) {
  const Footprint need(size);
  const bool has_reserved = context.region.header->retention.has_reserved.load() != 0;
  if (!has_reserved && pool_for(need.bytes) != main_pool) return {};
  Hold hold;
  {
    Transaction transaction(context);
    if (const auto fit = find_committed_fit(transaction, need)) {
      hold = create_storage(transaction, *fit, size);
    }
  }
  return prepare_pages(context, hold, 0);
}

// Commits and maps the pages of a new storage, if there is one. If this throws, the hold is
// released.
Hold Allocator::prepare_pages(const Context& context, Hold hold, std::uint64_t missing) {
  if (hold.word == nullptr) return {};
  const Region& region = context.region;
  const StorageRecord& record = region.storages[hold.slot];
  try {
    // Refuse at once, rather than first fill /dev/shm, which other programs use too.
    if (missing > chunk_size && backing_lacks(region, missing)) {
      throw OutOfPages(std::string(shm_is_full));
    }
    pager_.prepare(context, record.offset, Footprint(record.size).bytes);
  } catch (...) {
    release_after_wait(context, hold);
    throw;
  }
  return hold;
}

std::uint64_t Allocator::trim(const Context& context) {
  const std::uint64_t bytes = give_back_all(context);
  reset_retention(context.region);
  return bytes;
}

std::uint64_t Allocator::give_back_all(const Context& context) {
  reap_and_repair(context);
  collect_all(context);
  std::uint64_t bytes = recover_stray_pages(context);
  for (const std::uint32_t index : list_idle_chunks(context, 0)) {
    if (punch_if_idle(context, index, 0)) bytes += chunk_size;
  }
  return bytes;
}

void Allocator::sweep(const Context& context) {
  // The member that finds the tick unchanged since its last call does the work.
  std::atomic<std::uint32_t>& tick = context.region.header->tick;
  std::uint32_t seen = last_tick_.load();
  const bool is_my_turn = tick.compare_exchange_strong(seen, seen + 1);
  last_tick_.store(is_my_turn ? seen + 1 : seen);
  if (!is_my_turn) return;

  reap_and_repair(context);
  collect_objects(context);
  collect_idle(context, slots_per_sweep, idle_ticks);
  punch_unwanted_chunks(context, chunks_per_sweep);
}

void Allocator::reap_and_repair(const Context& context) {
  reap_dead_members(context.region);
  std::atomic<std::uint64_t>& repaired = context.region.header->departures_repaired;
  const std::uint64_t departures = count_departures(context.region);
  if (repaired.load() == departures) return;
  hooks_.repair(context);
  repaired.store(departures);
}

}  // namespace tensorlease::detail
