// SPDX-License-Identifier: Apache-2.0
// What the processes of a storm share, outside the domain that is under test.
//
//   supervisor      a member; watches and audits             supervisor.cpp, watch.cpp, audit.cpp
//   `- nursery      no member; starts, kills and stops       nursery.cpp
//      `- workers   join, and use the domain from threads    worker.cpp, fate.cpp
//
// A new way to pass tensors is a `Route` (routes.hpp). Anything else for workers to do is a chore
// (worker.cpp).
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

#include "commands.hpp"
#include "stress/ledger.hpp"
#include "stress/order.hpp"
#include "stress/stamp.hpp"
#include "tensorlease/core/layout.hpp"

namespace tensorlease::cli {

enum class Phase : std::uint8_t { paused, running, finishing };
enum class Role : std::uint8_t { producer, forwarder, consumer };
enum class Activity : std::uint8_t { joining, working, forking, trimming, parked, count };
enum class Death : std::uint8_t { none, in_window, by_timer, from_outside };

/// One thread of a worker.
struct alignas(detail::cache_line) Lane {
  Counter beats;  ///< rises with every step
  Counter forks;  ///< rises once it has dropped what it forked with
  std::atomic<Activity> activity;
  // These two are 0, or one more than a route. A receive that has passed no critical window has
  // found no message, so only `taking` excuses a loss.
  std::atomic<std::uint8_t> receiving;
  std::atomic<std::uint8_t> taking;
};

/// The place of a worker and of those that replace it.
struct Seat {
  std::atomic<pid_t> pid;
  detail::SharedWord member;  ///< none until it has joined
  std::atomic<Death> death;
  std::atomic<detail::Clock::time_point> killed_at;
  std::array<Lane, StressOptions::max_threads> lanes;
};

/// Carries one ticket. It has a scope of its own, which is replaced if an issuer dies in it: that
/// is what revokes a ticket that was never passed on.
struct Mailbox {
  enum class Step : std::uint32_t { spoiled, empty, issuing, full, redeeming, doubtful };
  struct alignas(8) State {
    Step step;
    std::uint32_t seat;
  };

  static_assert(std::atomic<State>::is_always_lock_free);

  std::atomic<State> state;
  Counter round;
  Counter id;
  Counter key;
  detail::SharedText<256> ticket;
};

/// A critical window of the runtime, known by its address.
struct Window {
  std::atomic<const void*> address;
  Counter kills;
};

struct Grave {
  detail::HoldWord member;
  detail::Clock::time_point killed_at;
};

struct Board {
  static constexpr std::size_t catalog_entries = 24;

  std::atomic<bool> is_open;
  std::atomic<Phase> phase;
  Counter kills, kills_in_windows, stops, stops_in_windows, forks, trims, out_of_memory;
  Counter topic_deliveries, catalog_reads;
  Counter corrupt, disordered, wedged, errors;
  Counter vanished;  ///< looks that did not find a message which should have been kept
  GpuWork::Counts gpu;
  std::array<Counter, static_cast<std::size_t>(Activity::count)> kills_while;
  std::array<Window, 256> windows;
  Counter windows_with_kills;
  std::array<Mailbox, 16> mailboxes;

  Agreement successors;                           ///< of the waiting topic's messages
  std::atomic<bool> has_latest;                   ///< whether the other topic has had a message
  Agreement contents;                             ///< the message of each version in the catalog
  std::array<Counter, catalog_entries> versions;  ///< the highest that anyone has seen

  /// A ring from the nursery to the supervisor.
  std::array<Grave, 1 << 16> graves;
  Counter graves_dug, graves_seen;

  std::atomic<bool> has_trouble;
  detail::SharedText<1024> first_trouble;
};

struct Storm {
  explicit Storm(const StressOptions& chosen) : options(chosen), seats(chosen.workers()) {}

  [[nodiscard]] Role role_of(std::size_t seat) const {
    if (seat < options.producers) return Role::producer;
    return seat < options.producers + options.forwarders ? Role::forwarder : Role::consumer;
  }
  /// The workers' threads, and last the supervisor.
  [[nodiscard]] std::size_t thread_count() const { return seats.size() * options.threads + 1; }
  [[nodiscard]] std::span<Lane> lanes_of(Seat& seat) const {
    return std::span(seat.lanes).first(options.threads);
  }
  /// Counts a fault, and keeps the description of the first.
  void blame(Counter& counter, std::string_view what) const {
    if (!board->has_trouble.exchange(true)) write_text(board->first_trouble, what);
    ++counter;
  }
  /// Counts the exception that is being handled.
  void blame_exception() const {
    try {
      throw;
    } catch (const OutOfMemory&) {
      ++board->out_of_memory;
    } catch (const TimeoutError& error) {
      blame(board->wedged, error.what());
    } catch (const std::exception& error) {
      blame(board->errors, error.what());
    }
  }

  const StressOptions options;
  std::string domain_name;
  Shared<Board> board;
  Shared<Seat> seats;
  Ledger ledger{std::uint64_t{1} << 32};
};

}  // namespace tensorlease::cli
