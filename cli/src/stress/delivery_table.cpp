// SPDX-License-Identifier: Apache-2.0
// The flags of each message, and the totals that follow from them.
#include "stress/delivery_table.hpp"

namespace tensorlease::cli {

namespace {

// A message's byte has these flags, and above them the index of its route.
constexpr std::uint8_t sent = 1;
constexpr std::uint8_t refused = 2;
constexpr std::uint8_t received = 4;
constexpr std::uint8_t may_be_lost = 8;
constexpr int route_shift = 4;

}  // namespace

std::uint64_t DeliveryTable::begin_send(std::size_t route) {
  const std::uint64_t id = counts_->begun++;
  if (id >= flags_.size()) throw LimitError("the storm's delivery table is full");
  flags_[id] = static_cast<std::uint8_t>(route << route_shift);
  return id;
}

void DeliveryTable::note_sent(std::uint64_t id, bool accepted) {
  flags_[id] |= accepted ? sent : refused;
}

bool DeliveryTable::is_on(std::uint64_t id, std::size_t route) const {
  return id < begun() && std::size_t{flags_[id]} >> route_shift == route;
}

bool DeliveryTable::note_received(std::uint64_t id, std::size_t route, bool may_repeat) {
  if (!is_on(id, route)) return false;
  const bool repeated = (flags_[id].fetch_or(received) & received) != 0;
  if (repeated && may_repeat) return true;
  ++(repeated ? counts_->repeats : counts_->routes.at(route).delivered);
  return true;
}

bool DeliveryTable::note_read(std::uint64_t id, std::size_t route) {
  if (!is_on(id, route)) return false;
  ++counts_->reads;
  ++counts_->routes.at(route).delivered;
  return true;
}

void DeliveryTable::allow_loss_of(std::uint64_t id) { flags_[id] |= may_be_lost; }

std::uint64_t DeliveryTable::delivered() const {
  std::uint64_t sum = 0;
  for (const RouteCounts& route : counts_->routes) sum += route.delivered;
  return sum;
}

DeliveryTable::Totals DeliveryTable::totals() const {
  Totals sums{.delivered = counts_->reads, .duplicated = duplicated()};
  std::array<std::uint64_t, max_routes> missing{};
  for (const std::uint8_t flags : flags_.first(begun())) {
    if ((flags & received) != 0) {
      ++sums.delivered;
      // The sender was told that the send had failed, so a real sender would have sent it again.
      if ((flags & refused) != 0) ++sums.duplicated;
    } else if ((flags & may_be_lost) != 0) {
      ++sums.killed_taking;
      ++sums.died_with_receiver;
    } else if ((flags & sent) != 0) {
      ++missing.at(flags >> route_shift);
    }
  }
  for (std::size_t route = 0; route < max_routes; ++route) {
    const std::uint64_t allowed_losses = counts_->routes.at(route).allowed_losses;
    const std::uint64_t used = std::min(missing.at(route), allowed_losses);
    sums.killed_taking += allowed_losses;
    sums.died_with_receiver += used;
    sums.lost += missing.at(route) - used;
  }
  return sums;
}

}  // namespace tensorlease::cli
