// SPDX-License-Identifier: Apache-2.0
// Sends a control request and receives its reply, with retries.
#include "tensorlease/ipc/control_client.hpp"

#include <poll.h>

#include "control/peer_user.hpp"
#include "tensorlease/core/layout.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// A member may be stopped after it has accepted. Another member will take the next connection.
constexpr Timeout longest_attempt = std::chrono::seconds(1);

std::optional<Response> exchange(const Address::Connection& connection, std::string_view frame,
                                 PeerDeadline& deadline) {
  const Fd& socket = connection.socket;
  const auto await = [&, start = deadline.waited()](short event) {
    const Timeout left = deadline.left();
    if (left == Timeout{0} || deadline.waited() - start >= longest_attempt) return false;
    sleep_on_descriptor(socket.get(), event, std::min(left, WaitObserver::longest_sleep));
    return true;
  };
  // A member that refuses may hang up before it has read the request, so a hang-up here still leads
  // on to reading the reply.
  for (std::vector<int> proof(connection.sends_proof ? 1 : 0, socket.get()); !frame.empty();) {
    const Transfer result = send_some(socket, frame, proof);
    if (result == Transfer::moved) proof.clear();
    if (result == Transfer::hung_up) break;
    if (result == Transfer::would_block && !await(POLLOUT)) return std::nullopt;
  }
  Response response;
  for (std::string bytes; !decode_frame(bytes, max_reply_size, response.reply);) {
    const Transfer result = receive_some(socket, bytes, &response.fds);
    if (result == Transfer::hung_up) return std::nullopt;
    if (result == Transfer::would_block && !await(POLLIN)) return std::nullopt;
  }
  return response;
}

void check_reply(const proto::Reply& reply) {
  if (reply.layout_version() != layout_version) {
    throw DomainError(cat("it has layout version ", reply.layout_version(),
                          ", but this process has layout version ", layout_version,
                          "; use one release of tensorlease in all its processes"));
  }
  if (!reply.refusal().empty()) throw DomainError(cat("it refused: ", escape(reply.refusal())));
}

}  // namespace

std::optional<Response> send_request(const Address& address, proto::Request request,
                                     PeerDeadline& deadline) {
  request.set_layout_version(layout_version);
  const std::string frame = encode_frame(request);
  while (true) {
    const Address::Connection connection = address.connect();
    if (connection.no_listener) return std::nullopt;
    if (connection.socket) {
      if (std::optional<Response> response = exchange(connection, frame, deadline)) {
        check_reply(response->reply);
        check_peer_proof(connection.socket, response->fds);
        if (connection.sends_proof && !response->fds.empty()) response->fds.pop_back();
        return response;
      }
    }
    pause_before_retry(deadline);
  }
}

void pause_before_retry(PeerDeadline& deadline) {
  if (deadline.passed()) {
    throw TimeoutError(cat("no member answered within ", format_duration(deadline.waited().count()),
                           "; they may all be stopped, or out of descriptors"));
  }
  sleep_for(std::chrono::milliseconds(1));
}

}  // namespace tensorlease::detail
