// SPDX-License-Identifier: Apache-2.0
// The control channel's frames, and the calls that move them over a non-blocking socket together
// with descriptors.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "control.pb.h"
#include "tensorlease/core/fd.hpp"

namespace tensorlease::detail {

inline constexpr std::size_t max_request_size = 4096;
inline constexpr std::size_t max_reply_size = std::size_t{16} << 20;
inline constexpr std::size_t max_frame_fds = 16;

std::string encode_frame(const google::protobuf::MessageLite& message);

/// Parses the frame that `bytes` starts with. Returns false if the frame is not complete yet, and
/// throws `DomainError` if the frame is malformed or declares more than `limit` bytes.
bool decode_frame(std::string_view bytes, std::size_t limit,
                  google::protobuf::MessageLite& message);

/// Two connected, non-blocking sockets that keep the boundaries of messages.
using SocketPair = std::array<Fd, 2>;
SocketPair make_socket_pair();

enum class Transfer : std::uint8_t { moved, would_block, hung_up };

/// Sends a prefix of `bytes`, and removes that prefix. The descriptors go with the first byte.
Transfer send_some(const Fd& socket, std::string_view& bytes, std::span<const int> fds = {});
/// Appends what has arrived to `bytes` and `fds`. Descriptors are discarded if `fds` is null.
/// Throws `DomainError` if the process has no room for the descriptors.
Transfer receive_some(const Fd& socket, std::string& bytes, std::vector<Fd>* fds, int flags = 0);

}  // namespace tensorlease::detail
