// SPDX-License-Identifier: Apache-2.0
// Lists this process's ringers, and sends a datagram to a bell.
#include "tensorlease/ipc/bell_ringer.hpp"

#include <unistd.h>

#include <cerrno>
#include <charconv>

namespace tensorlease::detail {

namespace {

int new_datagram_socket() noexcept {
  return socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

}  // namespace

// Listings are reused and never freed, so that `find` needs no lock. The fork gate guards changes.
struct BellRinger::Listing {
  std::atomic<const std::byte*> base{nullptr};  // This is null while the listing is unused.
  const BellRinger* ringer = nullptr;
  Listing* next = nullptr;
};

std::atomic<BellRinger::Listing*>& BellRinger::first_listing() noexcept {
  static constinit std::atomic<Listing*> first{nullptr};
  return first;
}

BellRinger::BellRinger(const std::byte* base, const Address& address, std::string_view domain_id)
    : prefix_(address.bell_prefix(domain_id)), socket_(Fd::from(new_datagram_socket)) {
  const ForkGate gate;
  socket_.let_children_inherit();
  listing_ = first_listing().load();
  while (listing_ != nullptr && listing_->base.load() != nullptr) listing_ = listing_->next;
  if (listing_ == nullptr) {
    listing_ = new Listing{.next = first_listing().load()};
    first_listing().store(listing_);
  }
  listing_->ringer = this;
  listing_->base.store(base);
}

BellRinger::~BellRinger() {
  const ForkGate gate;
  listing_->base.store(nullptr);
}

const BellRinger* BellRinger::find(const std::byte* base) noexcept {
  const Listing* listing = first_listing().load();
  while (listing != nullptr && listing->base.load() != base) listing = listing->next;
  return listing != nullptr ? listing->ringer : nullptr;
}

void BellRinger::ring(std::uint32_t bell) const noexcept {
  sockaddr_un to{};
  to.sun_family = AF_UNIX;
  char* const number = to.sun_path + prefix_.copy(to.sun_path, sizeof to.sun_path);
  const auto [end, error] = std::to_chars(number, std::end(to.sun_path), bell);
  if (error != std::errc()) return;  // No bell can have so long a path.

  const auto send_from = [&to, size = end - reinterpret_cast<char*>(&to)](int fd) {
    return sendto(fd, "", 1, MSG_NOSIGNAL, reinterpret_cast<const sockaddr*>(&to),
                  static_cast<socklen_t>(size)) == 1;
  };
  if (send_from(socket_.get()) || (errno != EAGAIN && errno != EBADF)) return;
  // The program has closed the socket, or datagrams that stopped members have not read fill its
  // buffer. If the bell's own queue is full instead, the bell is readable already.
  if (const int spare = new_datagram_socket(); spare >= 0) {
    send_from(spare);
    close(spare);
  }
}

}  // namespace tensorlease::detail
