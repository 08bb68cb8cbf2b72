// SPDX-License-Identifier: Apache-2.0
// A cache of driver resources that are slow to open and to close.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/core/wait.hpp"

namespace tensorlease::detail {

inline constexpr auto match_none = [](const auto& /*anything*/) { return false; };

/// Keeps at most one open value for each key. A value is idle while only the cache refers to it.
/// This class is thread-safe, and opening or closing a value delays only the users of its key.
template <typename Key, typename Value>
class ResourceCache {
 public:
  /// Only `evict` enforces this limit, so more values can be idle between its calls.
  static constexpr std::size_t max_idle_entries = 256;

  explicit ResourceCache(Timeout max_idle) noexcept : max_idle_(max_idle) {}

  /// Returns the value for `key`, or else the value of a key for which `also_serves` is true, or
  /// else a new value from `open`.
  template <typename Open, typename Serves = decltype(match_none)>
  std::shared_ptr<Value> get(const Key& key, Open open, Serves also_serves = {}) {
    std::unique_lock lock(mutex_);
    unreserved_.wait(lock, [&] { return !reserved_.contains(key); });
    auto found = entries_.find(key);
    if (found == entries_.end()) found = std::ranges::find_if(entries_, also_serves, &Pair::first);
    if (found != entries_.end()) {
      found->second.used = Clock::now();
      return found->second.value;
    }
    const auto reservation = reserve({key}, lock);
    std::shared_ptr<Value> value = open();
    lock.lock();
    entries_.emplace(key, Entry{value, Clock::now()});
    return value;
  }

  /// Closes each value that has been idle for `max_idle` or is idle and `unwanted`, and the oldest
  /// idle values beyond the limit. With `all_idle`, it closes every idle value.
  template <typename Unwanted = decltype(match_none)>
  void evict(bool all_idle, Unwanted unwanted = {}) {
    std::unique_lock lock(mutex_);
    const Clock::time_point now = Clock::now();
    std::vector<Key> keys;
    std::vector<std::pair<Clock::time_point, Key>> idle;
    for (auto& [key, entry] : entries_) {
      if (entry.value.use_count() > 1) {
        entry.used = now;
      } else if (all_idle || now - entry.used >= max_idle_ || unwanted(*entry.value)) {
        keys.push_back(key);
      } else {
        idle.emplace_back(entry.used, key);
      }
    }
    if (idle.size() > max_idle_entries) std::ranges::sort(idle);
    for (std::size_t i = 0; i + max_idle_entries < idle.size(); ++i) keys.push_back(idle[i].second);
    if (keys.empty()) return;

    std::vector<std::shared_ptr<Value>> values;
    values.reserve(keys.size());
    for (const Key& key : keys) values.push_back(std::move(entries_.extract(key).mapped().value));
    const auto reservation = reserve(std::move(keys), lock);
    values.clear();
  }

  /// Returns whether another thread is opening or closing a value.
  [[nodiscard]] bool is_busy() {
    const std::lock_guard lock(mutex_);
    return !reserved_.empty();
  }

 private:
  struct Entry {
    std::shared_ptr<Value> value;
    Clock::time_point used;
  };
  using Pair = std::pair<const Key, Entry>;

  // Reserves keys and unlocks the mutex, so that their values can be opened or closed outside it.
  // Destroying the result locks the mutex again and ends the reservation.
  auto reserve(std::vector<Key> keys, std::unique_lock<std::mutex>& lock) {
    reserved_.insert(keys.begin(), keys.end());
    lock.unlock();
    return Finally([this, &lock, reserved = std::move(keys)] {
      if (!lock) lock.lock();
      for (const Key& key : reserved) reserved_.erase(key);
      unreserved_.notify_all();
    });
  }

  const Timeout max_idle_;
  std::mutex mutex_;
  std::condition_variable unreserved_;
  std::map<Key, Entry> entries_;
  std::set<Key> reserved_;
};

}  // namespace tensorlease::detail
