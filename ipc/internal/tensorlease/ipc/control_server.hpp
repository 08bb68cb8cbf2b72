// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <pthread.h>

#include <functional>
#include <memory>
#include <vector>

#include "tensorlease/ipc/frame.hpp"

namespace tensorlease::detail {

/// Starts a thread with all signals blocked, and returns 0 or an errno value.
int start_thread_without_signals(pthread_t& thread, void* (*run)(void*), void* argument) noexcept;

/// A thread, with all signals blocked, that answers on a domain's listening socket and keeps time
/// for its sweep. No client can make it wait. In a forked child it is inert, and its descriptors
/// are closed. It stops if the program closes one of them.
class ControlServer {
 public:
  /// All are called on the loop's thread.
  struct Service {
    /// Fills in the reply and the descriptors to send with it, which must stay open. The request
    /// has this layout version. What it throws becomes a refusal.
    std::function<void(const proto::Request&, int listener, proto::Reply&, std::vector<int>& fds)>
        handle_request;
    /// Returns false to stop the loop, which then closes its listener.
    std::function<bool()> sweep;
    /// If set, it answers instead, with descriptors that are closed once they have been sent.
    std::function<std::vector<Fd>(const proto::Request&, proto::Reply&)> handle_with_owned_fds =
        nullptr;
  };

  ControlServer(Fd listener, Service service);
  ~ControlServer();
  ControlServer(const ControlServer&) = delete;
  ControlServer& operator=(const ControlServer&) = delete;

  /// False in a forked child, and once the loop has stopped or lost a descriptor.
  [[nodiscard]] bool is_running() const noexcept;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace tensorlease::detail
