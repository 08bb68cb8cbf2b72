// SPDX-License-Identifier: Apache-2.0
// This file declares the interface through which the latency cases use each transport.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace bench {

/// A link is one end of a two-way connection between two processes, with one message in flight at a
/// time. tensorlease and each peer implement this interface, so that one loop times them all.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// Allocates a buffer, writes `stamp` into it and sends it.
  virtual void send(std::int64_t stamp) = 0;
  /// Receives a buffer, releases it and returns its stamp.
  virtual std::int64_t receive() = 0;
};

enum class End : std::uint8_t { near, far };
enum class Waiting : std::uint8_t { poll, sleep };

inline constexpr std::size_t link_capacity = 8;

/// These functions name the two directions, as `end` sees them.
inline const char* outgoing(End end) { return end == End::near ? "ping" : "pong"; }
inline const char* incoming(End end) { return end == End::near ? "pong" : "ping"; }

std::unique_ptr<Link> tensorlease_link(const std::string& domain, End end, std::int64_t bytes,
                                       Waiting waiting);

/// A bare link has one cache line for each direction, in memory that both ends share.
struct Lines {
  struct alignas(128) Line {  // The alignment is 128 because processors fetch cache lines in pairs.
    std::atomic<std::int64_t> stamp;
    std::atomic<std::uint32_t> count;  ///< This counter of the stamps sent is also the futex word.
  };
  Line ping;
  Line pong;
};

/// Returns the fastest link that the machine allows: a store, and a polled load or a futex wake.
std::unique_ptr<Link> bare_link(Lines& lines, End end, Waiting waiting);

}  // namespace bench
