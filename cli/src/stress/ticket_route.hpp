// SPDX-License-Identifier: Apache-2.0
// The route through tickets, which pass between workers in the ticket buffers of the shared state.
#pragma once

#include <map>

#include "stress/routes.hpp"

namespace tensorlease::cli {

class TicketRoute final : public Route {
  using Status = TicketBuffer::Status;

 public:
  explicit TicketRoute(const RouteSetup& setup) : Route(setup, "tickets") {}

  bool send(RouteUser& user, const CheckedTensors& tensors) override {
    if (tensors.empty()) return true;
    TicketBuffer* buffer = claim(user, Status::empty, Status::issuing);
    if (buffer == nullptr) return false;
    try {
      const CheckedTensor& item = tensors.front();
      write_text(buffer->ticket, domain_.ticket(item.tensor(), domain_.scope(scope_name(*buffer))));
      buffer->key = item.key();
    } catch (...) {
      buffer->state = {Status::needs_scope, 0};
      throw;
    }
    const std::uint64_t id = buffer->id = storm_.deliveries.begin_send(index_);
    buffer->state = {Status::full, 0};
    storm_.deliveries.note_sent(id);
    return true;
  }

  std::optional<CheckedTensors> receive(RouteUser& user) override {
    TicketBuffer* buffer = claim(user, Status::maybe_redeemed, Status::redeeming);
    const bool maybe_redeemed = buffer != nullptr;
    if (!maybe_redeemed) buffer = claim(user, Status::full, Status::redeeming);
    if (buffer == nullptr) return std::nullopt;

    CheckedTensors tensors;
    try {
      // Now and then the ticket is redeemed a second time, which must fail.
      for (int tries = user.random.one_in(256) ? 2 : 1; tries > 0; --tries) {
        Tensor tensor = redeem(read_text(buffer->ticket));
        if (!storm_.deliveries.note_received(buffer->id, index_)) ++shared_.corrupt;
        tensors.emplace_back(std::move(tensor), buffer->key, shared_.corrupt);
      }
    } catch (const TicketError&) {
      if (maybe_redeemed) storm_.deliveries.allow_loss_of(buffer->id);
    }
    if (tensors.size() > 1) tensors.pop_back();
    buffer->state = {Status::empty, 0};
    return tensors;
  }

  void maintain() override {
    for (TicketBuffer& buffer : buffers()) {
      if (buffer.state.load().status != Status::needs_scope) continue;
      buffer.scope_number = ++last_scope_number_;
      scopes_.insert_or_assign(&buffer, domain_.scope(scope_name(buffer)));
      buffer.state = {Status::empty, 0};
    }
  }

 private:
  [[nodiscard]] std::span<TicketBuffer> buffers() const { return shared_.ticket_buffers; }
  static std::string scope_name(const TicketBuffer& buffer) {
    return cat("tickets-", buffer.scope_number.load());
  }

  // Moves some buffer from one status to another. Returns null if no buffer has the first status.
  TicketBuffer* claim(RouteUser& user, Status from, Status to) const {
    const std::size_t first = user.random.below(buffers().size());
    for (std::size_t i = 0; i < buffers().size(); ++i) {
      TicketBuffer& buffer = buffers()[(first + i) % buffers().size()];
      TicketBuffer::State seen = buffer.state;
      if (seen.status == from && buffer.state.compare_exchange_strong(seen, {to, user.worker})) {
        return &buffer;
      }
    }
    return nullptr;
  }

  // Only the supervisor uses these fields.
  std::map<const TicketBuffer*, Scope> scopes_;
  std::uint64_t last_scope_number_ = 0;
};

}  // namespace tensorlease::cli
