// SPDX-License-Identifier: Apache-2.0
// A cache of driver resources that are slow to open and to close. Closing one can wait for the GPU
// with the driver's lock held, so nothing is closed merely because time has passed.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "tensorlease/core/cleanup.hpp"

namespace tensorlease::detail {

inline constexpr auto match_none = [](const auto& /*anything*/) { return false; };

/// Keeps at most one open value for each key. A value is idle while only the cache refers to it.
/// This class is thread-safe, and opening or closing a value delays only the users of its key.
template <typename Key, typename Value>
class ResourceCache {
 public:
  /// A call that has to open a value and finds more idle ones than this closes the older half.
  static constexpr std::size_t max_idle_entries = 256;

  /// Returns the value for `key`, or else the value of a key for which `also_serves` is true, or
  /// else a new value from `open`.
  template <typename Open, typename Serves = decltype(match_none)>
  std::shared_ptr<Value> get(const Key& key, Open open, Serves also_serves = {}) {
    std::unique_lock lock(mutex_);
    unreserved_.wait(lock, [&] { return !reserved_.contains(key); });
    auto found = entries_.find(key);
    if (found == entries_.end()) found = std::ranges::find_if(entries_, also_serves, &Pair::first);
    if (found != entries_.end()) {
      found->second.used = ++use_count_;
      return found->second.value;
    }
    const auto reservation = reserve({key}, lock);
    evict_oldest();
    std::shared_ptr<Value> value = open();
    lock.lock();
    entries_.emplace(key, Entry{value, ++use_count_});
    return value;
  }

  /// Closes each idle value for which `unwanted` is true, and returns whether there was one.
  template <typename Unwanted>
  bool evict(Unwanted unwanted) {
    std::unique_lock lock(mutex_);
    std::vector<Key> keys;
    for (const auto& [key, entry] : entries_) {
      if (entry.value.use_count() == 1 && unwanted(*entry.value)) keys.push_back(key);
    }
    return close(std::move(keys), lock);
  }
  bool evict_idle() { return evict(std::not_fn(match_none)); }

  /// Returns whether another thread is opening or closing a value.
  [[nodiscard]] bool is_busy() {
    const std::lock_guard lock(mutex_);
    return !reserved_.empty();
  }

 private:
  struct Entry {
    std::shared_ptr<Value> value;
    std::uint64_t used;
  };
  using Pair = std::pair<const Key, Entry>;

  void evict_oldest() {
    std::unique_lock lock(mutex_);
    if (entries_.size() <= max_idle_entries) return;
    std::map<std::uint64_t, Key> idle;
    for (const auto& [key, entry] : entries_) {
      if (entry.value.use_count() == 1) idle.emplace(entry.used, key);
    }
    if (idle.size() <= max_idle_entries) return;
    std::vector<Key> keys;
    for (const auto& [used, key] : idle) {
      if (keys.size() + max_idle_entries / 2 < idle.size()) keys.push_back(key);
    }
    close(std::move(keys), lock);
  }

  bool close(std::vector<Key> keys, std::unique_lock<std::mutex>& lock) {
    if (keys.empty()) return false;
    std::vector<std::shared_ptr<Value>> values;
    values.reserve(keys.size());
    for (const Key& key : keys) values.push_back(std::move(entries_.extract(key).mapped().value));
    const auto reservation = reserve(std::move(keys), lock);
    values.clear();
    return true;
  }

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

  std::mutex mutex_;
  std::condition_variable unreserved_;
  std::map<Key, Entry> entries_;
  std::set<Key> reserved_;
  std::uint64_t use_count_ = 0;
};

}  // namespace tensorlease::detail
