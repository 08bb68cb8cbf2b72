// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <algorithm>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "tensorlease/core/wait.hpp"

namespace tensorlease::detail {

/// Things that are slow to open and to close, each open at most once. One is idle while only the
/// cache refers to it. Thread-safe; opening or closing one holds up only the users of its key.
template <typename Key, typename Value>
class Cache {
 public:
  /// A few more can be idle until the next `evict`.
  static constexpr std::size_t most_idle = 256;

  /// The value for `key`, else one whose key `also_serves`, else what `open` returns.
  template <typename Open, typename Serves>
  std::shared_ptr<Value> get(const Key& key, Open open, Serves also_serves) {
    std::unique_lock lock(mutex_);
    settled_.wait(lock, [&] { return !changing_.contains(key); });
    auto found = entries_.find(key);
    if (found == entries_.end()) found = std::ranges::find_if(entries_, also_serves, &Pair::first);
    if (found != entries_.end()) {
      found->second.used = Clock::now();
      return found->second.value;
    }
    const Changing changing(*this, {key}, lock);
    std::shared_ptr<Value> value = open();
    lock.lock();
    entries_.emplace(key, Entry{value, Clock::now()});
    return value;
  }
  template <typename Open>
  std::shared_ptr<Value> get(const Key& key, Open open) {
    return get(key, open, [](const Key&) { return false; });
  }

  /// Closes those that have been idle for `patience`, are idle and `unwanted`, or are too many.
  template <typename Unwanted>
  void evict(Timeout patience, Unwanted unwanted) {
    std::unique_lock lock(mutex_);
    const Clock::time_point now = Clock::now();
    std::vector<Key> keys;
    std::vector<std::pair<Clock::time_point, Key>> idle;
    for (auto& [key, entry] : entries_) {
      if (entry.value.use_count() > 1) {
        entry.used = now;
      } else if (now - entry.used >= patience || unwanted(*entry.value)) {
        keys.push_back(key);
      } else {
        idle.emplace_back(entry.used, key);
      }
    }
    if (idle.size() > most_idle) std::ranges::sort(idle);
    for (std::size_t i = 0; i + most_idle < idle.size(); ++i) keys.push_back(idle[i].second);
    if (keys.empty()) return;

    std::vector<std::shared_ptr<Value>> values;
    values.reserve(keys.size());
    for (const Key& key : keys) values.push_back(std::move(entries_.extract(key).mapped().value));
    const Changing changing(*this, std::move(keys), lock);
    values.clear();
  }
  void evict(Timeout patience) {
    evict(patience, [](const Value&) { return false; });
  }

  /// Whether another thread is opening or closing something.
  [[nodiscard]] bool is_changing() {
    const std::lock_guard lock(mutex_);
    return !changing_.empty();
  }

 private:
  struct Entry {
    std::shared_ptr<Value> value;
    Clock::time_point used;
  };
  using Pair = std::pair<const Key, Entry>;

  // Reserves keys, and lets go of the mutex.
  class Changing {
   public:
    Changing(Cache& cache, std::vector<Key> keys, std::unique_lock<std::mutex>& lock)
        : cache_(cache), keys_(std::move(keys)), lock_(lock) {
      cache.changing_.insert(keys_.begin(), keys_.end());
      lock.unlock();
    }
    ~Changing() {
      if (!lock_) lock_.lock();
      for (const Key& key : keys_) cache_.changing_.erase(key);
      cache_.settled_.notify_all();
    }
    Changing(const Changing&) = delete;
    Changing& operator=(const Changing&) = delete;

   private:
    Cache& cache_;
    std::vector<Key> keys_;
    std::unique_lock<std::mutex>& lock_;
  };

  std::mutex mutex_;
  std::condition_variable settled_;
  std::map<Key, Entry> entries_;
  std::set<Key> changing_;
};

}  // namespace tensorlease::detail
