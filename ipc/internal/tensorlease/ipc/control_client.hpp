// SPDX-License-Identifier: Apache-2.0
// The client's side of the control channel.
#pragma once

#include <optional>
#include <vector>

#include "tensorlease/core/wait.hpp"
#include "tensorlease/ipc/address.hpp"
#include "tensorlease/ipc/frame.hpp"

namespace tensorlease::detail {

/// A member's reply, with the descriptors that came with it.
struct Response {
  proto::Reply reply;
  std::vector<Fd> fds;
};

/// Sends a request to whichever member accepts at `address`, and sends it again if that member dies
/// or stalls. Returns nothing if nobody listens there. Throws `TimeoutError`, or `DomainError` for
/// a refusal, another user or another layout version.
std::optional<Response> send_request(const Address& address, proto::Request request,
                                     PeerDeadline& deadline);

/// Sleeps between two attempts at an address. Throws `TimeoutError` once `deadline` has passed.
void pause_before_retry(PeerDeadline& deadline);

}  // namespace tensorlease::detail
