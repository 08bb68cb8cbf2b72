// SPDX-License-Identifier: Apache-2.0
// Taking a member id, probing liveness locks and reaping dead members.
#include "tensorlease/core/membership.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "memory/headroom.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

struct flock byte_lock(std::uint32_t byte, short type) noexcept {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1, .l_pid = 0};
}

// Locks or unlocks one byte without waiting. Returns false, with errno set, if that fails.
bool set_lock(const Fd& description, std::uint32_t byte, short type) noexcept {
  struct flock lock = byte_lock(byte, type);
  return fcntl(description.get(), F_OFD_SETLK, &lock) == 0;
}

enum class Probe : std::uint8_t { locked, unlocked, failed };

Probe probe(const Region& region, std::uint32_t byte) noexcept {
  struct flock lock = byte_lock(byte, F_WRLCK);
  if (fcntl(region.fd(), F_OFD_GETLK, &lock) != 0) return Probe::failed;
  return lock.l_type == F_UNLCK ? Probe::unlocked : Probe::locked;
}

Probe probe_own_lock(const Region& region) noexcept {
  const std::int32_t own = region.own_lock.load();
  return own < 0 ? Probe::failed : probe(region, own);
}

// A newcomer has no id yet, so it checks its probes against a temporary lock on the byte after the
// last member's.
void reap_before_joining(const Region& region, const Fd& description) {
  if (region.own_lock.load() >= 0) return reap_dead_members(region);
  set_lock(description, max_members, F_RDLCK);
  region.own_lock.store(max_members);
  reap_dead_members(region);
  region.own_lock.store(-1);
  set_lock(description, max_members, F_UNLCK);
}

bool is_joined(std::uint64_t epoch) noexcept { return epoch % 2 == 1; }

constexpr int quarantine_time_bits = 44;

// Returns whether a dead member is still in quarantine. The first call starts the quarantine.
bool must_wait_for_reaping(MemberRecord& record, std::uint64_t epoch) noexcept {
  const std::uint64_t alive = epoch << quarantine_time_bits;
  std::uint64_t seen = record.quarantine.load();
  if (((seen ^ alive) >> quarantine_time_bits) != 0) return false;
  const auto now =
      static_cast<std::uint64_t>(Clock::now().time_since_epoch() / std::chrono::milliseconds(1));
  if (seen == alive) {
    record.quarantine.compare_exchange_strong(seen, alive | now);
    return true;
  }
  // A start time in the future is from another time namespace. The difference then wraps to a large
  // number, which ends the quarantine.
  return now - (seen ^ alive) < static_cast<std::uint64_t>(quarantine.count());
}

std::string own_command() {
  std::string command = read_kernel_file("/proc/self/cmdline").substr(0, sizeof(MemberRecord));
  std::ranges::replace(command, '\0', ' ');
  command.erase(command.find_last_not_of(' ') + 1);
  return command;
}

}  // namespace

LivenessLock::LivenessLock(const Region& region) : region_(region) {
  // Opening the file again gives a description, and so locks, that no other process shares.
  const int fd = region.fd();
  if (fd < 0) throw DomainError(descriptors_closed);
  const std::string path = cat("/proc/self/fd/", fd);
  description_ = Fd::from([&path] { return open(path.c_str(), O_RDWR | O_CLOEXEC); });
  if (!description_) throw_system_error(cat("cannot reopen its file as ", path), errno);
  if (claim_free_id()) return;
  reap_before_joining(region, description_);
  if (claim_free_id()) return;
  throw LimitError(cat("it already has ", max_members, " members, which is the limit"));
}

LivenessLock::~LivenessLock() {
  if (page_ != nullptr) munmap(page_, page_size());
}

