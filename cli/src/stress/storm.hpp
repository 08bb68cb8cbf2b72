// SPDX-License-Identifier: Apache-2.0
// The state that the processes of a storm share, outside the domain that is under test. A storm is
// one run of `tensorlease stress`. Its processes are:
//
//   supervisor     is a member; monitors and audits     supervisor.cpp, monitors.cpp, audit.cpp
//   `- spawner     is no member; starts and kills       spawner.cpp
//      `- workers  join, and use the domain             worker.cpp, fault_injection.cpp
//
// A new way to pass tensors is a `Route` (routes.hpp). Anything else for workers to do goes in
// `WorkerThread::do_rare_operations` (worker.cpp).
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "commands.hpp"
#include "stress/cache_ledger.hpp"
#include "stress/checked_tensor.hpp"
#include "stress/delivery_table.hpp"
#include "stress/order.hpp"
#include "tensorlease/core/region.hpp"

namespace tensorlease::cli {

using detail::cat;
using detail::Clock;
using std::chrono::microseconds;
using std::chrono::milliseconds;

enum class Phase : std::uint8_t { starting, paused, running, finishing };
enum class Role : std::uint8_t { producer, forwarder, consumer };
enum class Activity : std::uint8_t {
  joining,
  working,
  forking,
  trimming,
  paused,
  // The remaining activities are those inside a call of a cache.
  reading,
  filling,
  evicting,
  computing,
  removing,
  count
};
enum class KillMethod : std::uint8_t { none, in_window, by_timer, from_outside };

/// What other processes can see of one thread of a worker.
struct alignas(detail::cache_line) ThreadState {
  Counter steps;  ///< The thread raises this at every step, to show that it is not stuck.
  Counter forks;  ///< The thread raises this once it has dropped the tensors that it forked with.
  std::atomic<Activity> activity;
  // Each of these two fields is 0, or one more than a route's index. A receive that has passed no
  // critical window has found no message, so a kill may lose a message only if `taking` is set.
  std::atomic<std::uint8_t> receiving;
  std::atomic<std::uint8_t> taking;
};

/// What other processes can see of one worker. The process that replaces a worker takes this over.
struct WorkerState {
  std::atomic<pid_t> pid;
  detail::SharedWord member;            ///< Empty until the worker has joined.
  std::atomic<KillMethod> kill_method;  ///< It is set just before a planned kill.
  std::atomic<Clock::time_point> killed_at;
  std::array<ThreadState, StressOptions::max_threads> threads;
};

/// Carries one ticket between workers. Each buffer has its own scope, which is replaced if an
/// issuer dies while using the buffer. That revokes a ticket that was never passed on.
struct TicketBuffer {
  enum class Status { needs_scope, empty, issuing, full, redeeming, maybe_redeemed };
  struct alignas(8) State {
    Status status;
    std::uint32_t worker;
  };

  static_assert(std::atomic<State>::is_always_lock_free);

  std::atomic<State> state;
  Counter scope_number;
  Counter id;
  Counter key;
  detail::SharedText<256> ticket;
};

/// A critical window of the runtime, identified by the address of its code.
struct CriticalWindow {
  std::atomic<const void*> address;
  Counter kills;
};

/// A killed member, whose recovery the supervisor times.
struct KillRecord {
  detail::HoldWord member;
  Clock::time_point killed_at;
};

/// The storm's phase and counters, and what the routes need outside the domain.
struct SharedState {
  static constexpr std::size_t catalog_entries = 24;

  std::atomic<Phase> phase;
  Counter kills, kills_in_windows, stops, stops_in_windows, forks, trims, out_of_memory;
  Counter topic_deliveries, catalog_reads;
  Counter kills_in_caches, cache_hits, cache_evictions, cache_rejections, cache_takeovers;
  Counter corrupt, disordered, wedged, errors, miscounted, computed_twice;
  Counter missing;  ///< Counts the reads that did not find a message which should have been kept.
  GpuMode::Counts gpu;
  std::array<Counter, static_cast<std::size_t>(Activity::count)> kills_while;
  std::array<CriticalWindow, 256> windows;
  Counter windows_with_kills;
  std::array<TicketBuffer, 16> ticket_buffers;

  ConsistencyTable successors;                    ///< The order of the waiting topic's messages.
  std::atomic<bool> has_latest;                   ///< Whether the `latest` topic has had a message.
  ConsistencyTable contents;                      ///< The message of each version in the catalog.
  std::array<Counter, catalog_entries> versions;  ///< The highest version seen of each entry.
  std::array<CacheLedger, 2> caches;              ///< There is one cache for each policy.
  GrowingCacheLedger growing_cache;

  /// A circular buffer to which the spawner adds each killed member, for the supervisor to take.
  std::array<KillRecord, 1 << 16> killed;
  Counter killed_begin, killed_end;

  std::atomic<bool> has_failure;
  detail::SharedText<1024> first_failure;
};

/// The options and the shared state of a storm. Every process inherits this object by forking.
struct Storm {
  explicit Storm(const StressOptions& chosen) : options(chosen), workers(chosen.workers()) {}

  [[nodiscard]] Role role_of(std::size_t worker) const {
    if (worker < options.producers) return Role::producer;
    return worker < options.producers + options.forwarders ? Role::forwarder : Role::consumer;
  }
  /// Counts the workers' threads and the supervisor, which has the last number.
  [[nodiscard]] std::size_t thread_count() const { return workers.size() * options.threads + 1; }
  [[nodiscard]] std::span<ThreadState> threads_of(WorkerState& worker) const {
    return std::span(worker.threads).first(options.threads);
  }
  /// Counts a failure, and keeps its description, joined from `parts`, if it is the first.
  void fail(Counter& counter, const auto&... parts) const {
    if (!shared->has_failure.exchange(true)) write_text(shared->first_failure, cat(parts...));
    ++counter;
  }
  /// Counts the exception that is being handled.
  void record_exception() const {
    try {
      throw;
    } catch (const OutOfMemory&) {
      ++shared->out_of_memory;
    } catch (const TimeoutError& error) {
      fail(shared->wedged, error.what());
    } catch (const std::exception& error) {
      fail(shared->errors, error.what());
    }
  }

  const StressOptions options;
  std::string domain_name;
  SharedArray<SharedState> shared;
  SharedArray<WorkerState> workers;
  DeliveryTable deliveries{std::uint64_t{1} << 32};
};

}  // namespace tensorlease::cli
