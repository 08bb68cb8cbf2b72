// SPDX-License-Identifier: Apache-2.0
// The checks of a cache's values and counters.
#include "stress/cache_audit.hpp"

#include <set>

namespace tensorlease::cli {

namespace {

constexpr int key_shift = 32;

void fail(const Storm& storm, const CacheStats& stats, const auto&... parts) {
  storm.fail(storm.shared->miscounted, "cache ", detail::quote(stats.name), parts...);
}

}  // namespace

std::uint64_t label_of(std::size_t key, std::uint64_t id) { return key << key_shift | id; }

std::optional<std::uint64_t> check_hit(Storm& storm, std::size_t route, const Cache& cache,
                                       std::size_t key, const Message& value) {
  ++storm.shared->cache_hits;
  const std::optional<std::uint64_t> label = id_of(value);
  const std::uint64_t id = static_cast<std::uint32_t>(label.value_or(0));
  if (label == label_of(key, id) && storm.deliveries.note_read(id, route)) return id;
  storm.fail(storm.shared->corrupt, "cache ", detail::quote(cache.name()),
             " has a value that was never put under key ", key);
  return std::nullopt;
}

void check_capacity(const Storm& storm, const CacheStats& stats) {
  if (stats.bytes > stats.capacity) {
    fail(storm, stats, " has ", stats.bytes, " bytes, over its capacity of ", stats.capacity);
  }
}

bool check_contents(const Storm& storm, const CacheStats& stats, std::span<const Message> values) {
  const std::uint64_t earlier_failures = storm.shared->miscounted;
  check_capacity(storm, stats);
  if (stats.entries != values.size()) {
    fail(storm, stats, " counts ", stats.entries, " entries, but has ", values.size());
  }

  // Tensors of one name share their storage, which counts once. Rounding never doubles a storage,
  // and the allowance covers each storage's records and its smallest allocation.
  constexpr std::uint64_t allowance = 512;
  std::uint64_t least = 0;
  std::uint64_t most = 0;
  std::set<std::string> counted;
  for (const Message& value : values) {
    std::uint64_t bytes = value.payload().size();
    for (const auto& [name, tensor] : value) {
      if (counted.insert(name).second) bytes += tensor.nbytes();
    }
    least += bytes;
    most += 2 * (bytes + CacheKey::max_size + allowance * (value.size() + 1));
  }
  if (stats.bytes < least || stats.bytes > most) {
    fail(storm, stats, " counts ", stats.bytes, " bytes, but its values have ", least);
  }
  const std::uint64_t held = stats.held.bytes + stats.device_held.bytes;
  if (held > stats.bytes) fail(storm, stats, " counts ", stats.bytes, " bytes, but holds ", held);
  if (values.empty() && stats.held.storages + stats.device_held.storages != 0) {
    fail(storm, stats, " has no value, but counts storages");
  }
  return storm.shared->miscounted == earlier_failures;
}

void clear_and_check(const Storm& storm, const Cache& cache) {
  cache.clear();
  check_contents(storm, cache.stats(), {});
}

}  // namespace tensorlease::cli
