// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <string>
#include <string_view>

#include "metadata.pb.h"
#include "tensorlease/tensor.hpp"

namespace tensorlease::detail {

class DomainState;

/// `scope_storage` is null for the domain's own scope.
std::string issue_ticket(DomainState& domain, const Tensor& tensor, const Storage* scope_storage);

std::string encode_ticket(const proto::Ticket& ticket);
/// Throws `TicketError` unless the bytes are exactly what `encode_ticket` made.
proto::Ticket decode_ticket(std::string_view bytes);

/// Takes the ticket's hold, in the domain that it names.
Tensor redeem_in(DomainState& domain, const proto::Ticket& ticket);

}  // namespace tensorlease::detail
