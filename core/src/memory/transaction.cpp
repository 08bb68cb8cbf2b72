// SPDX-License-Identifier: Apache-2.0
// The cold lock and its journal.
#include "tensorlease/core/transaction.hpp"

#include <cstdlib>

#include "tensorlease/core/membership.hpp"

namespace tensorlease::detail {

namespace {

constexpr int lock_spins = 100;
constexpr Timeout probe_period = std::chrono::milliseconds(2);

// A process dies between two of its instructions, and the member that finds it dead sees all that
// it stored before then. So only the compiler must be kept from reordering the journal's writes.
void compiler_barrier() noexcept { std::atomic_signal_fence(std::memory_order_seq_cst); }

}  // namespace

Transaction::Transaction(const Context& context)
    : region(context.region), self(context.self), journal_(region.header->journal) {
  HoldWord owner;
  if (!region.header->lock.compare_exchange_strong(owner, self))
    wait_for_lock(context.lock_timeout);
  recover();
}

Transaction::~Transaction() {
  recover();
  critical_window();
  region.header->lock.store(HoldWord());
  region.header->unlocked.notify();
}

void Transaction::wait_for_lock(Timeout lock_timeout) {
  Header& header = *region.header;
  // However short the timeout, a holder that was merely preempted is worth waiting for.
  PeerDeadline deadline(std::max(lock_timeout, 10 * probe_period));
  for (int attempt = 0;; ++attempt) {
    const bool spinning = attempt < lock_spins;
    const std::uint32_t prepared = spinning ? 0 : header.unlocked.prepare();
    HoldWord owner = header.lock.load();
    if (!owner || (!spinning && reap_if_dead(region, owner))) {
      if (header.lock.compare_exchange_strong(owner, self)) return;
    } else if (spinning) {
      spin_pause();
    } else if (deadline.passed()) {
      throw_stopped(region, owner, deadline.waited(), "changing the heap");
    } else {
      header.unlocked.sleep(prepared, probe_period);
    }
  }
}

// The journal is read and written only under the lock, so its accesses are relaxed.

void Transaction::log_undo(std::uint64_t location, std::uint64_t value) noexcept {
  const std::uint32_t length = journal_.length.load(std::memory_order_relaxed);
  if (length >= Journal::max_entries) std::abort();  // No transaction makes so many changes.
  journal_.undo[length].location.overwrite(location);
  journal_.undo[length].value.overwrite(value);
  compiler_barrier();
  journal_.length.store(length + 1, std::memory_order_relaxed);
  compiler_barrier();
  critical_window();
}

void Transaction::commit() noexcept {
  critical_window();
  compiler_barrier();
  journal_.length.store(0, std::memory_order_relaxed);
  compiler_barrier();
}

void Transaction::commit_with_redo(std::uint64_t location, std::uint64_t value) noexcept {
  journal_.redo.location.overwrite(location);
  journal_.redo.value.overwrite(value);
  compiler_barrier();
  journal_.length.store(Journal::committed, std::memory_order_relaxed);
  compiler_barrier();
  critical_window();
  recover();
}

void Transaction::apply(const Journal::Entry& entry) noexcept {
  std::byte* field = region.base() + (entry.location & ~std::uint64_t{1});
  if ((entry.location & 1) != 0) {
    std::atomic_ref(*reinterpret_cast<std::uint64_t*>(field)).store(entry.value);
  } else {
    std::atomic_ref(*reinterpret_cast<std::uint32_t*>(field))
        .store(static_cast<std::uint32_t>(entry.value));
  }
}

// Undoes or finishes what the journal has. Doing this twice gives the same result, so a member may
// die in the middle of it.
void Transaction::recover() noexcept {
  std::uint32_t length = journal_.length.load(std::memory_order_relaxed);
  if (length == 0) return;
  if (length == Journal::committed) {
    apply(journal_.redo);
  } else {
    while (length > 0) apply(journal_.undo[--length]);
  }
  commit();
}

}  // namespace tensorlease::detail
