// SPDX-License-Identifier: Apache-2.0
// The socket addresses of domains, of their members and of their bells.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "tensorlease/core/fd.hpp"

namespace tensorlease::detail {

/// Where a domain listens: an abstract socket that includes the user's id, or a socket file.
class Address {
 public:
  static constexpr std::size_t max_name = 80;

  /// Throws `InvalidArgument` unless `name` is a valid name for a domain.
  explicit Address(std::string_view name);

  /// Returns what the abstract names of this user's domains start with, after their zero byte.
  static std::string abstract_prefix();

  /// Returns the address at which only the member with that id listens. Throws `InvalidArgument` if
  /// a path leaves no room for the id.
  [[nodiscard]] Address of_member(std::string_view domain_id, std::uint32_t id) const;
  /// Returns the address of a bell, on which `listen` makes a datagram socket. Throws
  /// `InvalidArgument` if a path leaves no room for the number.
  [[nodiscard]] Address of_bell(std::string_view domain_id, std::uint32_t number) const;
  /// Returns the bytes that come before the number in a bell's address.
  [[nodiscard]] std::string bell_prefix(std::string_view domain_id) const;

  [[nodiscard]] const std::string& name() const noexcept { return name_; }

  struct Connection {
    Fd socket;                 ///< The socket is non-blocking, or empty if connecting failed.
    bool no_listener = false;  ///< Connecting failed because nobody listens.
    bool sends_proof = false;  ///< Each end sends its own socket; see peer_user.hpp.
  };
  /// Connects without waiting. Throws `DomainError` if the listener has another user id.
  [[nodiscard]] Connection connect() const;

  /// Returns a non-blocking listening socket, or an empty `Fd` if another process has the address
  /// or is taking it.
  [[nodiscard]] Fd listen() const;
  /// Removes the socket file, if the address is a path on which nobody listens.
  void remove_if_stale() const noexcept;

 private:
  [[nodiscard]] bool is_path() const noexcept { return address_.sun_path[0] != '\0'; }
  [[nodiscard]] const sockaddr* raw() const noexcept {
    return reinterpret_cast<const sockaddr*>(&address_);
  }
  void assign(std::string_view bytes) noexcept;
  [[nodiscard]] Fd prepare_path() const;
  [[nodiscard]] bool has_listener() const;

  std::string name_;
  sockaddr_un address_{};
  socklen_t size_ = 0;
  int type_ = SOCK_STREAM;
};

}  // namespace tensorlease::detail
