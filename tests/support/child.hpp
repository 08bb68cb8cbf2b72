// SPDX-License-Identifier: Apache-2.0
// Runs parts of a test in real child processes.
//
//   auto child = Child::exec([](Parent& parent) {
//     EXPECT_EQ(parent.arg(0), "ping");  // a failure here fails the test
//     parent.post("pong");
//   }, {"ping"});
//   EXPECT_EQ(child.await(), "pong");
//   child.join();
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "support/launch.hpp"
#include "support/peer.hpp"
#include "support/system.hpp"

namespace tensorlease::test {

/// A child's end of the connection to its parent.
class Parent : public Peer {
 public:
  Parent(Peer peer, std::vector<std::string> args) noexcept
      : Peer(std::move(peer)), args_(std::move(args)) {}

  /// Returns one of the arguments given to `Child::exec`.
  [[nodiscard]] const std::string& arg(std::size_t index) const { return args_.at(index); }
  /// Posts, then keeps everything that this process has until the parent kills it.
  [[noreturn]] void post_and_linger(std::string_view bytes = {});

 private:
  std::vector<std::string> args_;
};

/// A child process. Its GoogleTest failures, an exception that escapes its body, and any end other
/// than returning or being killed through this handle all fail the running test. It never outlives
/// this handle, or the thread that started it.
class Child : public Peer {
 public:
  using Body = std::function<void(Parent&)>;

  /// Runs `body` in a fork of this process, which then leaves by `_exit`. ThreadSanitizer cannot
  /// join a thread in such a child: a body that needs threads belongs in `exec`.
  [[nodiscard]] static Child fork(const Body& body);

  /// Runs `body`, a lambda without captures, in a new run of this program that inherits no handle.
  /// Arguments may hold any bytes.
  template <typename Lambda>
  [[nodiscard]] static Child exec(Lambda /*body*/, const std::vector<std::string>& args = {},
                                  const Isolation& isolation = {}) {
    static_assert(std::is_empty_v<Lambda>, "captures do not survive exec: pass arguments");
    return exec_registered(registered<Lambda>, args, isolation);
  }

  /// `main` calls this. If `exec` started this process, it runs the child's body and returns true.
  static bool run_if_requested(int argc, char** argv);

  Child(Child&& other) noexcept;
  Child& operator=(Child&&) = delete;
  /// Kills the child if it still runs.
  ~Child();

  /// Waits for the body to return. After `deadline`, fails the test and kills the child.
  void join(std::chrono::milliseconds deadline = wait_limit);
  /// Sends SIGKILL and reaps the child.
  void kill();
  /// Sends SIGKILL and waits for the death, but leaves a zombie.
  void kill_unreaped();
  /// Sends SIGSTOP and waits until the child has stopped.
  void stop() const;
  /// Sends SIGCONT.
  void resume() const;

  [[nodiscard]] pid_t pid() const noexcept { return pid_; }

 private:
  using Function = void (*)(Parent&);
  struct Ends;

  Child(pid_t pid, Ends& ends) noexcept;
  static std::size_t add_to_registry(Function body) noexcept;
  static Child exec_registered(std::size_t body, const std::vector<std::string>& args,
                               const Isolation& isolation);
  void send_signal(int signal) const;
  [[nodiscard]] bool reaches(int state, std::chrono::milliseconds deadline) const;

  // Every run of a program registers its bodies before `main`, in the same order.
  template <typename Lambda>
  static inline const std::size_t registered = add_to_registry([](Parent& parent) {
    Lambda{}(parent);
  });

  pid_t pid_;
  Descriptor failures_;
  bool killed_ = false;
  bool reaped_ = false;
};

}  // namespace tensorlease::test
