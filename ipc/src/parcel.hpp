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

#include "member.hpp"
#include "tensorlease/message.hpp"

namespace tensorlease::detail {

using ParcelBytes = std::array<std::byte, 248>;

/// A parcel that may be overwritten while it is read.
struct alignas(cache_line) SharedParcel {
  std::array<std::atomic<std::uint64_t>, sizeof(ParcelBytes) / sizeof(std::uint64_t)> words;
};

struct ParcelScratch;

/// Has the thread's scratch space, or a new one if that is in use: a signal handler may send or
/// receive while a call waits.
class ScratchLease {
 public:
  ScratchLease();
  ~ScratchLease();
  ScratchLease(const ScratchLease&) = delete;
  ScratchLease& operator=(const ScratchLease&) = delete;

  ParcelScratch& scratch;
};

/// A message that is ready to be placed: encoded, with a hold of this member's on each storage.
class OutgoingParcel {
 public:
  OutgoingParcel(Member& member, const Context& context, const Message& message);
  /// Releases the holds, unless the parcel was placed.
  ~OutgoingParcel();
  OutgoingParcel(const OutgoingParcel&) = delete;
  OutgoingParcel& operator=(const OutgoingParcel&) = delete;

  /// Adds a hold on a storage that is no part of the message. Only a floor can release it.
  void hold_also(const Context& context, const Storage& storage);
  /// Copies the parcel to `place`, and hands its holds over to `holder`.
  void place(ParcelBytes& place, HoldWord holder) noexcept;
  void place(SharedParcel& place, HoldWord holder) noexcept;

 private:
  void pack(Member& member, const Context& context, const Message& message);
  void hand_over(HoldWord holder) noexcept;
  void release() noexcept;

  Context context_;
  ScratchLease lease_;
  ParcelScratch& scratch_ = lease_.scratch;
  std::size_t size_ = 0;
};

class IncomingParcel {
 public:
  explicit IncomingParcel(Member& member);

  /// Copies a parcel from `place`, and takes its holds over for this member.
  void take(const ParcelBytes& place) noexcept;
  /// Must follow `take`. If it throws, the holds have been released.
  Message unpack();

 private:
  Member& member_;
  ScratchLease lease_;
  ParcelScratch& scratch_ = lease_.scratch;
};

/// The message in a parcel that stays where it is, with new holds for this member. Nothing if the
/// parcel's `holder` goes stale meanwhile, which it must before `place` is overwritten.
std::optional<Message> copy_parcel(Member& member, const Context& context,
                                   const SharedParcel& place, HoldWord holder);

}  // namespace tensorlease::detail
