// SPDX-License-Identifier: Apache-2.0
// The calls that workers make on a cache, and the checks of each result.
#include "stress/cache_route.hpp"

#include <thread>

#include "output.hpp"
#include "stress/audit.hpp"
#include "stress/cache_audit.hpp"

namespace tensorlease::cli {

namespace {

using detail::HoldWord;

// The first keys, one of each kind, are those for which the workers compete.
constexpr std::size_t kinds_of_keys = 4;

struct PlannedFailure : std::exception {};

// The cache has room for the largest tensor, or about a dozen values, and leaves most of the domain
// to the others.
std::uint64_t choose_capacity(const StressOptions& options, const Domain& domain) {
  return std::min(options.max_size + (32 << 10), DomainAuditor(domain).region().capacity() / 8);
}

std::size_t pick_key(RouteUser& user, std::uint64_t odds_of_contended) {
  return user.random.below(user.random.one_in(odds_of_contended) ? kinds_of_keys
                                                                 : CacheLedger::key_count);
}

// A kill is announced before it happens, and a replacement forgets the member before it forgets the
// kill. So in this order of reads, no dead member seems to be alive.
bool is_alive(const Storm& storm, HoldWord member) {
  return std::ranges::any_of(storm.workers, [member](const WorkerState& worker) {
    return worker.kill_method == KillMethod::none && worker.member.load() == member;
  });
}

// Marks a key as being computed by one member, for as long as this object exists.
class ComputationMark : boost::noncopyable {
 public:
  ComputationMark(CacheLedger::Key& key, HoldWord member)
      : key_(key), member_(member), previous_(key.computer.exchange(member)) {
    ++key.computations;
  }
  ~ComputationMark() { key_.computer.compare_exchange_strong(member_, HoldWord()); }

  /// Returns the member whose mark was still on the key, if there was one.
  [[nodiscard]] HoldWord previous() const { return previous_; }

