// SPDX-License-Identifier: Apache-2.0
// This file implements an actor's calls on tasks.
#include <unistd.h>

#include <csignal>

#include "proof/actor.hpp"
#include "proof/audit.hpp"

namespace tensorlease::test {

void Actor::check_not_taken(std::size_t id) const {
  const Ledger::Delivery& delivery = ledger_->deliveries.at(id);
  require(delivery.taker == 0 || kill(delivery.taker, 0) != 0, "task ", id,
          " came while its taker was alive");
}

bool Actor::take() {
  const bool had_ended = ledger_->stream_ended;
  const std::optional<detail::LeasedMessage> taken = queue().take(Timeout{0});
  if (!taken) return false;

  const std::size_t id = hold(taken->message);
  Ledger::Delivery& delivery = ledger_->deliveries.at(id);
  require(!had_ended, "a task arrived after the end of the stream");
  require(delivery.arrivals == 0, "task ", id, " came after it was finished");
  check_not_taken(id);
  require(taken->lease.attempt > delivery.attempts, "task ", id, " repeats an attempt's number");
  delivery.attempts = taken->lease.attempt;
  delivery.taker = getpid();
  tasks_.emplace_back(taken->lease, id);
  return true;
}

void Actor::finish_tasks() {
  for (const auto& [lease, id] : std::exchange(tasks_, {})) {
    Ledger::Delivery& delivery = ledger_->deliveries.at(id);
    // The work is done, so a death from here on may or may not make the task come again.
    delivery.promised = false;
    queue().finish(lease);
    arrived(id);
  }
}

void Actor::abandon_tasks() {
  for (const auto& [lease, id] : std::exchange(tasks_, {})) {
    ledger_->deliveries.at(id).taker = 0;
    queue().abandon(lease, lease.attempt);
  }
}

}  // namespace tensorlease::test
