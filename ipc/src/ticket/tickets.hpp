// SPDX-License-Identifier: Apache-2.0
// The steps of issuing and redeeming a ticket.
#pragma once

#include <string>
#include <string_view>

#include "metadata.pb.h"
#include "tensorlease/tensor.hpp"

namespace tensorlease::detail {

class DomainState;

/// Returns a new ticket for `tensor`. `scope_storage` is the scope's control storage, or null for
/// the domain's own scope.
std::string issue_ticket(DomainState& domain, const Tensor& tensor, const Storage* scope_storage);

std::string encode_ticket(const proto::Ticket& ticket);
/// Throws `TicketError` unless the bytes are exactly what `encode_ticket` made.
proto::Ticket decode_ticket(std::string_view bytes);

/// Takes over the ticket's hold. `domain` must be the domain that the ticket names.
Tensor redeem_in(DomainState& domain, const proto::Ticket& ticket);

}  // namespace tensorlease::detail
