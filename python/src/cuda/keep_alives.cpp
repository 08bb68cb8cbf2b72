// SPDX-License-Identifier: Apache-2.0
// Counts the deleters that are running, and shuts the others out at exit.
#include "cuda/keep_alives.hpp"

#include <atomic>
#include <thread>

#include "daemon_threads.hpp"
#include "tensorlease/core/wait.hpp"

namespace tensorlease::python {

namespace {

constinit std::atomic<bool> is_stopped{false};
constinit std::atomic<int> running_deleters{0};

}  // namespace

std::shared_ptr<void> until_python_exits(std::shared_ptr<void> keep_alive) {
  if (!keep_alive) return nullptr;
  const auto destroy = [](const std::shared_ptr<void>* kept) {
    ++running_deleters;
    if (!is_stopped.load()) {
      park_this_thread_at_exit();  // The deleter may outlast the wait below.
      delete kept;
    }
    --running_deleters;
  };
  return std::shared_ptr<std::shared_ptr<void>>(new auto(std::move(keep_alive)), destroy);
}

void stop_destroying_keep_alives() noexcept {
  is_stopped.store(true);
  for (detail::Deadline deadline(std::chrono::seconds(1));
       running_deleters.load() != 0 && !deadline.passed();) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace tensorlease::python
