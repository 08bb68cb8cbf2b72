// SPDX-License-Identifier: Apache-2.0
// The server's side of the control channel.
#pragma once

#include <pthread.h>

#include <atomic>
#include <functional>
#include <list>
#include <vector>

#include "tensorlease/ipc/frame.hpp"
#include "tensorlease/options.hpp"

namespace tensorlease::detail {

/// Starts a thread with all signals blocked, and returns 0 or an errno value.
int start_thread_without_signals(pthread_t& thread, void* (*run)(void*), void* argument) noexcept;

/// The descriptors to send with a reply.
struct ReplyFds {
  std::vector<int> numbers;  ///< These descriptors must stay open until the reply has been sent.
  std::vector<Fd> owned;     ///< The server closes these descriptors after that.
};

/// A thread, with all signals blocked, that serves requests on a listening socket and calls a
/// periodic sweep. No client can make the thread wait. In a forked child the server does nothing,
/// and its descriptors are closed. The server stops if the program closes one of its descriptors.
class ControlServer final : private ForkObserver {
 public:
  /// Fills in a reply and its descriptors. The request has this process's layout version. An
  /// exception becomes a refusal.
  using Handler =
      std::function<void(const proto::Request&, int listener, proto::Reply&, ReplyFds&)>;

  /// The server's thread calls `handler` for each request, and `sweep` every `sweep_period`. If
  /// `sweep` returns false, the server stops and closes its listener.
  ControlServer(Fd listener, Handler handler, std::function<bool()> sweep);
  ~ControlServer();

  /// Returns false in a forked child, and once the server has stopped or lost a descriptor.
  [[nodiscard]] bool is_running() const noexcept;

 private:
  struct Connection {
    Fd socket;
    int age = 0;
    bool sends_proof = false;
    std::string request;
    std::string reply;
    std::string_view unsent;
    ReplyFds fds;
  };

  void after_fork_in_child() noexcept override;

  void run_from_loop() noexcept;
  void poll_from_loop(Timeout timeout) noexcept;
  void accept_from_loop() noexcept;
  bool tick_from_loop() noexcept;
  bool serve_from_loop(Connection& connection);
  void remove_closed_from_loop() noexcept;

  Fd listener_;
  Handler handler_;
  std::function<bool()> sweep_;
  SocketPair wake_ = make_socket_pair();
  std::atomic<bool> stopping_{false};
  bool accepting_ = true;
  // The newest connection comes first. The list changes only with the fork gate closed.
  std::list<Connection> connections_;
  pthread_t thread_{};
  bool forked_ = false;
};

}  // namespace tensorlease::detail
