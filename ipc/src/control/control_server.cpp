// SPDX-License-Identifier: Apache-2.0
// The loop that accepts control connections and serves their requests.
#include "tensorlease/ipc/control_server.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <csignal>

#include "control/peer_user.hpp"
#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/core/member.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// Silent clients must not use up the program's descriptors. A real client that is cut off sends its
// request again.
constexpr std::size_t max_connections = 16;
constexpr int connection_lifetime_ticks = 20;

}  // namespace

int start_thread_without_signals(pthread_t& thread, void* (*run)(void*), void* argument) noexcept {
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const int error = pthread_create(&thread, nullptr, run, argument);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return error;
}

ControlServer::ControlServer(Fd listener, Handler handler, std::function<bool()> sweep)
    : listener_(std::move(listener)), handler_(std::move(handler)), sweep_(std::move(sweep)) {
  const auto run = [](void* self) -> void* {
    pthread_setname_np(pthread_self(), "tensorlease");
    static_cast<ControlServer*>(self)->run_from_loop();
    return nullptr;
  };
  const ForkGate gate;
  observe_forks();
  if (const int error = start_thread_without_signals(thread_, run, this); error != 0) {
    ignore_forks();
    throw_system_error("cannot start its thread", error);
  }
}

ControlServer::~ControlServer() {
  if (!forked_) {
    stopping_ = true;
    shutdown(wake_[1].get(), SHUT_WR);
    pthread_join(thread_, nullptr);
  }
  ignore_forks();
}

void ControlServer::after_fork_in_child() noexcept {
  // The loop's thread may have been changing the connections, so they are leaked, not destroyed.
  if (!std::exchange(forked_, true)) std::construct_at(&connections_);
}

void ControlServer::run_from_loop() noexcept {
  for (Deadline tick(sweep_period); !stopping_; remove_closed_from_loop()) {
    poll_from_loop(tick.left());
    if (!tick.passed()) continue;
    if (!tick_from_loop()) stopping_ = true;
    tick = Deadline(sweep_period);
  }
  const ForkGate gate;
  connections_.clear();
  listener_ = Fd();
}

// The loop calls `poll` itself. An event library keeps descriptors that it uses unchecked, and
// closes some of them in every forked child, whatever the program has since opened under their
// numbers.
void ControlServer::poll_from_loop(Timeout timeout) noexcept {
  std::array<pollfd, 2 + max_connections> watched{
      {{wake_[0].get(), POLLIN, 0}, {accepting_ ? listener_.get() : -1, POLLIN, 0}}};
  std::size_t count = 2;
  for (const Connection& connection : connections_) {
    const short event = connection.reply.empty() ? POLLIN : POLLOUT;
    watched.at(count++) = {connection.socket.get(), event, 0};
  }
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(timeout);
  if (poll(watched.data(), count, static_cast<int>(milliseconds.count())) < 0) {
    // `poll` fails if it has more entries than RLIMIT_NOFILE allows, or if memory is short.
    poll(nullptr, 0, static_cast<int>(milliseconds.count()));
    return;
  }
  if (watched[0].revents != 0) {
    stopping_ = true;
    return;
  }

  count = 2;
  for (Connection& connection : connections_) {
    if (watched.at(count++).revents == 0) continue;
    // An error means that not even a refusal could be made, so the connection is closed.
    bool stays_open = false;
    ignore_errors([&] { stays_open = serve_from_loop(connection); });
    if (!stays_open) connection.socket = Fd();
  }
  remove_closed_from_loop();
  if (watched[1].revents != 0) accept_from_loop();
}

void ControlServer::accept_from_loop() noexcept {
  Fd socket = Fd::from(
      [this] { return accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (!socket) {
    // If descriptors or memory ran out, other members get the clients until the next tick.
    accepting_ = errno == EAGAIN || errno == EINTR || errno == ECONNABORTED;
    return;
  }

  const ForkGate gate;
  if (connections_.size() == max_connections) connections_.pop_back();
  // If memory is short, the client sends its request again.
  ignore_errors([&] { connections_.emplace_front().socket = std::move(socket); });
}

// Closes old connections and runs the sweep. Returns false if the loop cannot go on.
bool ControlServer::tick_from_loop() noexcept {
  accepting_ = true;
  for (Connection& connection : connections_) {
    if (++connection.age > connection_lifetime_ticks) connection.socket = Fd();
  }
  return is_running() && sweep_();
}

void ControlServer::remove_closed_from_loop() noexcept {
  if (connections_.empty()) return;
  const ForkGate gate;
  connections_.remove_if([](const Connection& connection) { return !connection.socket; });
}

// Serves a connection as far as possible without waiting. Returns false when the connection is
// finished.
bool ControlServer::serve_from_loop(Connection& connection) {
  if (connection.reply.empty()) {
    const bool is_first = connection.request.empty();
    std::vector<Fd> proof;
    const Transfer result =
        receive_some(connection.socket, connection.request, is_first ? &proof : nullptr);
    if (result != Transfer::moved) return result == Transfer::would_block;
    proto::Reply reply;
    try {
      if (is_first) {
        check_peer_id(connection.socket);
        check_peer_proof(connection.socket, proof);
        connection.sends_proof = !proof.empty();
      }
      proto::Request request;
      if (!decode_frame(connection.request, max_request_size, request)) return true;
      if (request.layout_version() != layout_version) {
        throw DomainError(cat("the domain has layout version ", layout_version,
                              ", but the request has layout version ", request.layout_version()));
      }
      handler_(request, listener_.get(), reply, connection.fds);
      if (connection.sends_proof) connection.fds.numbers.push_back(connection.socket.get());
    } catch (const std::exception& error) {
      connection.fds.numbers.clear();
      reply.Clear();
      reply.set_refusal(error.what());
    }
    reply.set_layout_version(layout_version);
    connection.unsent = connection.reply = encode_frame(reply);
    critical_window();
  }
  const Transfer result = send_some(connection.socket, connection.unsent, connection.fds.numbers);
  if (result == Transfer::moved) connection.fds.numbers.clear();
  return result != Transfer::hung_up && !connection.unsent.empty();
}

bool ControlServer::is_running() const noexcept {
  const ForkGate gate;
  return !forked_ && !stopping_ && listener_.get() >= 0 && wake_[0].get() >= 0 &&
         wake_[1].get() >= 0;
}

}  // namespace tensorlease::detail
