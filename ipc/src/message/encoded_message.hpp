// SPDX-License-Identifier: Apache-2.0
// An encoded message, which is a message as it lies in shared memory:
//
//   | MessageHeader | a HoldRef per distinct storage | protobuf metadata | payload |
//
// A message that does not fit in a cell goes into a storage of its own, the spill. The cell then
// has a header marked `spilled`, and one HoldRef to the spill.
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

/// Borrows the thread's scratch space, or makes a new one if that space is in use. It can be in use
/// because a signal handler may send or receive while a call waits.
class ScratchLease : boost::noncopyable {
 public:
  ScratchLease();
  ~ScratchLease();

  MessageScratch& scratch;
};

/// A message that is ready to be placed in a cell. It is encoded, and this member has an extra hold
/// on each of its storages.
class OutgoingMessage : boost::noncopyable {
 public:
  OutgoingMessage(Member& member, const Context& context, const Message& message);
  /// Releases the holds, unless the message was placed.
  ~OutgoingMessage();

  /// Adds a hold on a storage that is no part of the message. No receiver takes that hold over, so
  /// only a rise of the named object's floor releases it.
  void hold_also(const Context& context, const Storage& storage);
  /// Copies the encoded message to `cell`, and hands its holds over to `holder`.
  void place(MessageBytes& cell, HoldWord holder) noexcept;
  void place(SharedMessage& cell, HoldWord holder) noexcept;

  /// These three are for a caller that stores the encoded message itself. It is the first `size()`
  /// of the bytes. The holds are handed over in the opposite order to that of a `HoldList`.
  [[nodiscard]] const MessageBytes& bytes() const noexcept;
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  void hand_over(HoldWord holder) noexcept;

 private:
  explicit OutgoingMessage(const Context& context) : context_(context) {}

  Context context_;
  ScratchLease lease_;
  MessageScratch& scratch_ = lease_.scratch;
  std::size_t size_ = 0;
};

/// The holds of an encoded message. The spill's hold comes last, since the spill lists the others.
class HoldList {
 public:
  /// The list is empty if the message is spilled and `holder` does not have the spill.
  HoldList(const Region& region, const MessageBytes& bytes, HoldWord holder) noexcept;
  /// Returns who has a message's holds, or an empty word if the message has none.
  static HoldWord holder_of(const Region& region, const MessageBytes& bytes) noexcept;

  [[nodiscard]] std::uint32_t size() const noexcept { return size_; }
  [[nodiscard]] Hold operator[](std::uint32_t index) const noexcept;

 private:
  const Region& region_;
  const std::byte* start_;
  Hold spill_;
  std::uint32_t size_ = 0;
};

/// A message that a receiver takes out of a queue's cell. It is decoded after the cell is free.
class IncomingMessage {
 public:
  explicit IncomingMessage(Member& member) : member_(member) {}

  /// Copies an encoded message from `cell`, and takes its holds over for this member.
  void take(const MessageBytes& cell) noexcept;
  /// Builds the message after a call of `take`. If this throws, the holds have been released.
  Message decode();

 private:
  Member& member_;
  ScratchLease lease_;
  MessageScratch& scratch_ = lease_.scratch;
};

/// Reads an encoded message that stays in its cell, and gives this member new holds on its
/// storages. Returns nothing if `holder` goes stale meanwhile. A writer must make `holder` stale
/// before it overwrites `cell`.
std::optional<Message> copy_message(Member& member, const Context& context,
                                    const SharedMessage& cell, HoldWord holder);
/// Does the same from a private copy of the bytes, for holds that `holder` releases one by one.
std::optional<Message> copy_message(Member& member, const Context& context,
                                    const MessageBytes& bytes, HoldWord holder);

}  // namespace tensorlease::detail
