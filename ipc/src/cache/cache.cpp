// SPDX-License-Identifier: Apache-2.0
// The public calls that open and use a cache.
#include "tensorlease/cache.hpp"

#include "cache/cache_state.hpp"
#include "channel/guarded_message.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/cache_lookup.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease {

using namespace detail;

namespace {

// Runs `operation(state, hashed_key)`. An error then says `cannot get key 5 of cache "images"`.
template <typename Operation>
auto on_key(const char* verb, const Cache& cache, const CacheKey& key, Operation operation) {
  const auto describe = [&] {
    return cat("cannot ", verb, " key ", CacheAccess::describe(key), " of cache ",
               quote(cache.name()));
  };
  return with_context(describe, [&] {
    return operation(CacheAccess::state_of(cache), HashedKey(CacheAccess::bytes_of(key)));
  });
}

}  // namespace

Cache Domain::cache(std::string_view name, const CacheOptions& options) const {
  return with_context(cannot("open cache", name), [&] {
    return Cache(state_->share_channel<CacheState>(open_cache(state_->member(), name, options)));
  });
}

std::optional<Cache> Domain::find_cache(std::string_view name) const {
  auto state = with_context(cannot("open cache", name),
                            [&] { return state_->find_channel<CacheState>(cache_kind.id, name); });
  return state ? std::optional(Cache(std::move(state))) : std::nullopt;
}

bool Domain::remove_cache(std::string_view name) const {
  return with_context(cannot("remove cache", name),
                      [&] { return remove_object(state_->member(), cache_kind.id, name); });
}

CacheKey::CacheKey(Type type, std::string_view bytes) : encoded_(1, static_cast<char>(type)) {
  if (bytes.size() > max_size) {
    throw InvalidArgument(cat("the key ", quote(bytes), " has ", bytes.size(),
                              " bytes, but the limit is ", max_size));
  }
  encoded_ += bytes;
}

std::optional<Message> Cache::get(const CacheKey& key) const {
  return on_key("get", *this, key,
                [](CacheState& state, const HashedKey& hashed) { return state.get(hashed); });
}

bool Cache::put(const CacheKey& key, const Message& value) const {
  return on_key("put", *this, key, [&](CacheState& state, const HashedKey& hashed) {
    return state.put(hashed, value, std::nullopt);
  });
}

Message Cache::get_or_compute(const CacheKey& key, const std::function<Message()>& compute,
                              Timeout timeout) const {
  CacheLookup lookup(*this, key);
  if (std::optional<Message> found = lookup.get_or_claim(timeout)) return *std::move(found);
  Message computed = compute();
  return lookup.keep(computed).value_or(std::move(computed));
}

bool Cache::contains(const CacheKey& key) const {
  return on_key("check", *this, key,
                [](CacheState& state, const HashedKey& hashed) { return state.contains(hashed); });
}

bool Cache::remove(const CacheKey& key) const {
  return on_key("remove", *this, key,
                [](CacheState& state, const HashedKey& hashed) { return state.remove(hashed); });
}

void Cache::clear() const {
  with_context(cannot("clear cache", name()), [this] { state_->clear(); });
}

const std::string& Cache::name() const noexcept { return state_->name(); }

std::size_t Cache::capacity() const noexcept { return state_->table().body.capacity; }

CachePolicy Cache::policy() const noexcept { return state_->table().body.policy; }

std::size_t Cache::size() const {
  return with_context(cannot("check cache", name()), [this] { return state_->size(); });
}

CacheStats Cache::stats() const {
  return with_context(cannot("check cache", name()), [this] { return state_->stats(); });
}

std::string CacheAccess::describe(const CacheKey& key) {
  const auto type = static_cast<CacheKey::Type>(key.encoded_.front());
  const std::string_view bytes = bytes_of(key).substr(1);
  if (type == CacheKey::Type::integer) return std::string(bytes);
  return cat(type == CacheKey::Type::bytes ? "b" : "", quote(bytes));
}

void CacheAccess::reject(const Cache& cache, const CacheKey& key) {
  on_key("put", cache, key, [](CacheState& state, const HashedKey& hashed) {
    state.remove(hashed);
    state.count_rejection();
  });
}

CacheLookup::~CacheLookup() { CacheAccess::state_of(cache_).release(claim_); }

std::optional<Message> CacheLookup::get_or_claim(Timeout timeout, IfClaimed if_claimed) {
  return on_key("get", cache_, key_, [&](CacheState& state, const HashedKey& hashed) {
    return state.get_or_claim(hashed, timeout, if_claimed, claim_);
  });
}

std::uint64_t CacheLookup::room() const {
  return on_key("put", cache_, key_,
                [](CacheState& state, const HashedKey& /*hashed*/) { return state.room(); });
}

std::optional<Message> CacheLookup::keep(const Message& value) const {
  return on_key("put", cache_, key_, [&](CacheState& state, const HashedKey& hashed) {
    if (!state.put(hashed, value, claim_)) return state.read(hashed);
    const CacheTable& table = state.table();
    return table.region.is_guarded() ? guard_message(table.region, table.object_id, value)
                                     : std::optional(value);
  });
}

void CacheLookup::reject() const noexcept { CacheAccess::state_of(cache_).count_rejection(); }

}  // namespace tensorlease
