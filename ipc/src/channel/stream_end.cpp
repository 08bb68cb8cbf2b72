// SPDX-License-Identifier: Apache-2.0
// Counts the declared senders of a stream, and closes the stream when they are gone.
#include "channel/stream_end.hpp"

#include <algorithm>
#include <bit>
#include <vector>

#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"

namespace tensorlease::detail {

namespace {

// Returns the word of a declared sender that has finished. The word is zero until the sender
// begins, and is the member's own word while it sends.
HoldWord finished(HoldWord member) noexcept { return member.as(HoldWord::Kind::none); }
// Returns the word of a sender that dropped its handles without finishing, if the stream waits for
// restarts. An exception that ends a process does that.
HoldWord dropped_out(HoldWord member) noexcept { return member.as(HoldWord::Kind::ticket); }

constexpr int hash_bits = 24;

std::uint64_t add_to_hash(std::uint64_t hash, HoldWord word) noexcept {
  return (std::rotl(hash, 29) ^ word.bits()) * 0x9e3779b97f4a7c15;
}

// Returns the objects through which this process has begun sending. A stream can have two, because
// one thread can open the stream again while another thread is still destroying its last handle.
// The fork gate guards the list, which is never destroyed.
std::vector<const StreamEnd*>& sending_ends() {
  static auto* const ends = new std::vector<const StreamEnd*>;
  return *ends;
}

std::string describe_capacity(std::size_t capacity) {
  return capacity == Queue::unbounded ? "unbounded" : std::to_string(capacity);
}

}  // namespace

void check_senders(std::optional<std::size_t> senders, std::optional<Timeout> restart_timeout) {
  if (restart_timeout && *restart_timeout < Timeout{0}) {
    throw InvalidArgument("the restart timeout is negative");
  }
  if (senders && *senders > max_members) {
    throw InvalidArgument(cat(*senders, " senders are declared, but the limit is ", max_members));
  }
}

void check_same_stream_options(const QueueOptions& wanted, std::size_t capacity,
                               std::size_t senders, bool temporary, Timeout restart_timeout) {
  if (wanted.capacity && *wanted.capacity != capacity) {
    throw InvalidArgument(cat("it exists with capacity ", describe_capacity(capacity), ", not ",
                              describe_capacity(*wanted.capacity)));
  }
  if (wanted.senders && *wanted.senders != senders) {
    throw InvalidArgument(
        cat("it exists with ", senders, " senders declared, not ", *wanted.senders));
  }
  if (wanted.restart_timeout && *wanted.restart_timeout != restart_timeout) {
    throw InvalidArgument(cat("it exists with a restart timeout of ",
                              format_duration(restart_timeout.count()), ", not ",
                              format_duration(wanted.restart_timeout->count())));
  }
  check_same_lifetime(wanted.temporary, temporary);
}

StreamEnd::~StreamEnd() {
  if (!sending_as_.load()) return;
  const ForkGate gate;
  const auto sends_here = [this](const StreamEnd* end) {
    return end->shared_.senders.data() == shared_.senders.data() &&
           end->sending_as_.load() == member_.self();
  };
  std::erase(sending_ends(), this);
  if (sends_here(this) && std::ranges::none_of(sending_ends(), sends_here)) {
    stop_counting_as_sender(shared_.restart.timeout.get() == Timeout{0});
  }
}

void StreamEnd::close() {
  member_.check_joined();
  mark_closed(by_call);
}

void StreamEnd::throw_closed() const {
  throw ClosedError(shared_.closed.load() == by_senders
                        ? "it is closed, since its declared senders are gone. A restart timeout "
                          "keeps it open for a sender that is restarted"
                        : "it is closed");
}

void StreamEnd::mark_closed(Closed cause) noexcept {
  std::uint32_t open = 0;
  shared_.closed.compare_exchange_strong(open, cause);
  critical_window();
  shared_.readable.notify_all();
  shared_.writable.notify_all();
}

bool StreamEnd::close_if_senders_gone(bool probe_senders) noexcept {
  probe_senders = probe_senders || probes_.due();
  const Region& region = member_.region();
  std::uint64_t hash = 0;
  bool all_finished = true;
  for (const SharedWord& shared : shared_.senders) {
    const HoldWord sender = shared.load();
    if (!sender) return false;
    hash = add_to_hash(hash, sender);
    all_finished &= sender == finished(sender);
    if (sender.kind() != HoldWord::Kind::member) continue;
    if (!(probe_senders ? reap_if_dead(region, sender) : is_reaped(region, sender))) return false;
  }
  // A restarted sender may have taken a place behind the first pass.
  std::uint64_t again = 0;
  for (const SharedWord& shared : shared_.senders) again = add_to_hash(again, shared.load());
  if (again != hash || (!all_finished && awaits_restart(hash >> (64 - hash_bits)))) return false;
  mark_closed(by_senders);
  return true;
}

// Starts the restart timeout for senders with this hash, or returns whether it still runs.
bool StreamEnd::awaits_restart(std::uint64_t hash) const noexcept {
  using std::chrono::milliseconds;
  const Timeout timeout = shared_.restart.timeout;
  if (timeout == Timeout{0}) return false;
  std::uint64_t seen = shared_.restart.all_gone.load();
  const auto now = std::chrono::floor<milliseconds>(Clock::now().time_since_epoch());
  if (seen != 0 && seen % (1U << hash_bits) == hash) {
    return now - milliseconds(seen >> hash_bits) <= timeout;
  }
  const auto time = static_cast<std::uint64_t>(now.count());
  shared_.restart.all_gone.compare_exchange_strong(seen, (time << hash_bits) | hash);
  return true;
}

bool StreamEnd::take_place(HoldWord self) const noexcept {
  // Words are taken in order and never become zero again, so this process's own word comes before
  // any free word.
  for (SharedWord& shared : shared_.senders) {
    HoldWord seen = shared.load();
    if (!seen || seen == finished(self) || seen == dropped_out(self)) {
      shared.compare_exchange_strong(seen, self);
    }
    if (shared.load() == self) return true;
  }
  return !is_marked_closed() && std::ranges::any_of(shared_.senders, [&](SharedWord& shared) {
    HoldWord seen = shared.load();
    const bool is_vacant = seen.kind() == HoldWord::Kind::member
                               ? reap_if_dead(member_.region(), seen)
                               : seen == dropped_out(seen);
    return is_vacant && shared.compare_exchange_strong(seen, self);
  });
}

void StreamEnd::begin_sending() {
  member_.check_joined();
  const HoldWord self = member_.self();
  if (shared_.senders.empty()) return;
  const ForkGate gate;
  std::vector<const StreamEnd*>& ends = sending_ends();
  ends.reserve(ends.size() + 1);
  if (!take_place(self)) {
    throw LimitError(
        cat("all of its ", shared_.senders.size(), " declared senders have begun already"));
  }
  // A process that drops out twice leaves the same words twice.
  shared_.restart.all_gone.store(0);
  if (!sending_as_.exchange(self)) ends.push_back(this);
}

void StreamEnd::finish_sending() {
  const ForkGate gate;
  begin_sending();
  std::erase(sending_ends(), this);
  stop_counting_as_sender(true);
}

void StreamEnd::stop_counting_as_sender(bool has_finished) noexcept {
  const HoldWord self = member_.self();
  sending_as_.store(HoldWord());
  for (SharedWord& shared : shared_.senders) {
    if (shared.load() == self) shared.store(has_finished ? finished(self) : dropped_out(self));
  }
  is_closed(true);
}

}  // namespace tensorlease::detail
