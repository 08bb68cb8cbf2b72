// SPDX-License-Identifier: Apache-2.0
// The signals that are passed on to a user's command, and the wait for them.
#pragma once

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <vector>

#include "tensorlease/core/fd.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/options.hpp"

namespace tensorlease::cli {

/// Returns the signals that are passed on. The signals of job control are not among them, since
/// they go to the whole process group and must stop this process too.
inline sigset_t passed_signals() {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM,
                           SIGURG, SIGXCPU, SIGWINCH, SIGPWR}) {
    sigaddset(&set, number);
  }
  for (int number = SIGRTMIN; number <= SIGRTMAX; ++number) sigaddset(&set, number);
  return set;
}

/// Returns whether the signal asks a job to end. One that is ignored, as under `nohup`, does not.
inline bool asks_to_end(int number) {
  struct sigaction action {};
  sigaction(number, nullptr, &action);
  return action.sa_handler != SIG_IGN &&
         (number == SIGHUP || number == SIGINT || number == SIGQUIT || number == SIGTERM);
}

/// Blocks a set of signals for good, and reads them from a descriptor.
class SignalReader {
 public:
  explicit SignalReader(const sigset_t& set)
      : fd_(detail::Fd::from([&set] { return signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC); })) {
    if (!fd_) detail::throw_system_error("cannot wait for signals", errno);
    pthread_sigmask(SIG_BLOCK, &set, nullptr);
  }

  /// Waits for a signal, for `socket` to be readable or for at most a minute. Returns the signals.
  [[nodiscard]] std::vector<int> wait(const detail::Fd& socket, Timeout timeout) const {
    const Timeout limit = std::clamp<Timeout>(timeout, Timeout{0}, std::chrono::minutes(1));
    std::array<pollfd, 2> watched{{{fd_.get(), POLLIN, 0}, {socket.get(), POLLIN, 0}}};
    poll(watched.data(), watched.size(),
         static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(limit).count()));
    std::vector<int> numbers;
    for (signalfd_siginfo info{}; read(watched[0].fd, &info, sizeof info) > 0;) {
      numbers.push_back(static_cast<int>(info.ssi_signo));
    }
    return numbers;
  }

 private:
  detail::Fd fd_;
};

}  // namespace tensorlease::cli
