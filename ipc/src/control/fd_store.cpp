// SPDX-License-Identifier: Apache-2.0
#include "tensorlease/ipc/fd_store.hpp"

#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cerrno>
#include <set>

#include "tensorlease/core/holds.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/frame.hpp"

namespace tensorlease::detail {

namespace {

// Descriptors in flight count against each of the user's processes' RLIMIT_NOFILE, often 1024.
constexpr int most_deposits = 512;
// More than the kernel charges a socket for one deposit, so that moving one always finds room.
constexpr int bytes_per_deposit = 1024;

class FdStoreLock {
 public:
  explicit FdStoreLock(const Context& context) : word_(context.region.header->fd_store_lock) {
    for (PeerDeadline deadline(context.lock_timeout);;) {
      HoldWord holder = word_.load();
      if (!holder || reap_if_dead(context.region, holder)) {
        if (word_.compare_exchange_strong(holder, context.self)) return;
      } else if (deadline.passed()) {
        throw_stopped(context.region, holder, deadline.waited(), "passing descriptors");
      } else {
        sleep_for(std::chrono::microseconds(100));
      }
    }
  }
  ~FdStoreLock() { word_.store(HoldWord()); }
  FdStoreLock(const FdStoreLock&) = delete;
  FdStoreLock& operator=(const FdStoreLock&) = delete;

 private:
  SharedWord& word_;
};

std::set<std::pair<std::uint64_t, std::uint64_t>> blocks_in_use(const Region& region) {
  std::set<std::pair<std::uint64_t, std::uint64_t>> blocks;
  for (std::uint32_t slot = 1; slot < region.slots.used(); ++slot) {
    const StorageId id{slot, generation_of(region, slot)};
    const StorageRecord& record = region.storages[slot];
    if (record.kind == StorageKind::device && !has_ended(region, id)) {
      blocks.emplace(record.owner.get().bits(), record.tag);
    }
  }
  return blocks;
}

}  // namespace

FdStore::Ends FdStore::create() {
  Ends ends = make_socket_pair();
  const int bytes = most_deposits * bytes_per_deposit;
  setsockopt(ends[0].get(), SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
  return ends;
}

FdStore::FdStore(Ends ends) noexcept : ends_(std::move(ends)) {
  for (Fd& end : ends_) end.let_children_inherit();
}

void FdStore::restore(Ends same) noexcept {
  ends_[0].restore(std::move(same[0]));
  ends_[1].restore(std::move(same[1]));
}

std::size_t FdStore::size() const {
  int bytes = 0;
  if (ioctl(ends_[1].get(), FIONREAD, &bytes) != 0) {
    throw_system_error("cannot count the deposited descriptors", errno);
  }
  return bytes / sizeof(Key);
}

void FdStore::push(Key key, const Fd& descriptor) const {
  std::string_view bytes(reinterpret_cast<const char*>(&key), sizeof key);
  const int fd = descriptor.get();
  if (send_some(ends_[0], bytes, {&fd, 1}) != Transfer::moved) {
    throw_system_error("cannot deposit a descriptor", errno == ETOOMANYREFS ? EMFILE : errno);
  }
}

Fd FdStore::rotate(const std::function<Verdict(Key)>& judge) const {
  for (std::size_t left = size(); left > 0; --left) {
    std::string bytes;
    std::vector<Fd> fds;
    if (receive_some(ends_[1], bytes, &fds, MSG_PEEK) != Transfer::moved || fds.size() != 1) {
      throw_system_error("cannot read a deposited descriptor", errno);
    }
    Key key;
    bytes.copy(reinterpret_cast<char*>(&key), sizeof key);
    const Verdict verdict = judge(key);
    if (verdict == Verdict::stop) return std::move(fds[0]);
    if (verdict == Verdict::keep) push(key, fds[0]);
    critical_window();
    receive_some(ends_[1], bytes, nullptr);
  }
  return {};
}

void FdStore::deposit(const Context& context, Key key, const Fd& descriptor) const {
  int room = 0;
  socklen_t length = sizeof room;
  getsockopt(ends_[0].get(), SOL_SOCKET, SO_SNDBUF, &room, &length);
  const std::size_t limit = std::min(room / bytes_per_deposit, most_deposits);
  const FdStoreLock lock(context);
  if (size() >= limit) {
    throw LimitError(cat("the domain has reached its limit of ", limit, " blocks of pool memory"));
  }
  push(key, descriptor);
}

Fd FdStore::fetch(const Context& context, Key key) const {
  const FdStoreLock lock(context);
  return rotate([key](Key other) { return other == key ? Verdict::stop : Verdict::keep; });
}

void FdStore::withdraw(const Context& context, Key key) const {
  const FdStoreLock lock(context);
  rotate([key](Key other) { return other == key ? Verdict::discard : Verdict::keep; });
}

void FdStore::sweep(const Context& context) const {
  const Region& region = context.region;
  Header& header = *region.header;
  const std::uint64_t departures = count_departures(region);
  const std::uint32_t tick = header.tick.load();
  if (header.fd_store_swept.load() == departures || header.fd_store_tick.exchange(tick) == tick)
    return;

  bool orphans_remain = false;
  if (size() != 0) {
    // The scan sees all the storages only of those who had gone before it began.
    std::vector<std::uint64_t> epochs;
    for (const MemberRecord& record : region.members.first(header.members_used.load())) {
      epochs.push_back(record.epoch.load());
    }
    const auto in_use = blocks_in_use(region);
    const FdStoreLock lock(context);
    rotate([&](Key key) {
      const std::uint32_t id = key.owner.id();
      if (id >= epochs.size() || epochs[id] <= key.owner.serial()) return Verdict::keep;
      if (!in_use.contains({key.owner.bits(), key.tag})) return Verdict::discard;
      orphans_remain = true;
      return Verdict::keep;
    });
  }
  if (!orphans_remain) header.fd_store_swept.store(departures);
}

}  // namespace tensorlease::detail
