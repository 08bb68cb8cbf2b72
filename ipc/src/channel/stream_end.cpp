// SPDX-License-Identifier: Apache-2.0
// Counts the declared senders of a stream, and closes the stream when they are gone.
#include "channel/stream_end.hpp"

#include <algorithm>
#include <vector>

#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"

namespace tensorlease::detail {

namespace {

// Returns the word of a declared sender that has finished. The word is zero until the sender
// begins, and is the member's own word while it sends.
HoldWord finished(HoldWord member) noexcept { return member.as(HoldWord::Kind::none); }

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

void check_sender_count(std::optional<std::size_t> senders) {
  if (senders && *senders > max_members) {
    throw InvalidArgument(cat(*senders, " senders are declared, but the limit is ", max_members));
  }
}

void check_same_stream_options(const QueueOptions& wanted, std::size_t capacity,
                               std::size_t senders, bool temporary) {
  if (wanted.capacity && *wanted.capacity != capacity) {
    throw InvalidArgument(cat("it exists with capacity ", describe_capacity(capacity), ", not ",
                              describe_capacity(*wanted.capacity)));
  }
  if (wanted.senders && *wanted.senders != senders) {
    throw InvalidArgument(
        cat("it exists with ", senders, " senders declared, not ", *wanted.senders));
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
    stop_counting_as_sender();
  }
}

void StreamEnd::close() {
  member_.check_joined();
  mark_closed();
}

void StreamEnd::mark_closed() noexcept {
  shared_.closed.store(1);
  critical_window();
  shared_.readable.notify_all();
  shared_.writable.notify_all();
}

bool StreamEnd::close_if_senders_gone(bool probe_senders) noexcept {
  probe_senders = probe_senders || probes_.due();
  const Region& region = member_.region();
  for (const SharedWord& shared : shared_.senders) {
    const HoldWord sender = shared.load();
    if (!sender) return false;
    if (sender.kind() != HoldWord::Kind::member) continue;
    if (!(probe_senders ? reap_if_dead(region, sender) : is_reaped(region, sender))) return false;
  }
  mark_closed();
  return true;
}

void StreamEnd::begin_sending() {
  member_.check_joined();
  const HoldWord self = member_.self();
  if (shared_.senders.empty()) return;
  const ForkGate gate;
  std::vector<const StreamEnd*>& ends = sending_ends();
  ends.reserve(ends.size() + 1);
  // Words are taken in order and never given up, so this process's own word comes before any free
  // word.
  for (SharedWord& shared : shared_.senders) {
    HoldWord seen = shared.load();
    if (!seen || seen == finished(self)) shared.compare_exchange_strong(seen, self);
    if (shared.load() != self) continue;
    if (!sending_as_.exchange(self)) ends.push_back(this);
    return;
  }
  throw LimitError(
      cat("all of its ", shared_.senders.size(), " declared senders have begun already"));
}

void StreamEnd::finish_sending() {
  const ForkGate gate;
  begin_sending();
  std::erase(sending_ends(), this);
  stop_counting_as_sender();
}

void StreamEnd::stop_counting_as_sender() noexcept {
  const HoldWord self = member_.self();
  sending_as_.store(HoldWord());
  for (SharedWord& shared : shared_.senders) {
    if (shared.load() == self) shared.store(finished(self));
  }
  is_closed(true);
}

}  // namespace tensorlease::detail
