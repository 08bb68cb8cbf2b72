// SPDX-License-Identifier: Apache-2.0
// This file declares `Actor`, a member that marks every tensor that it makes, and accounts for
// every message and ticket.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "proof/history.hpp"
#include "queue/queue_state.hpp"
#include "tensorlease/ipc/cache_lookup.hpp"
#include "tensorlease/ipc/domain_state.hpp"
#include "tensorlease/ipc/watch.hpp"

namespace tensorlease::test {

/// A message with this much payload does not fit in a cell.
inline constexpr std::size_t spilling_payload = 1000;
/// Scenarios name a cache's keys by the numbers below this. The keys share a bucket until the table
/// grows.
inline constexpr std::size_t cache_keys = 3;

/// Records what all the actors of a domain have done. The actors share the ledger outside the
/// domain, and only one actor runs at a time.
struct Ledger {
  /// A delivery is a message or a ticket.
  struct Delivery {
    /// A promised delivery must arrive: its send returned, or its scope is sure to last.
    bool promised;
    int arrivals;
    /// This process has the message as a task, has finished it, or died with it.
    pid_t taker;
    std::uint32_t attempts;
    std::uint64_t mark;
    std::size_t ticket_size;
    std::array<char, 256> ticket;
  };

  struct Key {
    History history;
    /// This is the process that is computing the key, or died there.
    pid_t computer;
    /// This is true from the return of the call that computed the key, until a removal begins.
    bool is_computed;
  };

  std::uint64_t marks;
  std::size_t count;
  std::array<Delivery, 128> deliveries;
  /// This counts the actors that are in the middle of receiving or redeeming, or died there.
  int takers;
  bool stream_ended;
  /// This is the topic's history if there is a topic, and otherwise the catalog entry's.
  History history;
  std::array<Key, cache_keys> keys;
  /// This counts the further keys that were put to make the cache's tables grow.
  std::size_t fillers;
};

/// An actor is a member with no background thread, so nothing happens in its domain but what a test
/// does. A forked copy of an actor is a separate member. Its checks throw `Violation`.
class Actor {
 public:
  /// Creates a domain with a queue, a scope, and perhaps a topic or a cache.
  Actor(std::uint64_t capacity, const QueueOptions& options,
        const std::optional<TopicOptions>& topic = {},
        const std::optional<CacheOptions>& cache = {});

  [[nodiscard]] detail::Member& member() const noexcept { return domain_->member(); }
  [[nodiscard]] detail::QueueState& queue() { return queue_.value(); }
  [[nodiscard]] const Topic& topic() const { return topic_.value(); }
  [[nodiscard]] const Cache& cache() const { return cache_.value(); }
  [[nodiscard]] bool has_log() const noexcept { return topic_ || !ledger_->history.is_empty(); }

  /// Holds `count` more tensors.
  void make(std::size_t bytes = 64, int count = 1);
  void drop_all() { held_.clear(); }
  /// Sends every held tensor, unless the queue is full or closed.
  bool send(std::size_t payload = 8);
  /// Receives a message and holds its tensors.
  bool receive();
  void receive_all();
  /// Records in the ledger whether the stream has ended. Nothing may arrive after the end.
  void look_for_end();
  /// Arms a bell for the queue. It must ring for every later send that returns.
  void arm_bell();
  /// Takes a message as a task and holds its tensors.
  bool take();
  void finish_tasks();
  void abandon_tasks();
  /// Drops the queue's handle, so that this actor is no longer a sender, and opens another.
  void reopen_queue();

  /// Sends every held tensor on the topic, unless the topic is full or closed.
  bool post(std::size_t payload = 8);
  void subscribe();
  void leave() { subscription_.reset(); }
  /// Receives a message from the subscription and holds its tensors.
  bool read();
  /// Reads every message, and records whether the stream has ended. Nothing may arrive after the
  /// end.
  void read_to_the_end();
  [[nodiscard]] bool is_subscribed() const noexcept { return subscription_.has_value(); }

  /// Publishes every held tensor as the catalog's only entry.
  void publish(std::size_t payload = 8);
  /// Reads the entry and holds its tensors.
  void get();
  void remove_entry();
  /// Replaces the catalog's handle with a new handle, which has not cached where the entry's log
  /// is.
  void forget_entry();

