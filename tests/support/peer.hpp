// SPDX-License-Identifier: Apache-2.0
// This file declares the connection between a parent and its child.
#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <utility>

#include "support/system.hpp"

namespace tensorlease::test {

/// The deadline for what should happen at once. Only a failing test waits this long.
inline constexpr std::chrono::seconds wait_limit{30};

/// One end of the connection over which a parent and its child take turns.
class Peer {
 public:
  explicit Peer(Descriptor socket) noexcept : socket_(std::move(socket)) {}

  /// Lets one `await` at the other end return `bytes`.
  void post(std::string_view bytes = {});
  /// Returns the next post. Throws if the other end has gone, or is silent for `deadline`.
  std::string await(std::chrono::milliseconds deadline = wait_limit);
  /// Posts, then awaits the answer.
  std::string ask(std::string_view bytes = {}) {
    post(bytes);
    return await();
  }
  /// Returns true if `await` would not wait.
  [[nodiscard]] bool has_posted() const { return readable(std::chrono::milliseconds(0)); }

 private:
  [[nodiscard]] bool readable(std::chrono::milliseconds deadline) const;
  void write(const void* data, std::size_t size) const;
  void read(void* data, std::size_t size, std::chrono::milliseconds deadline) const;

  Descriptor socket_;
};

}  // namespace tensorlease::test
