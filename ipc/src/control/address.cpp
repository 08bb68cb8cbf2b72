// SPDX-License-Identifier: Apache-2.0
// Connects to and listens on a domain's socket, and removes a stale socket file.
#include "tensorlease/ipc/address.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "control/peer_user.hpp"
#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/core/machine.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

Fd new_socket(int type) {
  Fd fd = Fd::from([type] { return socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!fd) throw_system_error("cannot create a socket", errno);
  return fd;
}

}  // namespace

Address::Address(std::string_view name) : name_(name) {
  if (name.find('\0') != std::string_view::npos) throw InvalidArgument("the name has a zero byte");
  std::string bytes;
  if (name.find('/') == std::string_view::npos) {
    check_name_size(name, max_name);
    bytes = '\0' + abstract_prefix() + name_;
  } else {
    std::error_code error;
    bytes = name_ = std::filesystem::absolute(name_, error).string();
    if (error) throw_system_error("cannot find the current folder", error.value());
    if (name_.ends_with('/')) throw InvalidArgument("the path must name a file, not a folder");
    if (bytes.size() >= sizeof address_.sun_path) {
      throw InvalidArgument(cat("the absolute path has ", bytes.size(),
                                " bytes, but a socket's may have ", sizeof address_.sun_path - 1));
    }
  }
  assign(bytes);
}

Address Address::of_member(std::string_view domain_id, std::uint32_t id) const {
  if (is_path()) return Address(cat(name_, "@", id));
  Address address = *this;
  address.assign('\0' + cat("tensorlease-member/", geteuid(), "/", hex(domain_id), "/", id));
  return address;
}

Address Address::of_bell(std::string_view domain_id, std::uint32_t number) const {
  const std::string bytes = cat(bell_prefix(domain_id), number);
  Address address = is_path() ? Address(bytes) : *this;
  address.assign(bytes);
  address.type_ = SOCK_DGRAM;
  return address;
}

std::string Address::bell_prefix(std::string_view domain_id) const {
  return is_path() ? cat(name_, "@b") : '\0' + cat("tensorlease-bell/", hex(domain_id), "/");
}

void Address::assign(std::string_view bytes) noexcept {
  address_ = {};
  address_.sun_family = AF_UNIX;
  bytes.copy(address_.sun_path, sizeof address_.sun_path);
  size_ = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + bytes.size());
}

std::string Address::abstract_prefix() { return cat("tensorlease/", geteuid(), "/"); }

Address::Connection Address::connect() const {
  // A path may lead into a user namespace, whose members need a proof even if this process needs
  // none.
  const bool sends_proof = user_ids_can_mislead() || is_path();
  Fd socket = new_socket(type_);
  if (sends_proof) {
    // A socket can serve as a proof only if it has a unique name.
    Address own = *this;
    own.assign('\0' + cat("tensorlease-client/", hex(random_bytes(16))));
    if (bind(socket.get(), own.raw(), own.size_) != 0)
      throw_system_error("cannot name a socket", errno);
  }
  if (::connect(socket.get(), raw(), size_) != 0) {
    if (errno == ECONNREFUSED || errno == ENOENT) return {Fd(), true};
    if (errno == EAGAIN || errno == EINTR) return {};
    throw_system_error(errno == EACCES ? "its socket or folder belongs to another user"
                                       : "cannot connect to its socket",
                       errno);
  }
  check_peer_id(socket);
  return {std::move(socket), false, sends_proof};
}

Fd Address::listen() const {
  Fd folder_lock;
  if (is_path()) {
    folder_lock = prepare_path();
    // A datagram socket accepts connections as soon as it is bound, so it can do without the lock.
    if (!folder_lock && type_ == SOCK_STREAM) return {};
  }
  Fd socket = new_socket(type_);
  // The socket file takes its mode from the socket.
  if (fchmod(socket.get(), 0600) != 0 || bind(socket.get(), raw(), size_) != 0 ||
      (type_ == SOCK_STREAM && ::listen(socket.get(), SOMAXCONN) != 0)) {
    if (errno == EADDRINUSE) return {};
    throw_system_error("cannot listen on its socket", errno);
  }
  return socket;
}

void Address::remove_if_stale() const noexcept {
  // After an error, the next process to create the domain replaces the file.
  if (is_path()) ignore_errors([this] { static_cast<void>(prepare_path()); });
}

bool Address::has_listener() const {
  if (type_ == SOCK_STREAM) return !connect().no_listener;
  const Fd socket = new_socket(type_);
  return ::connect(socket.get(), raw(), size_) == 0 || (errno != ECONNREFUSED && errno != ENOENT);
}

// Locks the folder and removes a dead domain's socket file. Returns the lock, or an empty `Fd` if
// the path is in use. Binding happens under the same lock, so a socket that refuses connections
// here cannot be a socket that is about to listen.
Fd Address::prepare_path() const {
  const std::string folder = std::filesystem::path(name_).parent_path();
  Fd lock = Fd::from([&] { return open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); });
  if (!lock) throw_system_error(cat("cannot open the folder ", quote(folder)), errno);
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK || errno == EINTR) return {};
    throw_system_error(cat("cannot lock the folder ", quote(folder)), errno);
  }

  struct stat file {};
  if (lstat(name_.c_str(), &file) != 0) return lock;
  if (!S_ISSOCK(file.st_mode)) throw DomainError("that path exists and is not a socket");
  if (!is_own_file(name_, file)) {
    throw DomainError(cat("its socket belongs to another user (uid ", file.st_uid, ")"));
  }
  if (has_listener()) return {};
  if (unlink(name_.c_str()) != 0) throw_system_error("cannot remove its stale socket", errno);
  return lock;
}

}  // namespace tensorlease::detail
