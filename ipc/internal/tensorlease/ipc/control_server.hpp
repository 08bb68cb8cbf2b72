// SPDX-License-Identifier: Apache-2.0
// The server's side of the control channel.
#pragma once

#include <pthread.h>

#include <functional>
#include <memory>
#include <vector>

#include "tensorlease/ipc/frame.hpp"

namespace tensorlease::detail {

/// Starts a thread with all signals blocked, and returns 0 or an errno value.
int start_thread_without_signals(pthread_t& thread, void* (*run)(void*), void* argument) noexcept;

/// A thread, with all signals blocked, that serves requests on a listening socket and calls a
/// periodic sweep. No client can make the thread wait. In a forked child the server does nothing,
/// and its descriptors are closed. The server stops if the program closes one of its descriptors.
class ControlServer : boost::noncopyable {
 public:
  /// The server calls these functions on its own thread.
  struct Service {
    /// Fills in the reply and the descriptors to send with the reply, which must stay open. The
    /// request has this process's layout version. An exception becomes a refusal.
    std::function<void(const proto::Request&, int listener, proto::Reply&, std::vector<int>& fds)>
        handle_request;
    /// Runs every `sweep_period`. Returning false stops the server, which then closes its listener.
    std::function<bool()> sweep;
    /// If this function is set, it replaces `handle_request`. The server closes the descriptors
    /// that it returns once they have been sent.
    std::function<std::vector<Fd>(const proto::Request&, proto::Reply&)> handle_with_owned_fds =
        nullptr;
  };

  ControlServer(Fd listener, Service service);
  ~ControlServer();

  /// Returns false in a forked child, and once the server has stopped or lost a descriptor.
  [[nodiscard]] bool is_running() const noexcept;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace tensorlease::detail
