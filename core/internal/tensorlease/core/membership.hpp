// SPDX-License-Identifier: Apache-2.0
// Membership: how a process joins a domain, and how the others find out that it has died.
#pragma once

#include <cstdint>
#include <string>

#include "tensorlease/core/region.hpp"

namespace tensorlease::detail {

/// Shows that a member is alive. It is an open-file-description lock on the byte of the file whose
/// offset is the member's id.
///
/// `bind_to_process` ties the description to a mapping that children do not inherit, so the lock
/// lasts exactly as long as the address space. The lock needs no pid and no heartbeat, so it works
/// through SIGSTOP and across pid namespaces, and a zombie does not keep it.
class LivenessLock {
 public:
  /// Takes a free id, and reaps dead members if necessary. Throws `LimitError` if no id is free.
  /// The fork gate must stay locked until `bind_to_process`, or until the fork that hands this lock
  /// to a child.
  explicit LivenessLock(const Region& region);
  /// Releases only the lock. The member's holds stay until `leave` is called or the member is
  /// reaped.
  ~LivenessLock();

  [[nodiscard]] HoldWord word() const noexcept { return word_; }
  /// Ties the lock to this process's address space. Throws `DomainError` unless a probe then finds
  /// the lock.
  void bind_to_process();
  /// Aborts the process if other members take it for dead, or are about to, because its holds then
  /// protect nothing.
  void abort_if_lost() const noexcept;
  /// Makes every hold of this member stale at once.
  void leave() noexcept;
  /// A forked child calls this on its parent's lock, whose mapping the child does not have and must
  /// not unmap.
  void forget_mapping() noexcept { page_ = nullptr; }

 private:
  bool claim_free_id();

  const Region& region_;
  HoldWord word_;
  Fd description_;
  void* page_ = nullptr;
};

/// Returns the member that has this id, or an empty word if the id is free.
HoldWord member_with_id(const Region& region, std::uint32_t id) noexcept;

inline bool is_reaped(const Region& region, HoldWord member) noexcept {
  return region.members[member.id()].epoch.load() != member.serial();
}

/// The work that a process queued on a device can outlast the process. So a member that has used a
/// device is reaped only this long after it was found dead, and until then none of its holds is
/// stale.
inline constexpr std::chrono::milliseconds quarantine{400};
/// Records that this member uses a device. Call this before any work is queued on the device.
void note_device_use(const Region& region, HoldWord self) noexcept;

/// Returns whether `member` is dead, and reaps a dead member unless it is in quarantine. A process
/// whose probes do not find its own lock takes nobody for dead. This makes system calls.
bool reap_if_dead(const Region& region, HoldWord member) noexcept;
void reap_dead_members(const Region& region) noexcept;

/// Returns how many members have ever left or been reaped.
std::uint64_t count_departures(const Region& region) noexcept;

/// Returns text such as `pid 123 ("python train.py")`.
std::string describe_member(const Region& region, std::uint32_t id);
/// Throws a `TimeoutError` that names a member which has been `doing` something for too long.
[[noreturn]] void throw_stopped(const Region& region, HoldWord member, Timeout waited,
                                const char* doing);

}  // namespace tensorlease::detail