bool LivenessLock::claim_free_id() {
  for (std::uint32_t id = 0; id < max_members; ++id) {
    MemberRecord& record = region_.members[id];
    if (is_joined(record.epoch.load())) continue;
    if (!set_lock(description_, id, F_WRLCK)) {
      if (errno == EAGAIN || errno == EACCES) continue;
      throw_system_error(
          "cannot take the open-file-description lock that shows a member is alive (use Linux 3.15 "
          "or later or a gVisor of July 2024 or later, and let a seccomp filter pass F_OFD_SETLK)",
          errno);
    }
    critical_window();
    if (const std::uint64_t last = record.epoch.load();
        is_joined(last) && must_wait_for_reaping(record, last)) {
      set_lock(description_, id, F_UNLCK);
      continue;
    }

    raise_to(region_.header->members_used, id + 1);
    record.pid.overwrite(getpid());
    write_text(record.command, own_command());
    // Another member may have taken this id and died since the check above, and a slow reaper may
    // be about to reap that member. So go to the next odd epoch from whatever value is there.
    std::uint64_t epoch = record.epoch.load();
    while (!record.epoch.compare_exchange_weak(epoch, (epoch + 1) | 1)) {
    }
    word_ = HoldWord(HoldWord::Kind::member, id, (epoch + 1) | 1);
    critical_window();
    return true;
  }
  return false;
}

void LivenessLock::bind_to_process() {
  void* page = mmap(nullptr, page_size(), PROT_NONE, MAP_SHARED, description_.get(), 0);
  if (page == MAP_FAILED) throw_system_error("cannot map the page that keeps its lock", errno);
  page_ = page;
  if (madvise(page_, page_size(), MADV_DONTFORK) != 0) {
    throw_system_error("cannot keep its lock from children", errno);
  }
  description_ = Fd();
  const Probe seen = probe(region_, word_.id());
  if (seen == Probe::failed) {
    throw_system_error(
        "cannot look for the locks that show who is alive (let a seccomp filter pass F_OFD_GETLK)",
        errno);
  }
  if (seen == Probe::unlocked) {
    throw DomainError(
        "a mapping does not keep a lock on its file here, so live members would seem dead");
  }
  region_.own_lock.store(static_cast<std::int32_t>(word_.id()));
  region_.members[word_.id()].pid.overwrite(getpid());
}

void LivenessLock::abort_if_lost() const noexcept {
  if (!is_reaped(region_, word_) && probe_own_lock(region_) != Probe::unlocked) return;
  print_error("has lost the lock that shows it is alive, so its tensors may be overwritten",
              "was it restored from a checkpoint?");
  std::abort();
}

void LivenessLock::leave() noexcept { region_.members[word_.id()].epoch.store(word_.serial() + 1); }

HoldWord member_with_id(const Region& region, std::uint32_t id) noexcept {
  const std::uint64_t epoch = region.members[id].epoch.load();
  return is_joined(epoch) ? HoldWord(HoldWord::Kind::member, id, epoch) : HoldWord();
}

void note_device_use(const Region& region, HoldWord self) noexcept {
  region.members[self.id()].quarantine.store(self.serial() << quarantine_time_bits);
}

bool reap_if_dead(const Region& region, HoldWord member) noexcept {
  if (is_reaped(region, member)) return true;
  const Probe seen = probe(region, member.id());
  if (seen == Probe::failed && errno == EBADF) {
    static constinit std::atomic<bool> warned{false};
    if (!warned.exchange(true)) print_error("cannot tell who has died", descriptors_closed);
  }
  if (seen != Probe::unlocked || probe_own_lock(region) != Probe::locked) return false;
  critical_window();
  if (must_wait_for_reaping(region.members[member.id()], member.serial())) return true;
  // If the CAS fails, another process has reaped the member, and the id may have a new owner.
  std::uint64_t epoch = member.serial();
  region.members[member.id()].epoch.compare_exchange_strong(epoch, epoch + 1);
  return true;
}

void reap_dead_members(const Region& region) noexcept {
  for (std::uint32_t id = 0; id < region.header->members_used.load(); ++id) {
    if (const HoldWord member = member_with_id(region, id)) reap_if_dead(region, member);
  }
}

std::uint64_t count_departures(const Region& region) noexcept {
  std::uint64_t count = 0;
  for (const MemberRecord& record : region.members.first(region.header->members_used.load())) {
    count += record.epoch.load() / 2;
  }
  return count;
}

std::string describe_member(const Region& region, std::uint32_t id) {
  const MemberRecord& record = region.members[id];
  return cat("pid ", record.pid.get(), " (", quote(read_text(record.command)), ")");
}

void throw_stopped(const Region& region, HoldWord member, Timeout waited, const char* doing) {
  throw TimeoutError(cat("waited ", format_duration(waited.count()), " for ",
                         describe_member(region, member.id()),
                         ", which seems to be stopped in the middle of ", doing));
}

}  // namespace tensorlease::detail
