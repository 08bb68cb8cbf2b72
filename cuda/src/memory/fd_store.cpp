// SPDX-License-Identifier: Apache-2.0
// The descriptor store's lock, its entries, and its registration with the sweep.
#include "memory/fd_store.hpp"

#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cerrno>
#include <set>

#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/core/holds.hpp"
#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

// Descriptors in flight count against each of the user's processes' RLIMIT_NOFILE, often 1024.
constexpr int max_entries = 512;
// More than the kernel charges a socket for one entry, so that moving an entry always finds room.
constexpr int bytes_per_entry = 1024;

// Takes the store's lock, from a holder that has died if necessary. Destroying the result unlocks.
[[nodiscard]] auto lock_store(const Context& context) {
  SharedWord& word = context.region.header->fd_store_lock;
  for (PeerDeadline deadline(context.lock_timeout);;) {
    HoldWord holder = word.load();
    if (!holder || reap_if_dead(context.region, holder)) {
      if (word.compare_exchange_strong(holder, context.self)) break;
    } else if (deadline.passed()) {
      throw_stopped(context.region, holder, deadline.waited(), "passing descriptors");
    } else {
      sleep_for(std::chrono::microseconds(100));
    }
  }
  return Finally([&word] { word.store(HoldWord()); });
}

// Returns the owner and the tag of every device storage that is still held.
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

// The build names this symbol to the linker, so that a static link cannot leave the sweep out.
extern "C" [[gnu::constructor(101)]] void tensorlease_register_fd_store() {
  DomainState::sweep_hook = [](const SocketPair& sockets, const Context& context) {
    FdStore(sockets, context).sweep();
  };
}

std::size_t FdStore::size() const {
  int bytes = 0;
  if (ioctl(sockets_[1].get(), FIONREAD, &bytes) != 0) {
    throw_system_error("cannot count the stored descriptors", errno);
  }
  return bytes / sizeof(Key);
}

void FdStore::push(Key key, const Fd& descriptor) const {
  std::string_view bytes(reinterpret_cast<const char*>(&key), sizeof key);
  const int fd = descriptor.get();
  if (send_some(sockets_[0], bytes, {&fd, 1}) != Transfer::moved) {
    throw_system_error("cannot store a descriptor", errno == ETOOMANYREFS ? EMFILE : errno);
  }
}

Fd FdStore::rotate(const std::function<Action(Key)>& visit) const {
  const auto lock = lock_store(context_);
  for (std::size_t left = size(); left > 0; --left) {
    std::string bytes;
    std::vector<Fd> fds;
    if (receive_some(sockets_[1], bytes, &fds, MSG_PEEK) != Transfer::moved || fds.size() != 1) {
      throw_system_error("cannot read a stored descriptor", errno);
    }
    Key key;
    bytes.copy(reinterpret_cast<char*>(&key), sizeof key);
    const Action action = visit(key);
    if (action == Action::stop) return std::move(fds[0]);
    if (action == Action::keep) push(key, fds[0]);
    critical_window();
    receive_some(sockets_[1], bytes, nullptr);
  }
  return {};
}

void FdStore::put(Key key, const Fd& descriptor) const {
  // The kernel may grant another size than the one asked for.
  int room = max_entries * bytes_per_entry;
  socklen_t length = sizeof room;
  setsockopt(sockets_[0].get(), SOL_SOCKET, SO_SNDBUF, &room, length);
  getsockopt(sockets_[0].get(), SOL_SOCKET, SO_SNDBUF, &room, &length);
  const std::size_t limit = std::min(room / bytes_per_entry, max_entries);
  const auto lock = lock_store(context_);
  if (size() >= limit) {
    throw LimitError(cat("the domain has reached its limit of ", limit, " blocks of pool memory"));
  }
  push(key, descriptor);
}

Fd FdStore::get(Key key) const {
  return rotate([key](Key other) { return other == key ? Action::stop : Action::keep; });
}

void FdStore::erase(Key key) const {
  rotate([key](Key other) { return other == key ? Action::erase : Action::keep; });
}

void FdStore::sweep() const {
  const Region& region = context_.region;
  Header& header = *region.header;
  const std::uint64_t departures = count_departures(region);
  const std::uint32_t tick = header.tick.load();
  // Only a departure leaves work to do, and only one member does that work in each tick.
  if (header.fd_store_swept.load() == departures || header.fd_store_tick.exchange(tick) == tick)
    return;

  bool orphans_remain = false;
  if (size() != 0) {
    // Read the epochs first: the scan is sure to see all the storages of a member only if that
    // member had left before the scan began.
    std::vector<std::uint64_t> epochs;
    for (const MemberRecord& record : region.members.first(header.members_used.load())) {
      epochs.push_back(record.epoch.load());
    }
    const auto in_use = blocks_in_use(region);
    rotate([&](Key key) {
      const std::uint32_t id = key.owner.id();
      if (id >= epochs.size() || epochs[id] <= key.owner.serial()) return Action::keep;
      if (!in_use.contains({key.owner.bits(), key.tag})) return Action::erase;
      orphans_remain = true;
      return Action::keep;
    });
  }
  if (!orphans_remain) header.fd_store_swept.store(departures);
}

}  // namespace tensorlease::detail
