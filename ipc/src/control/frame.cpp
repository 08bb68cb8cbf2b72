// SPDX-License-Identifier: Apache-2.0
// Encodes control frames, and sends and receives them with their descriptors.
#include "tensorlease/ipc/frame.hpp"

#include <boost/endian/conversion.hpp>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::size_t length_size = 4;

// One more descriptor may follow a frame's own, to prove the sender's user.
constexpr std::size_t max_sent_fds = max_frame_fds + 1;

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(sizeof(int) * max_sent_fds)> bytes{};
};

Transfer failure() noexcept {
  return errno == EAGAIN || errno == EINTR ? Transfer::would_block : Transfer::hung_up;
}

}  // namespace

std::string encode_frame(const google::protobuf::MessageLite& message) {
  std::string frame(length_size, '\0');
  if (!message.AppendToString(&frame)) throw LimitError("a control frame would exceed 2 GiB");
  boost::endian::store_little_u32(reinterpret_cast<unsigned char*>(frame.data()),
                                  static_cast<std::uint32_t>(frame.size() - length_size));
  return frame;
}

bool decode_frame(std::string_view bytes, std::size_t limit,
                  google::protobuf::MessageLite& message) {
  if (bytes.size() < length_size) return false;
  const std::uint32_t size =
      boost::endian::load_little_u32(reinterpret_cast<const unsigned char*>(bytes.data()));
  if (size > limit) {
    throw DomainError(cat("a control frame declares ", size, " bytes, but the limit is ", limit));
  }
  if (bytes.size() - length_size < size) return false;
  if (!message.ParseFromArray(bytes.data() + length_size, static_cast<int>(size))) {
    throw DomainError(cat("a control frame of ", size, " bytes is malformed"));
  }
  return true;
}

std::array<Fd, 2> make_socket_pair() {
  const ForkGate gate;
  std::array<int, 2> fds{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, fds.data()) != 0) {
    throw_system_error("cannot create a socket pair", errno);
  }
  std::array ends{Fd::from([&] { return fds[0]; }), Fd::from([&] { return fds[1]; })};
  if (!ends[0] || !ends[1]) throw_system_error("cannot create a socket pair", EMFILE);
  return ends;
}

Transfer send_some(const Fd& socket, std::string_view& bytes, std::span<const int> fds) {
  if (fds.size() > max_sent_fds) {
    throw LimitError(cat("a frame carries at most ", max_sent_fds, " descriptors"));
  }
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr header{};
  header.msg_iov = &data;
  header.msg_iovlen = 1;
  ControlBuffer control;
  if (!fds.empty()) {
    header.msg_control = control.bytes.data();
    header.msg_controllen = CMSG_SPACE(fds.size_bytes());
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(fds.size_bytes());
    std::memcpy(CMSG_DATA(rights), fds.data(), fds.size_bytes());
  }
  const ssize_t sent = sendmsg(socket.get(), &header, MSG_NOSIGNAL);
  if (sent < 0) return failure();
  bytes.remove_prefix(sent);
  return Transfer::moved;
}

Transfer receive_some(const Fd& socket, std::string& bytes, std::vector<Fd>* fds, int flags) {
  std::array<char, 4096> buffer{};
  iovec data{buffer.data(), buffer.size()};
  msghdr header{};
  header.msg_iov = &data;
  header.msg_iovlen = 1;
  ControlBuffer control;
  if (fds != nullptr) {
    fds->reserve(fds->size() + max_sent_fds);
    header.msg_control = control.bytes.data();
    header.msg_controllen = control.bytes.size();
  }

  const ForkGate gate;
  const ssize_t received = recvmsg(socket.get(), &header, flags | MSG_CMSG_CLOEXEC);
  if (received <= 0) return received == 0 ? Transfer::hung_up : failure();
  if (fds != nullptr) {
    bool lost = (header.msg_flags & MSG_CTRUNC) != 0;
    const cmsghdr* rights = CMSG_FIRSTHDR(&header);
    if (rights != nullptr && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
      for (std::size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
        int fd = -1;
        std::memcpy(&fd, CMSG_DATA(rights) + at, sizeof fd);
        lost |= !fds->emplace_back(Fd::from([fd] { return fd; }));
      }
    }
    if (lost) throw_system_error("cannot receive its descriptors", EMFILE);
  }
  bytes.append(buffer.data(), received);
  return Transfer::moved;
}

}  // namespace tensorlease::detail
