// SPDX-License-Identifier: Apache-2.0
// Opens a cache, reads and fills it, and defines the caches' `ChannelKind`.
#include "cache/cache_state.hpp"

#include <cstring>

#include "channel/guarded_message.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"
#include "tensorlease/ipc/stats_fields.hpp"

namespace tensorlease::detail {

namespace {

// A member that takes the cold lock again at once would keep it from those that sleep.
constexpr Timeout pause_between_turns = std::chrono::microseconds(50);

void repair_cache(Transaction& transaction, std::uint32_t object_id) {
  const CacheTable table(transaction.region, object_id);
  const CacheWriter frees_pending_entry(table, transaction);
}

CacheStats stats_of(const CacheBody& body) {
  CacheStats stats{.name = {},
                   .policy = body.policy == CachePolicy::lru ? CachePolicy::lru : CachePolicy::keep,
                   .capacity = body.capacity,
                   .bytes = body.bytes,
                   .entries = body.entries,
                   .evictions = body.evictions,
                   .rejections = body.rejections.load(),
                   .held = {body.host_storages, body.host_bytes},
                   .device_held = {body.device_storages, body.device_bytes}};
  for (const LookupCounters& counters : body.lookups) {
    stats.hits += counters.hits.load();
    stats.misses += counters.misses.load();
  }
  return stats;
}

std::optional<CacheStats> read_cache_stats(const Region& region, std::uint32_t object_id) {
  return stats_of(CacheTable::body_of(region, object_id));
}

// The body may have served another named object, whose statistics someone may still be reading.
void clear_body(ObjectRecord& object) noexcept {
  auto* words = reinterpret_cast<Guarded<std::uint64_t>*>(object.body.data());
  for (std::size_t at = 0; at < sizeof(CacheBody) / sizeof *words; ++at) words[at].overwrite(0);
}

bool has_lost_storage(const Message& value) {
  return std::ranges::any_of(value, [](const Message::Entry& entry) {
    const LocalHold& local = *StorageAccess::local(entry.tensor.storage());
    return local.data == nullptr && has_device_backend(local.device_type) &&
           device_backend(local.device_type).is_lost(local);
  });
}

}  // namespace

constinit const ChannelKind<CacheStats> cache_kind{.id = ObjectKind{5},
                                                   .noun = "cache",
                                                   .list = &Stats::caches,
                                                   .repair = repair_cache,
                                                   .read_stats = read_cache_stats};

OpenObject open_cache(Member& member, std::string_view name, const CacheOptions& options) {
  const Region& region = member.region();
  if (options.capacity && *options.capacity > max_capacity) {
    throw InvalidArgument(cat("the capacity is ", *options.capacity, " bytes, but the limit is ",
                              format_bytes(max_capacity)));
  }
  const bool temporary = options.temporary.value_or(false);
  const auto format_control = [](std::byte* control) {
    std::memset(control, 0, sizeof(CacheControl));
  };
  const auto format_body = [&](std::uint32_t object_id, std::uint64_t control_offset) {
    clear_body(region.objects[object_id]);
    CacheBody& body = CacheTable::body_of(region, object_id);
    body.policy.overwrite(options.policy.value_or(CachePolicy::lru));
    body.temporary.overwrite(temporary);
    body.has_default_capacity.overwrite(!options.capacity);
    body.capacity.overwrite(options.capacity.value_or(region.capacity() / 2));
    body.control_offset.overwrite(region.offset_of(region.heap) + control_offset);
  };
  OpenObject object = open_object(member, member.context(), cache_kind.id, name,
                                  {sizeof(CacheControl), !temporary, format_control, format_body});

  const CacheBody& body = CacheTable::body_of(region, object.id);
  if (options.capacity && *options.capacity != body.capacity) {
    throw InvalidArgument(
        cat("it exists with capacity ", body.capacity.get(), ", not ", *options.capacity));
  }
  if (options.policy && *options.policy != body.policy) {
    throw InvalidArgument(cat("it exists with policy ", enum_name(body.policy.get()), ", not ",
                              enum_name(*options.policy)));
  }
  check_same_lifetime(options.temporary, body.temporary);
  return object;
}

CacheState::CacheState(Member& member, OpenObject object)
    : member_(member),
      control_storage_(std::move(object.control)),
      table_(member.region(), object.id),
      name_(read_text(member.region().objects[object.id].name)),
      ceiling_(table_.body.capacity) {}

CacheStats CacheState::stats() const {
  member_.check_joined();
  CacheStats stats = stats_of(table_.body);
  stats.name = name_;
  return stats;
}

// Relaxed, here and in `count_rejection`: the counters guard no data.
void CacheState::count_lookup(bool is_hit) const noexcept {
  LookupCounters& own = table_.body.lookups[member_.self().id() % table_.body.lookups.size()];
  (is_hit ? own.hits : own.misses).fetch_add(1, std::memory_order_relaxed);
}

void CacheState::count_rejection() const noexcept {
  table_.body.rejections.fetch_add(1, std::memory_order_relaxed);
}

std::optional<Message> CacheState::get(const HashedKey& key) {
  std::optional<Message> value = read(key);
  count_lookup(value.has_value());
  return value;
}

std::optional<Message> CacheState::read(const HashedKey& key) {
  const Context context = member_.context();
  std::optional<CacheTable::Found> found;
  for (RetryDeadline retries(context);; retries.check()) {
    if (!table_.try_find(key, found)) continue;
    if (!found) return std::nullopt;
    std::optional<Message> value = copy_message(member_, context, found->message, found->holder);
    if (!value) continue;
    // Every use of such a value would throw, so the key is better off without it.
    if (has_lost_storage(*value)) {
      remove(key, found->holder);
      continue;
    }
    if (table_.body.policy == CachePolicy::lru) {
      table_.entries[found->entry].last_use.overwrite(time_of_use() + CacheEntry::used_again);
    }
    if (table_.region.is_guarded()) {
      return guard_message(table_.region, table_.object_id, std::move(value));
    }
    return value;
  }
}

bool CacheState::contains(const HashedKey& key) const {
  std::optional<CacheTable::Found> found;
  for (RetryDeadline retries(member_.context()); !table_.try_find(key, found);) retries.check();
  return found.has_value();
}

std::optional<Message> CacheState::get_or_claim(const HashedKey& key, Timeout timeout,
                                                IfClaimed if_claimed, ClaimRef& claim) {
  using Result = ClaimAttempt::Result;
  const CallDeadline deadline(timeout);
  const bool must_wait = if_claimed == IfClaimed::wait;
  for (bool is_late = false;;) {
    if (std::optional<Message> value = read(key)) {
      count_lookup(true);
      return value;
    }
    ClaimAttempt attempt{};
    std::optional<ClaimWait> wait;
    {
      Transaction transaction(member_.context());
      if (CacheWriter(table_, transaction).contains(key)) continue;
      attempt = is_late ? add_claim(table_, transaction, key.hash)
                        : try_claim(table_, transaction, key.hash);
      if (attempt.result == Result::busy) wait.emplace(table_, transaction, attempt.ref);
    }
    if (!wait || (!must_wait && is_full())) {
      if (attempt.result == Result::taken) claim = attempt.ref;
      count_lookup(false);
      return std::nullopt;
    }
    const auto has_ended = [&] {
      return has_claim_ended(table_, attempt.ref, key.hash) || wait->is_cancelled();
    };
    is_late = !waiter_.wait(table_.body.claim_released, CallDeadline::left(), has_ended);
    if (is_late && must_wait) {
      throw TimeoutError(cat("waited ", format_duration(std::max(timeout, Timeout{0}).count()),
                             " for ", describe_member(table_.region, attempt.ref.owner.id()),
                             ", which is computing it"));
    }
  }
}

// If the computation forked and this process is the child, the claim is the parent's.
void CacheState::release(ClaimRef claim) const noexcept {
  if (claim.owner && claim.owner == member_.self()) release_claim(table_, claim);
}

// Relaxed: the ceiling is only an estimate.
std::uint64_t CacheState::limit() {
  const CacheBody& body = table_.body;
  if (body.has_default_capacity && measurements_.due()) {
    const std::uint64_t spare = member_.spare_bytes(body.bytes);
    ceiling_.store(std::min(body.bytes + spare, body.capacity.get()), std::memory_order_relaxed);
  }
  return ceiling_.load(std::memory_order_relaxed);
}

std::uint64_t CacheState::room() {
  const std::uint64_t most = limit();
  if (table_.body.policy == CachePolicy::lru) return most;
  return most - std::min(most, table_.body.bytes.get());
}

bool CacheState::is_full() {
  const std::uint64_t average = table_.body.bytes / std::max<std::uint64_t>(table_.body.entries, 1);
  return room() <= average;
}

bool CacheState::put(const HashedKey& key, const Message& value, std::optional<ClaimRef> claim) {
  using Outcome = CacheWriter::Outcome;
  const Context context = member_.context();
  OutgoingMessage outgoing(member_, context, value);
  const std::uint64_t most = limit();
  while (true) {
    Outcome outcome{};
    {
      Transaction transaction(context);
      if (claim && !is_current(table_, transaction, *claim)) return false;
      if (!claim) outdate_claims(table_, transaction, key.hash);
      outcome = CacheWriter(table_, transaction).try_put(key, outgoing, most);
    }
    switch (outcome) {
      case Outcome::kept:
        return true;
      case Outcome::rejected:
        count_rejection();
        return false;
      case Outcome::let_others_in:
        sleep_for(pause_between_turns);
        break;
      case Outcome::add_entries:
        table_.entries.grow(member_, context, table_.object_id, 1);
        break;
      case Outcome::add_cells:
        table_.cells.grow(member_, context, table_.object_id,
                          CacheRecord::cells_for(key.bytes.size(), outgoing.size()));
        break;
      case Outcome::add_level:
        add_level(context);
        break;
    }
  }
}

void CacheState::add_level(const Context& context) const {
  const std::uint32_t level = table_.body.level.load();
  // Another member may have added the level since the lock was released.
  if (table_.body.entries < table_.buckets(level).size() || level + 1 == CacheControl::max_levels) {
    return;
  }
  const Storage storage = member_.allocate(context, 2 * table_.buckets(level).size_bytes());
  std::memset(storage.data(), 0, storage.size());
  Transaction transaction(context);
  CacheWriter(table_, transaction).add_level(level + 1, storage);
}

bool CacheState::remove(const HashedKey& key, HoldWord holder) const {
  Transaction transaction(member_.context());
  if (!holder) outdate_claims(table_, transaction, key.hash);
  return CacheWriter(table_, transaction).remove(key, holder);
}

void CacheState::clear() const {
  for (std::uint32_t bucket = 0;; sleep_for(pause_between_turns)) {
    Transaction transaction(member_.context());
    if (bucket == 0) outdate_claims(table_, transaction, std::nullopt);
    bucket = CacheWriter(table_, transaction).clear_some(bucket);
    if (bucket == 0) return;
  }
}

}  // namespace tensorlease::detail
