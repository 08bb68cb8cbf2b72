// SPDX-License-Identifier: Apache-2.0
// Checks the user at the other end of a socket, by its id and by its proof.
#include "control/peer_user.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <charconv>
#include <optional>

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

constexpr const char* never_shared = "a domain is never shared with another user, and ";

std::optional<ucred> peer_credentials(const Fd& socket) noexcept {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer;
}

// Returns the id that a user namespace shows for every user that it does not map.
uid_t read_overflow_uid() {
  const Fd file =
      Fd::from([] { return open("/proc/sys/kernel/overflowuid", O_RDONLY | O_CLOEXEC); });
  if (!file && errno == EMFILE) throw_system_error("cannot read the overflow user id", errno);
  uid_t uid = 65534;
  std::array<char, 16> text{};
  if (file && read(file.get(), text.data(), text.size()) > 0) {
    std::from_chars(text.data(), text.data() + text.size(), uid);
  }
  return uid;
}

// Returns whether `SO_PEERCRED` gives the caller's own credentials. An unconnected socket has no
// peer, so credentials for such a socket can only be the caller's.
bool are_credentials_echoed() {
  const Fd unconnected = Fd::from([] { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); });
  if (!unconnected) throw_system_error("cannot create a socket", errno);
  const std::optional<ucred> peer = peer_credentials(unconnected);
  return peer && peer->pid == getpid();
}

// Returns the socket's own name or its peer's name, or an empty string if there is none.
std::string socket_name(const Fd& socket, int (*get_name)(int, sockaddr*, socklen_t*)) {
  sockaddr_un address{};
  socklen_t size = sizeof address;
  constexpr std::size_t start = offsetof(sockaddr_un, sun_path);
  if (get_name(socket.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0 ||
      address.sun_family != AF_UNIX || size <= start) {
    return {};
  }
  return {address.sun_path, std::min(size - start, sizeof address.sun_path)};
}

bool are_two_ends(const Fd& mine, const Fd& theirs) {
  const std::string my_name = socket_name(mine, getsockname);
  const std::string their_name = socket_name(mine, getpeername);
  return !my_name.empty() && !their_name.empty() &&
         socket_name(theirs, getsockname) == their_name &&
         socket_name(theirs, getpeername) == my_name;
}

// Only a file's owner may change the file's mode, apart from a privileged user, who sees true ids.
bool is_own_socket(const Fd& socket) {
  struct stat file {};
  return fstat(socket.get(), &file) == 0 && file.st_uid == geteuid() &&
         fchmod(socket.get(), file.st_mode & ALLPERMS) == 0;
}

}  // namespace

bool user_ids_can_mislead() {
  // A process may change its user, but the overflow id and the echoing of credentials never change.
  constexpr std::int64_t unknown = -1;
  static constinit std::atomic<std::int64_t> overflow_uid{unknown};
  static constinit std::atomic<bool> echoed{false};
  if (overflow_uid.load() == unknown) {
    echoed.store(are_credentials_echoed());
    overflow_uid.store(read_overflow_uid());
  }
  return echoed.load() || geteuid() == overflow_uid.load();
}

void check_peer_id(const Fd& socket) {
  const std::optional<ucred> peer = peer_credentials(socket);
  if (!peer) throw DomainError("the user at the other end of the socket is unknown");
  if (peer->uid == geteuid()) return;
  throw DomainError(cat(never_shared, "the two ends have uids ", geteuid(), " and ", peer->uid));
}

void check_peer_proof(const Fd& socket, std::span<const Fd> received) {
  if (!user_ids_can_mislead()) return;
  if (received.empty() || !are_two_ends(socket, received.back())) {
    throw DomainError(
        cat(never_shared, "the other end did not prove its user, as it must in this sandbox"));
  }
  if (is_own_socket(received.back())) return;
  throw DomainError(cat(never_shared, "the two ends have different users; choose another name"));
}

bool is_own_file(const std::string& path, const struct stat& file) {
  if (file.st_uid != geteuid()) return false;
  // Setting a file's times needs the same right as changing its mode, and need not follow a
  // symbolic link.
  const std::array times{file.st_atim, file.st_mtim};
  return !user_ids_can_mislead() ||
         utimensat(AT_FDCWD, path.c_str(), times.data(), AT_SYMLINK_NOFOLLOW) == 0 ||
         errno != EPERM;
}

}  // namespace tensorlease::detail