 private:
  CacheLedger::Key& key_;
  HoldWord member_;
  HoldWord previous_;
};

}  // namespace

CacheRoute::CacheRoute(const RouteSetup& setup, const char* name, CachePolicy policy)
    : Route(setup, cat("cache ", detail::quote(name))),
      evicts_(policy == CachePolicy::lru),
      capacity_(choose_capacity(storm_.options, domain_)),
      self_(DomainAuditor(domain_).self()),
      cache_(domain_.cache(name, {.capacity = capacity_, .policy = policy})),
      ledger_(shared_.caches.at(evicts_ ? 0 : 1)) {}

CacheKey CacheRoute::key_at(std::size_t index) {
  const std::size_t number = index / kinds_of_keys;
  const std::string digits = cat(number);
  switch (index % kinds_of_keys) {
    case 0:
      return number;
    case 1:
      return digits;
    case 2:
      return std::as_bytes(std::span(digits));
    default:
      return std::string((CacheKey::max_size >> number % 8) - digits.size(), 'k') + digits;
  }
}

bool CacheRoute::send(RouteUser& user, const CheckedTensors& tensors) {
  if (user.random.one_in(256)) clear(user);
  if (user.random.one_in(4)) remove(user, pick_key(user, 2));
  return put(user, pick_key(user, 4), tensors);
}

std::optional<CheckedTensors> CacheRoute::receive(RouteUser& user) {
  const std::optional<Message> value =
      user.random.one_in(3) ? get_or_compute(user, pick_key(user, 2), user.random.one_in(2))
                            : get(user, pick_key(user, 2));
  if (!value) return std::nullopt;
  return unpack(*value, shared_.corrupt);
}

bool CacheRoute::put(RouteUser& user, std::size_t key, const CheckedTensors& tensors) {
  const bool is_too_large = user.random.one_in(512);
  const std::uint64_t id = storm_.deliveries.begin_send(index_);
  const Message value =
      pack(label_of(key, id), tensors, is_too_large ? capacity_ : pick_padding(user));

  CacheLedger::Key& record = ledger_.keys.at(key);
  const std::uint64_t replaced = record.seen;
  const bool kept =
      during(user, activity_of_storing(value), [&] { return cache_.put(key_at(key), value); });
  record.outdated = replaced;
  // A value that was not kept must never be found.
  (kept ? record.seen : record.outdated) = id + 1;
  if (kept && is_too_large) {
    storm_.fail(shared_.miscounted, name(), " kept a value that is larger than its capacity");
  }
  return kept;
}

void CacheRoute::remove(RouteUser& user, std::size_t key) {
  CacheLedger::Key& record = ledger_.keys.at(key);
  const std::uint64_t removed = record.seen;
  during(user, Activity::removing, [&] { cache_.remove(key_at(key)); });
  record.outdated = removed;
}

void CacheRoute::clear(RouteUser& user) {
  std::array<std::uint64_t, CacheLedger::key_count> removed{};
  for (std::size_t key = 0; key < removed.size(); ++key)
    removed.at(key) = ledger_.keys.at(key).seen;
  during(user, Activity::removing, [&] { cache_.clear(); });
  for (std::size_t key = 0; key < removed.size(); ++key) {
    ledger_.keys.at(key).outdated = removed.at(key);
  }
}

std::optional<Message> CacheRoute::get(RouteUser& user, std::size_t key) {
  const std::uint64_t outdated = ledger_.keys.at(key).outdated;
  ++ledger_.lookups;
  std::optional<Message> value =
      during(user, Activity::reading, [&] { return cache_.get(key_at(key)); });
  ++(value ? ledger_.hits : ledger_.misses);
  if (value) check_value(key, *value, outdated);
  return value;
}

std::optional<Message> CacheRoute::get_or_compute(RouteUser& user, std::size_t key,
                                                  bool is_patient) {
  // A patient call waits in slices, so that a stuck key is reported before a stuck thread is.
  constexpr int slices = 8;
  const CacheLedger::Key& record = ledger_.keys.at(key);
  const std::uint64_t outdated = record.outdated;
  const std::uint64_t computations = record.computations;
  const Timeout timeout =
      is_patient ? from_seconds(storm_.options.patience) / slices : pick_wait(user);
  std::optional<Message> computed;
  const auto function = [&] {
    computed = during(user, Activity::computing, [&] { return compute(user, key); });
    user.thread.activity = activity_of_storing(*computed);
    return *computed;
  };

  for (int slice = 1;; ++slice, ++user.thread.steps) {
    try {
      ++ledger_.lookups;
      Message value = during(user, Activity::reading,
                             [&] { return cache_.get_or_compute(key_at(key), function, timeout); });
      ++(computed ? ledger_.misses : ledger_.hits);
      // A call that computed may still return a value that was put meanwhile.
      if (!computed || id_of(value) != id_of(*computed)) check_value(key, value, outdated);
      return value;
    } catch (const PlannedFailure&) {
      ++ledger_.misses;
      return std::nullopt;
    } catch (const TimeoutError&) {
      if (!is_patient || record.computations != computations) return std::nullopt;
      if (slice == slices) throw;
    }
  }
}

Message CacheRoute::compute(RouteUser& user, std::size_t key) {
  const ComputationMark mark(ledger_.keys.at(key), self_);
  if (mark.previous() && is_alive(storm_, mark.previous())) {
    storm_.fail(shared_.computed_twice, "two live callers computed key ", key, " of ", name(),
                " at once");
  } else if (mark.previous()) {
    ++shared_.cache_takeovers;
  }
  // A death or a pause here leaves other callers waiting for this one.
  detail::critical_window();
  if (user.random.one_in(16)) std::this_thread::sleep_for(microseconds(user.random.spread(1, 500)));
  if (user.random.one_in(8)) throw PlannedFailure();

  const std::uint64_t size = user.random.spread(storm_.options.min_size, storm_.options.max_size);
  CheckedTensors tensors;
  tensors.emplace_back(domain_, size, user.random.next(), shared_.corrupt);
  return pack(label_of(key, storm_.deliveries.begin_send(index_)), tensors, pick_padding(user));
}

// Checks a value that was found in the cache. `outdated` must have been read before the lookup.
void CacheRoute::check_value(std::size_t key, const Message& value, std::uint64_t outdated) {
  const std::optional<std::uint64_t> id = check_hit(storm_, index_, cache_, key, value);
  if (!id) return;
  if (*id + 1 == outdated) {
    storm_.fail(shared_.disordered, name(), " has a replaced or removed value under key ", key);
  } else {
    ledger_.keys.at(key).seen = *id + 1;
  }
}

// Tells whether a put will have to evict, as far as the statistics show beforehand. It also checks
// the capacity, in the midst of the other workers' changes.
Activity CacheRoute::activity_of_storing(const Message& value) const {
  std::uint64_t bytes = value.payload().size();
  for (const auto& [name, tensor] : value) bytes += tensor.nbytes();
  const CacheStats stats = cache_.stats();
  check_capacity(storm_, stats);
  const bool needs_room = bytes < capacity_ && stats.bytes + bytes > capacity_;
  return evicts_ && needs_room ? Activity::evicting : Activity::filling;
}

// A lookup that was killed or failed may or may not have been counted.
void CacheRoute::check_lookups(const CacheStats& stats) const {
  if (stats.hits < ledger_.hits || stats.misses < ledger_.misses ||
      stats.hits + stats.misses > ledger_.lookups) {
    storm_.fail(shared_.miscounted, name(), " counts ", stats.hits, " hits and ", stats.misses,
                " misses, but of ", ledger_.lookups.load(), " lookups, ", ledger_.hits.load(),
                " hit and ", ledger_.misses.load(), " missed");
  }
}

void CacheRoute::drain(RouteUser& user) {
  std::vector<Message> values;
  for (std::size_t key = 0; key < CacheLedger::key_count; ++key) {
    std::optional<Message> value = get(user, key);
    if (cache_.contains(key_at(key)) != value.has_value()) {
      storm_.fail(shared_.miscounted, "`contains` and `get` disagree on key ", key, " of ", name());
    }
    if (!value) continue;
    unpack(*value, shared_.corrupt);
    values.push_back(std::move(*value));
  }
  const CacheStats stats = cache_.stats();
  check_lookups(stats);
  shared_.cache_evictions += stats.evictions;
  shared_.cache_rejections += stats.rejections;
  if (!evicts_ && stats.evictions != 0) {
    storm_.fail(shared_.miscounted, name(), " evicted ", stats.evictions, " values");
  }
  if (!check_contents(storm_, stats, values)) return;

  // A key with a value could hide a claim that was never released, so each key is removed first.
  for (std::size_t key = 0; key < CacheLedger::key_count; ++key) {
    remove(user, key);
    try {
      cache_.get_or_compute(
          key_at(key), [] { return Message(); }, from_seconds(storm_.options.patience));
    } catch (const TimeoutError& error) {
      storm_.fail(shared_.wedged, error.what());
      break;
    }
  }
  clear_and_check(storm_, cache_);
}

}  // namespace tensorlease::cli