  /// Puts every held tensor in the cache, and returns whether they are kept.
  bool put(std::size_t key, std::size_t payload = 8);
  /// Reads a key and holds its tensors. This must not wait for another member.
  void look_up(std::size_t key);
  /// Reads a key, or else computes it from every held tensor. This throws `TimeoutError` at once if
  /// a live member is computing the key. `meanwhile` runs inside the computation.
  void get_or_compute(
      std::size_t key, const std::function<void()>& meanwhile = [] {});
  /// Claims a missing key as `get_or_compute` does, and keeps the claim until `abandon_claim`.
  void claim(std::size_t key);
  void abandon_claim();
  void remove_key(std::size_t key);
  void clear_cache();
  /// Puts further keys, which must stay, until the cache has that many.
  void add_fillers(std::size_t entries);

  /// Issues a ticket for the newest tensor.
  void issue();
  /// Issues a ticket for the newest tensor, in a scope that only this actor has open.
  void issue_in_own_scope();
  /// Tries each ticket in turn until one works, and holds its tensor.
  bool redeem();

  /// Opens a temporary queue, and leaves every held tensor in a message there.
  void fill_side_queue();
  /// Closes the temporary queue and the actor's own scope.
  void close_extras();
  void open_permanent_queue();
  void remove_permanent_queue() const;
  void pin_first_chunk();

  /// Joins as a second member, with its own mapping and liveness lock.
  void join_again();
  void leave_again() { second_.reset(); }
  /// Forks a child that checks what it inherited when `finish` is called.
  void fork_checking_child() const;
  /// Forks a child that runs `action`, and is killed in the first critical window where `now()` is
  /// true.
  void crash(const std::function<void(Actor&)>& action, const std::function<bool()>& now);

  /// Allocates every byte that is available, overwrites it, and drops it.
  void overwrite_free_memory() const;
  void check_held() const;
  /// Takes every waiting message, ticket and cached value, checks them against the ledger, and then
  /// checks that every channel still works.
  void check_deliveries();
  /// Ends the children of `fork_checking_child`, and drops everything.
  void finish();

 private:
  struct Marked {
    Tensor tensor;
    std::uint64_t mark;
  };
  struct Unmap {
    void operator()(Ledger* ledger) const noexcept;
  };

  [[nodiscard]] Message message_of_held(std::string payload) const;
  /// Holds a message's tensors, and returns the id in its payload.
  std::size_t hold(const Message& message);
  void check_bell();
  void check_logs();
  void end_logs();
  /// Runs `store(message)`, which returns whether the key has that message afterwards.
  bool record_put(std::size_t key, std::size_t payload,
                  const std::function<bool(const Message&)>& store);
  void check_value(std::size_t key, const std::optional<Message>& value, History::Moment began);
  void begin_computing(std::size_t key);
  void check_cache();
  void end_cache();
  void issue_in(const Storage& scope, bool promised);
  void arrived(std::size_t delivery);
  void check_not_taken(std::size_t id) const;

  std::unique_ptr<Ledger, Unmap> ledger_;
  detail::Fd children_wait_;
  detail::Fd children_resume_;
  std::shared_ptr<detail::DomainState> domain_;
  std::unique_ptr<detail::DomainState> second_;
  std::optional<detail::QueueState> queue_;
  std::optional<detail::QueueState> side_queue_;
  std::unique_ptr<detail::Bell>
      bell_;  // This is set only if the queue was empty when it was armed.
  std::optional<Topic> topic_;
  bool keeps_latest_ = false;
  std::optional<Subscription> subscription_;
  History::Reader reader_;
  bool subscription_ended_ = false;
  std::optional<Catalog> catalog_;
  std::optional<Cache> cache_;
  bool cache_may_fill_ = false;
  std::optional<detail::CacheLookup> claim_;
  Ledger::Key* claimed_ = nullptr;
  Storage scope_;
  Storage own_scope_;
  std::vector<Marked> held_;
  std::vector<std::pair<detail::TaskLease, std::size_t>> tasks_;  // Each has its delivery's id.
};

}  // namespace tensorlease::test
