// SPDX-License-Identifier: Apache-2.0
// This file implements the connection between a parent and its child.
#include "support/peer.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <stdexcept>

namespace tensorlease::test {

void Peer::post(std::string_view bytes) {
  const std::size_t size = bytes.size();
  write(&size, sizeof size);
  write(bytes.data(), size);
}

std::string Peer::await(std::chrono::milliseconds deadline) {
  std::size_t size = 0;
  read(&size, sizeof size, deadline);
  std::string bytes(size, '\0');
  read(bytes.data(), size, deadline);
  return bytes;
}

bool Peer::readable(std::chrono::milliseconds deadline) const {
  pollfd wanted{socket_.get(), POLLIN, 0};
  return TEMP_FAILURE_RETRY(::poll(&wanted, 1, static_cast<int>(deadline.count()))) > 0;
}

void Peer::write(const void* data, std::size_t size) const {
  const timeval deadline{wait_limit.count(), 0};
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_SNDTIMEO, &deadline, sizeof deadline);
  for (std::size_t done = 0; done < size;) {
    const auto sent = TEMP_FAILURE_RETRY(
        ::send(socket_.get(), static_cast<const char*>(data) + done, size - done, MSG_NOSIGNAL));
    if (sent < 0) throw std::runtime_error("post: the other process has ended or does not read");
    done += sent;
  }
}

void Peer::read(void* data, std::size_t size, std::chrono::milliseconds deadline) const {
  for (std::size_t done = 0; done < size;) {
    if (!readable(deadline)) {
      throw std::runtime_error("await: nothing in " + std::to_string(deadline.count()) + " ms");
    }
    const auto got = ::recv(socket_.get(), static_cast<char*>(data) + done, size - done, 0);
    if (got <= 0) throw std::runtime_error("await: the other process has ended");
    done += got;
  }
}

}  // namespace tensorlease::test
