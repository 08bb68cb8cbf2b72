// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "tensorlease/core/fork_gate.hpp"

namespace tensorlease::detail {

/// Where a domain listens: an abstract socket that includes the user's id, or a socket file.
class Address {
 public:
  static constexpr std::size_t max_name = 80;

  /// Throws `InvalidArgument` for a name that cannot be one.
  explicit Address(std::string_view name);

  /// What the abstract names of this user's domains start with, after their zero byte.
  static std::string abstract_prefix();

  /// Where the member with that id answers for itself alone. Throws `InvalidArgument` if a path
  /// leaves no room for the id.
  [[nodiscard]] Address of_member(std::string_view domain_id, std::uint32_t id) const;

  [[nodiscard]] const std::string& name() const noexcept { return name_; }

  struct Connection {
    Fd socket;                 ///< non-blocking; empty if it failed
    bool no_listener = false;  ///< it failed because nobody listens
    bool sends_proof = false;  ///< each end sends its own socket, as peer_user.hpp describes
  };
  /// Throws `DomainError` if the listener has another user id.
  [[nodiscard]] Connection connect() const;

  /// A non-blocking listening socket, or none if someone else has the address or is taking it.
  [[nodiscard]] Fd listen() const;
  /// Removes the socket file, if there is one and nobody listens on it.
  void remove_if_stale() const noexcept;

 private:
  [[nodiscard]] bool is_path() const noexcept { return address_.sun_path[0] != '\0'; }
  [[nodiscard]] const sockaddr* raw() const noexcept {
    return reinterpret_cast<const sockaddr*>(&address_);
  }
  void assign(std::string_view bytes) noexcept;
  [[nodiscard]] Fd prepare_path() const;

  std::string name_;
  sockaddr_un address_{};
  socklen_t size_ = 0;
};

}  // namespace tensorlease::detail
