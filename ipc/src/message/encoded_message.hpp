// SPDX-License-Identifier: Apache-2.0
// A message as it lies in shared memory:
//
//   | Label | a HoldRef per distinct storage | protobuf metadata | payload |
//
// If that does not fit in a cell, it goes into a storage of its own, and the cell has a
// label marked `spilled` and one HoldRef, to that storage.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "tensorlease/core/member.hpp"
#include "tensorlease/message.hpp"

namespace tensorlease::detail {

using MessageBytes = std::array<std::byte, 248>;

/// An encoded message that may be overwritten while it is read.
struct alignas(cache_line) SharedMessage {
  std::array<std::atomic<std::uint64_t>, sizeof(MessageBytes) / sizeof(std::uint64_t)> words;
};

struct MessageScratch;

/// Has the thread's scratch space, or a new one if that is in use: a signal handler may send or
/// receive while a call waits.
class ScratchLease {
 public:
  ScratchLease();
  ~ScratchLease();
  ScratchLease(const ScratchLease&) = delete;
  ScratchLease& operator=(const ScratchLease&) = delete;

  MessageScratch& scratch;
};

/// A message that is ready to be placed: encoded, with a hold of this member's on each storage.
class OutgoingMessage {
 public:
  OutgoingMessage(Member& member, const Context& context, const Message& message);
  /// Releases the holds, unless the encoded message was placed.
  ~OutgoingMessage();
  OutgoingMessage(const OutgoingMessage&) = delete;
  OutgoingMessage& operator=(const OutgoingMessage&) = delete;

  /// Adds a hold on a storage that is no part of the message. Only a floor can release it.
  void hold_also(const Context& context, const Storage& storage);
  /// Copies the encoded message to `cell`, and hands its holds over to `holder`.
  void place(MessageBytes& cell, HoldWord holder) noexcept;
  void place(SharedMessage& cell, HoldWord holder) noexcept;

 private:
  void encode(Member& member, const Context& context, const Message& message);
  void hand_over(HoldWord holder) noexcept;
  void release() noexcept;

  Context context_;
  ScratchLease lease_;
  MessageScratch& scratch_ = lease_.scratch;
  std::size_t size_ = 0;
};

/// A message that a receiver takes out of a queue's cell. It is decoded after the cell is free.
class IncomingMessage {
 public:
  explicit IncomingMessage(Member& member);

  /// Copies an encoded message from `cell`, and takes its holds over for this member.
  void take(const MessageBytes& cell) noexcept;
  /// Must follow `take`. If it throws, the holds have been released.
  Message decode();

 private:
  Member& member_;
  ScratchLease lease_;
  MessageScratch& scratch_ = lease_.scratch;
};

/// The message in an encoded message that stays where it is, with new holds for this member.
/// Nothing if the encoded message's `holder` goes stale meanwhile, which it must before `cell` is
/// overwritten.
std::optional<Message> copy_message(Member& member, const Context& context,
                                    const SharedMessage& cell, HoldWord holder);

}  // namespace tensorlease::detail
