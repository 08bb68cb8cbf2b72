// SPDX-License-Identifier: Apache-2.0
// A member that marks every tensor that it makes, and accounts for every message and ticket.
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
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease::test {

/// A message with this much payload does not fit in a cell.
inline constexpr std::size_t spilling_payload = 1000;

/// What all the actors of a domain have done. It is shared between them, outside the domain, and
/// only one of them runs at a time.
struct Ledger {
  /// A message or a ticket.
  struct Delivery {
    bool promised;  ///< its send returned, or it was issued and its scope is sure to last
    int arrivals;
    std::uint64_t mark;
    std::size_t ticket_size;
    std::array<char, 256> ticket;
  };

  std::uint64_t marks;
  std::size_t count;
  std::array<Delivery, 128> deliveries;
  int takers;  ///< how many are in the middle of receiving or redeeming, or died there
  bool stream_ended;
  History history;  ///< of the topic if there is one, else of the catalog entry
};

/// It has no loop thread, so nothing happens in its domain but what a test does. A forked copy is a
/// member of its own. Its checks throw `Violation`.
class Actor {
 public:
  /// Creates a domain with a queue, a scope and perhaps a topic.
  Actor(std::uint64_t capacity, const QueueOptions& options,
        const std::optional<TopicOptions>& topic = {});

  [[nodiscard]] detail::Member& member() const noexcept { return domain_->member(); }
  [[nodiscard]] detail::QueueState& queue() { return queue_.value(); }
  [[nodiscard]] const Topic& topic() const { return topic_.value(); }
  [[nodiscard]] bool has_log() const noexcept { return topic_ || !ledger_->history.is_empty(); }

  /// Holds `count` more tensors.
  void make(std::size_t bytes = 64, int count = 1);
  void drop_all() { held_.clear(); }
  /// Sends all that it holds, unless the queue is full or closed.
  bool send(std::size_t payload = 8);
  /// Holds what it receives.
  bool receive();
  void receive_all();
  /// Notes in the ledger whether the stream has ended; nothing may arrive after that.
  void look_for_end();

  /// Sends all that it holds on the topic, unless that is full or closed.
  bool post(std::size_t payload = 8);
  void subscribe();
  void leave() { subscription_.reset(); }
  /// Holds what its subscription receives.
  bool read();
  /// Also notes whether the stream has ended; nothing may arrive after that.
  void read_to_the_end();
  [[nodiscard]] bool is_subscribed() const noexcept { return subscription_.has_value(); }

  /// Makes all that it holds the catalog's one entry.
  void publish(std::size_t payload = 8);
  /// Holds what the entry has.
  void get();
  void remove_entry();
  /// Takes a new handle of the catalog, which does not remember where the entry's log is.
  void forget_entry();

  /// Issues a ticket for the newest tensor.
  void issue();
  /// The same, in a scope that only this actor has open.
  void issue_in_own_scope();
  /// Tries each ticket in turn until one works, and holds its tensor.
  bool redeem();

  /// Opens a temporary queue, and leaves all that it holds in a message there.
  void fill_side_queue();
  /// Closes that queue, and its own scope.
  void close_extras();
  void open_permanent_queue();
  void remove_permanent_queue() const;
  void pin_first_chunk();

  /// Becomes a member once more, by a mapping and a life of its own.
  void join_again();
  void leave_again() { second_.reset(); }
  /// Forks a child that checks what it inherited when `finish` is called.
  void fork_heir() const;
  /// Forks a child that does `action` and is killed in the first critical window where `now()`.
  void crash(const std::function<void(Actor&)>& action, const std::function<bool()>& now);

  /// Takes every byte that can be had, overwrites it, and drops it.
  void overwrite_free_memory() const;
  void check_held() const;
  /// Takes all that waits, checks it against the ledger, and goes round each set of cells twice.
  void check_deliveries();
  /// Ends the heirs, and drops everything.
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
  void check_logs();
  void end_logs();
  void issue_in(const Storage& scope, bool promised);
  void arrived(std::size_t delivery);

  std::unique_ptr<Ledger, Unmap> ledger_;
  detail::Fd heirs_wait_;
  detail::Fd heirs_go_;
  std::shared_ptr<detail::DomainState> domain_;
  std::unique_ptr<detail::DomainState> second_;
  std::optional<detail::QueueState> queue_;
  std::optional<detail::QueueState> side_queue_;
  std::optional<Topic> topic_;
  bool keeps_latest_ = false;
  std::optional<Subscription> subscription_;
  History::Reader reader_;
  bool subscription_ended_ = false;
  std::optional<Catalog> catalog_;
  Storage scope_;
  Storage own_scope_;
  std::vector<Marked> held_;
};

}  // namespace tensorlease::test
