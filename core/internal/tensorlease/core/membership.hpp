// SPDX-License-Identifier: Apache-2.0
// Who is a member, and who has died.
#pragma once

#include <cstdint>
#include <string>

#include "tensorlease/core/fork_gate.hpp"
#include "tensorlease/core/region.hpp"

namespace tensorlease::detail {

/// A member's life: an open-file-description lock on the byte of the file that its id numbers.
///
/// Once `settle` has tied the description to a mapping that children do not inherit, the lock lasts
/// exactly as long as the address space. It needs no pid and no heartbeat, so it holds through
/// SIGSTOP and across pid namespaces, and a zombie does not keep it.
class LivenessLock {
 public:
  /// Takes a free id, reaping the dead if need be. Throws `LimitError` if there is none. The gate
  /// must stay closed until `settle`, or until the fork that hands this life to a child.
  explicit LivenessLock(const Region& region);
  /// Only lets go of the lock; see `leave`.
  ~LivenessLock();
  LivenessLock(const LivenessLock&) = delete;
  LivenessLock& operator=(const LivenessLock&) = delete;

  [[nodiscard]] HoldWord word() const noexcept { return word_; }
  /// Makes this process the one that lives it. Throws `DomainError` unless a probe then finds the
  /// lock.
  void settle();
  /// Ends the process if others take it for dead, or are about to: its holds no longer count.
  void abort_if_lost() const noexcept;
  /// Drops every hold of this member at once.
  void leave() noexcept;
  /// In a forked child, for the parent's life: the mapping is not there to be unmapped.
  void disown() noexcept { page_ = nullptr; }

 private:
  bool claim_free_id();

  const Region& region_;
  HoldWord word_;
  Fd description_;
  void* page_ = nullptr;
};

/// The member that has this id now, if it has not been reaped.
HoldWord member_with_id(const Region& region, std::uint32_t id) noexcept;

inline bool is_reaped(const Region& region, HoldWord member) noexcept {
  return region.members[member.id()].epoch.load() != member.serial();
}

/// The work that a process queued on a device can outlast it. So a member that has used one is
/// reaped only this long after it was found dead, and until then none of its holds is stale.
inline constexpr std::chrono::milliseconds quarantine{400};
/// Call before the first work is queued.
void note_device_use(const Region& region, HoldWord self) noexcept;

/// Says whether `member` is dead, and reaps it unless it is in quarantine. Nobody is dead to a
/// process whose probes do not find its own lock. Makes system calls.
bool reap_if_dead(const Region& region, HoldWord member) noexcept;
void reap_dead_members(const Region& region) noexcept;

/// How many members have ever left or been reaped.
std::uint64_t count_departures(const Region& region) noexcept;

/// `pid 123 ("python train.py")`
std::string describe_member(const Region& region, std::uint32_t id);
/// Throws the `TimeoutError` that names a member which has been `doing` something for too long.
[[noreturn]] void throw_stopped(const Region& region, HoldWord member, Timeout waited,
                                const char* doing);

}  // namespace tensorlease::detail
