// SPDX-License-Identifier: Apache-2.0
// This file implements an actor's calls on its cache.
#include <unistd.h>

#include "cache/cache_table.hpp"
#include "proof/actor.hpp"
#include "proof/audit.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"

namespace tensorlease::test {

using namespace detail;

namespace {

// The keys share the first bucket of level 0, and each has a bucket of its own at level 2.
const CacheKey& key_numbered(std::size_t number) {
  static const std::vector<CacheKey> keys = [] {
    constexpr std::uint64_t buckets = CacheControl::first_buckets;
    std::vector<CacheKey> found;
    for (int candidate = 0; found.size() < cache_keys; ++candidate) {
      const CacheKey key(cat("key ", candidate));
      const std::uint64_t hash = HashedKey(CacheAccess::bytes_of(key)).hash;
      if (hash % (4 * buckets) == found.size() * buckets) found.push_back(key);
    }
    return found;
  }();
  return keys.at(number);
}

// A payload repeats one byte, which names both the key and the write in that key's history.
static_assert(cache_keys * History::max_writes <= 256);

}  // namespace

// In a cache that may fill, a put may evict any other key, and its own key if it is not kept.
bool Actor::record_put(std::size_t key, std::size_t payload,
                       const std::function<bool(const Message&)>& store) {
  History& history = ledger_->keys.at(key).history;
  const std::size_t id = history.begin_write();
  std::vector<std::size_t> removals;
  if (cache_may_fill_) {
    for (Ledger::Key& each : ledger_->keys) removals.push_back(each.history.begin_write(true));
  }
  const auto end = [&](bool kept, bool removed) {
    history.end_write(id, kept);
    for (std::size_t other = 0; other < removals.size(); ++other) {
      History& others = ledger_->keys[other].history;
      other == key ? others.end_write(removals[other], removed)
                   : others.end_uncertain_write(removals[other]);
    }
  };
  try {
    const auto byte = static_cast<char>(key * History::max_writes + id);
    const bool kept = store(message_of_held(std::string(payload, byte)));
    end(kept, !kept);
    return kept;
  } catch (const TimeoutError&) {
    end(false, false);
    throw;
  }
}

bool Actor::put(std::size_t key, std::size_t payload) {
  const bool kept = record_put(
      key, payload, [&](const Message& value) { return cache().put(key_numbered(key), value); });
  require(kept || cache_may_fill_, "a cache with room refused a value");
  return kept;
}

void Actor::check_value(std::size_t key, const std::optional<Message>& value,
                        History::Moment began) {
  History::Found found;
  if (value) {
    const std::size_t byte = hold(*value);
    require(byte / History::max_writes == key, "key ", key, " has another key's value");
    found = byte % History::max_writes;
  }
  ledger_->keys.at(key).history.check_entry(found, began);
}

void Actor::look_up(std::size_t key) {
  const History::Moment began = ledger_->keys.at(key).history.now();
  try {
    check_value(key, cache().get(key_numbered(key)), began);
  } catch (const TimeoutError& error) {
    throw Violation(cat("a lookup waited: ", error.what()));
  }
}

void Actor::begin_computing(std::size_t key) {
  Ledger::Key& record = ledger_->keys.at(key);
  const pid_t other = std::exchange(record.computer, getpid());
  require(other == 0 || getpgid(other) < 0, "two live members compute key ", key);
  // Only a plain put can give the key a value after the claim.
  require(!record.is_computed, "key ", key, " is computed again, though it has a value");
}

void Actor::get_or_compute(std::size_t key, const std::function<void()>& meanwhile) {
  Ledger::Key& record = ledger_->keys.at(key);
  const History::Moment began = record.history.now();
  std::optional<Message> result;
  bool has_computed = false;
  const bool is_own = record_put(key, 8, [&](const Message& value) {
    const auto compute = [&] {
      begin_computing(key);
      meanwhile();
      has_computed = true;
      return value;
    };
    result = cache().get_or_compute(key_numbered(key), compute, Timeout{0});
    return result->payload() == value.payload();
  });
  // The claim must last until the value is in place, so the computation counts until here.
  if (has_computed) record.computer = 0;
  if (is_own) record.is_computed = true;
  check_value(key, result, began);
}

void Actor::claim(std::size_t key) {
  require(!claim_.emplace(cache(), key_numbered(key)).get_or_claim(Timeout{0}), "key ", key,
          " has a value");
  begin_computing(key);
  claimed_ = &ledger_->keys.at(key);
}

void Actor::abandon_claim() {
  if (claimed_ != nullptr) std::exchange(claimed_, nullptr)->computer = 0;
  claim_.reset();
}

void Actor::remove_key(std::size_t key) {
  Ledger::Key& record = ledger_->keys.at(key);
  const std::size_t id = record.history.begin_write(true);
  record.is_computed = false;
  try {
    cache().remove(key_numbered(key));
  } catch (const TimeoutError&) {
    record.history.end_write(id, false);
    throw;
  }
  record.history.end_write(id, true);
}

void Actor::clear_cache() {
  std::vector<std::size_t> removals;
  for (Ledger::Key& record : ledger_->keys) {
    removals.push_back(record.history.begin_write(true));
    record.is_computed = false;
  }
  ledger_->fillers = 0;
  cache().clear();
  for (std::size_t key = 0; key < cache_keys; ++key) {
    ledger_->keys[key].history.end_write(removals[key], true);
  }
}

void Actor::add_fillers(std::size_t entries) {
  for (std::size_t& next = ledger_->fillers; cache().size() < entries; ++next) {
    require(cache().put(next, Message({}, std::to_string(next))), "a filler was refused");
  }
}

void Actor::check_cache() {
  abandon_claim();
  for (std::size_t key = 0; key < cache_keys; ++key) look_up(key);
  for (std::size_t filler = 0; filler < ledger_->fillers; ++filler) {
    const std::optional<Message> value = cache().get(filler);
    require(value && value->payload() == std::to_string(filler), "filler ", filler, " is lost");
  }
  check_held();

  // The first change meets whatever a dead writer left. With every key gone, any claim is met too.
  remove_key(0);
  audit_caches(member().region());
  clear_cache();
  const std::vector<Marked> kept = std::exchange(held_, {});
  for (std::size_t key = 0; key < cache_keys; ++key) {
    get_or_compute(key);
    require(cache().contains(key_numbered(key)), "the cache is wedged");
  }
  audit_caches(member().region());
  held_ = kept;
}

void Actor::end_cache() {
  remove_object(member(), cache_kind.id, cache().name());
  cache_.reset();
}

}  // namespace tensorlease::test
