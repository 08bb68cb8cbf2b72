// SPDX-License-Identifier: Apache-2.0
// What the processes of a storm record about its caches. Every record starts as zero bytes, and
// changes in single atomic steps, so it is right wherever its writers die.
#pragma once

#include <array>
#include <cstddef>

#include "stress/checked_tensor.hpp"
#include "tensorlease/core/layout.hpp"

namespace tensorlease::cli {

/// The record of one cache whose values are evicted or rejected.
struct CacheLedger {
  static constexpr std::size_t key_count = 128;

  struct Key {
    // Each of these two fields is 0, or one more than a value's id in the delivery table.
    Counter seen;                 ///< This value has been in the cache, and may still be.
    Counter outdated;             ///< This value has been replaced or removed.
    detail::SharedWord computer;  ///< This member is inside the key's function, or died there.
    Counter computations;
  };

  std::array<Key, key_count> keys;
  Counter lookups;  ///< This counts the calls that began. The next two count those that ended.
  Counter hits;
  Counter misses;
};

/// The record of the caches that grow, of which there is one at a time.
struct GrowingCacheLedger {
  static constexpr std::size_t key_count = 1024;

  Counter generation;  ///< This number is in the name of the current cache.
  Counter puts;        ///< This counts the puts into the current cache.
  /// For each key, this is the last generation in which a put of that key returned.
  std::array<Counter, key_count> stored;
};

}  // namespace tensorlease::cli
