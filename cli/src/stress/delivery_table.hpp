// SPDX-License-Identifier: Apache-2.0
// Records what became of every message and ticket, so that losses and duplicates can be counted.
// Each has one byte, which changes in single atomic steps, so the table is right wherever its
// writers die.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "stress/shared_array.hpp"

namespace tensorlease::cli {

class DeliveryTable {
 public:
  static constexpr std::size_t max_routes = 16;

  struct Totals {
    std::uint64_t delivered = 0;
    std::uint64_t duplicated = 0;
    std::uint64_t lost = 0;
    std::uint64_t died_with_receiver = 0;  ///< Missing because their receivers were killed.
    std::uint64_t killed_taking = 0;       ///< The upper bound on `died_with_receiver`.
  };

  explicit DeliveryTable(std::uint64_t capacity) : flags_(capacity) {}

  /// Returns the id for a message that is about to be sent. Throws `LimitError` if the table is
  /// full.
  std::uint64_t begin_send(std::size_t route);
  /// Records that the send has returned. A message whose sender dies before this call may be lost.
  void note_sent(std::uint64_t id, bool accepted = true);
  /// Records a receipt. Returns false if nothing with this id was sent on this route. A second
  /// receipt is a duplicate, unless `may_repeat` is set.
  [[nodiscard]] bool note_received(std::uint64_t id, std::size_t route, bool may_repeat = false);
  /// Records a read of a message that may have any number of readers. A read counts as a delivery,
  /// but never as a duplicate or as the receipt. Returns what `note_received` would.
  [[nodiscard]] bool note_read(std::uint64_t id, std::size_t route);
  /// Records that a receiver was killed while it may have been taking some message from this route.
  void allow_one_loss(std::size_t route) { ++counts_->routes.at(route).allowed_losses; }
  /// Records that a receiver was killed while it was taking this message.
  void allow_loss_of(std::uint64_t id);

  [[nodiscard]] bool is_nearly_full() const { return begun() > flags_.size() / 64 * 63; }
  [[nodiscard]] std::uint64_t delivered(std::size_t route) const {
    return counts_->routes.at(route).delivered;
  }
  [[nodiscard]] std::uint64_t delivered() const;
  [[nodiscard]] std::uint64_t duplicated() const { return counts_->repeats; }
  /// The result is meaningful only once every route has been drained.
  [[nodiscard]] Totals totals() const;

 private:
  struct RouteCounts {
    std::atomic<std::uint64_t> delivered;
    std::atomic<std::uint64_t> allowed_losses;
  };
  struct Counts {
    std::atomic<std::uint64_t> begun;
    std::atomic<std::uint64_t> repeats;
    std::atomic<std::uint64_t> reads;
    std::array<RouteCounts, max_routes> routes;
  };

  [[nodiscard]] std::uint64_t begun() const {
    return std::min(counts_->begun.load(), flags_.size());
  }
  [[nodiscard]] bool is_on(std::uint64_t id, std::size_t route) const;

  SharedArray<Counts> counts_;
  SharedArray<std::atomic<std::uint8_t>> flags_;
};

}  // namespace tensorlease::cli
