// SPDX-License-Identifier: Apache-2.0
// The steps that an allocation tries in turn, its error messages, and the sweep.
#include "memory/allocator.hpp"

#include "memory/registry.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// An unheld storage is freed after this many ticks, and its chunks are punched after as many more.
constexpr std::uint32_t idle_ticks = 8;
constexpr std::uint64_t slots_per_sweep = 1 << 15;
constexpr std::uint64_t chunks_per_sweep = 256;

constexpr std::string_view shm_is_full = "/dev/shm is full";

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
                                      std::uint64_t size, std::string_view cause) {
  const Region& region = context.region;
  const bool shm_is_short = region.room_in_backing().value_or(size) < size || cause == shm_is_full;
  throw OutOfMemory(cat("cannot allocate ", size, " bytes (", format_bytes(size), "): ", cause,
                        ". ", describe_room(context), ". ", hooks.describe_holders(region),
                        ". Release tensors, or ",
                        shm_is_short ? "enlarge /dev/shm or set TENSORLEASE_BACKING=memfd"
                                     : "raise TENSORLEASE_CAPACITY or the memory limit"));
}

}  // namespace

FreeSpace measure_free_space(const Context& context) {
  FreeSpace space;
  for_each_free_extent(Transaction(context), cache_line, [&space](const Extent& extent) {
    space.total += extent.size;
    space.largest = std::max(space.largest, extent.size.get());
  });
  return space;
}

Hold Allocator::allocate(const Context& context, std::uint64_t size) {
  const Region& region = context.region;
  if (size > region.capacity()) {
    reap_dead_members(region);
    throw_out_of_memory(context, hooks_, size, "that is more than the capacity");
  }
  try {
    Hold hold = attempt(context, size, Search::quick, Pages::committed_only);
    if (hold.word == nullptr) hold = grow_instead_of_collecting(context, size);
    if (hold.word != nullptr) return hold;

    if (reap_limiter_.due()) reap_and_repair(context);
    // Checking one slot for each cache line of growth costs far less than the growth.
    const bool took_from_another = collect_some(context, std::max(size, chunk_size) / cache_line);
    hold = attempt(context, size, Search::quick, Pages::may_grow);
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
    trim(context);
    try {
      if (const Hold hold = attempt_own_pool_first(context, size); hold.word) return hold;
    } catch (const OutOfPages& error) {
      trim(context);
      throw_out_of_memory(context, hooks_, size, error.what());
    }
  }
  if (region.slots.used() == region.slots.limit && region.slots.state->first_unused == 0) {
    throw LimitError(cat("cannot allocate ", size, " bytes: the domain has reached its limit of ",
                         region.slots.limit - 1, " storages. ", hooks_.describe_holders(region)));
  }
  throw_out_of_memory(context, hooks_, size, "the domain is full");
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
    if (hold.word == nullptr) return {};
  }
  try {
    // Refuse at once, rather than first fill /dev/shm, which other programs use too.
    if (missing > chunk_size && region.room_in_backing().value_or(missing) < missing) {
      throw OutOfPages(std::string(shm_is_full));
    }
    pager_.prepare(context, region.storages[hold.slot].offset, need.bytes);
  } catch (...) {
    release_after_wait(context, hold);
    throw;
  }
  return hold;
}

std::uint64_t Allocator::trim(const Context& context) {
  reap_and_repair(context);
  collect_all(context);
  const std::uint64_t stray = recover_stray_pages(context);
  return stray + punch_free_chunks(context, 0, context.region.chunks.size());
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
  punch_free_chunks(context, idle_ticks, chunks_per_sweep);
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
