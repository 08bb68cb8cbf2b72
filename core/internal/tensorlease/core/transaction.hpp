// SPDX-License-Identifier: Apache-2.0
// `Transaction`, which changes the registry under the cold lock and survives the writer's death.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "tensorlease/core/region.hpp"

namespace tensorlease::detail {

/// Holds the domain's cold lock, and makes the changes under that lock all or nothing. The cold
/// lock guards the heap, the overflow blocks, the names of objects and the tables of caches, none
/// of which a hand-off or a hit changes.
///
/// Each `set` first writes the old value to a journal in the file. Changes that were not committed
/// are undone by the destructor or, if this process dies, by the next member to take the lock. Do
/// not nest transactions, and do not create or drop a `Storage` inside one.
class Transaction : boost::noncopyable {
 public:
  /// Takes the lock. Throws `TimeoutError`, naming the holder, if a live member keeps the lock for
  /// longer than the context's lock timeout.
  explicit Transaction(const Context& context);
  ~Transaction();

  template <typename T>
  void set(Guarded<T>& field, std::type_identity_t<T> value) noexcept {
    log_undo(location_of(field), bits_of(field.get()));
    field.overwrite(value);
  }
  /// Sets a field that members also read without the lock. No reader may depend on this value,
  /// since the change can be undone.
  template <typename T>
  void set(std::atomic<T>& field, std::type_identity_t<T> value) noexcept {
    log_undo(location_of(field), bits_of(field.load()));
    field.store(value);
  }

  /// Makes the changes so far final. The lock is kept.
  void commit() noexcept;

  /// Commits, and as a part of the commit stores to a field on which members act without the lock.
  /// Such a store could not be undone. If this process dies before the store, the lock's next
  /// holder makes it.
  template <typename T>
  void commit_and_publish(std::atomic<T>& field, std::type_identity_t<T> value) noexcept {
    commit_with_redo(location_of(field), bits_of(value));
  }

  const Region& region;
  const HoldWord self;

 private:
  template <typename Field>
  [[nodiscard]] std::uint64_t location_of(const Field& field) const noexcept {
    static_assert(sizeof(Field) == 4 || sizeof(Field) == 8);
    return region.offset_of(&field) + (sizeof(Field) == 8 ? 1 : 0);
  }
  template <typename T>
  static std::uint64_t bits_of(T value) noexcept {
    return std::bit_cast<std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>>(value);
  }

  void wait_for_lock(Timeout lock_timeout);
  void log_undo(std::uint64_t location, std::uint64_t value) noexcept;
  void commit_with_redo(std::uint64_t location, std::uint64_t value) noexcept;
  void apply(const Journal::Entry& entry) noexcept;
  void recover() noexcept;

  Journal& journal_;
};

/// Takes a record from a table's list of unused records, which runs through `link`, or else from
/// the table's end. Returns the record's index, or 0 if the table is full.
template <typename Record, typename Link>
std::uint32_t take_record(Transaction& transaction, const Table<Record>& table,
                          Link Record::*link) {
  const std::uint32_t unused = table.state->first_unused;
  if (unused != 0) {
    transaction.set(table.state->first_unused, table[unused].*link);
    return unused;
  }
  const std::uint32_t added = std::max(table.used(), 1U);
  if (added == table.limit) return 0;
  transaction.region.reserve(table, 2);
  transaction.set(table.state->used, added + 1);
  return added;
}

/// Puts a record on its table's list of unused records.
template <typename Record, typename Link>
void return_record(Transaction& transaction, const Table<Record>& table, Link Record::*link,
                   std::uint32_t index) noexcept {
  transaction.set(table[index].*link, table.state->first_unused);
  transaction.set(table.state->first_unused, index);
}

}  // namespace tensorlease::detail
