// SPDX-License-Identifier: Apache-2.0
// Records, closes and polls the rounds of context events.
#include "ordering/context_events.hpp"

#include <algorithm>

#include "driver/captures.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::size_t max_closed_rounds = 16;

constinit std::atomic<ContextEvents*> context_events{nullptr};

}  // namespace

ContextEvents& ContextEvents::get() {
  static ContextEvents* const events = context_events = new ContextEvents;
  return *events;
}

void ContextEvents::catch_up() noexcept {
  ContextEvents* events = context_events.load();
  if (events == nullptr || is_forked_from_cuda()) return;
  const std::lock_guard lock(events->mutex_);
  events->record_wanted();
}

// NOLINTNEXTLINE(bugprone-exception-escape): the driver was loaded when the object was made
bool ContextEvents::record_wanted() noexcept {
  if (std::ranges::count(wanted_, true) == 0) return true;
  const CaptureExclusion no_capture;
  if (!no_capture || needs_synchronizing()) return false;
  for (const Gpu& gpu : gpus()) {
    if (!wanted_[gpu.ordinal]) continue;
    call_with_context_if_needed(gpu, [&](const Driver&) {
      std::optional<StreamEvent>& event = open_.events[gpu.ordinal];
      if (event) {
        event->record_context_again();
      } else {
        event = StreamEvent::on_context(gpu);
      }
      wanted_[gpu.ordinal] = false;
    });
  }
  return std::ranges::count(wanted_, true) == 0;
}

std::uint64_t ContextEvents::record(const Gpu& gpu) noexcept {
  const std::lock_guard lock(mutex_);
  wanted_[gpu.ordinal] = true;
  last_requested_.store(open_.number);
  record_wanted();
  return open_.number;
}

void ContextEvents::poll() {
  if (has_passed(last_requested_.load())) return;
  const std::lock_guard lock(mutex_);
  if (last_requested_.load() == open_.number && record_wanted() &&
      closed_.size() < max_closed_rounds) {
    closed_.push_back(std::exchange(open_, Round{open_.number + 1}));
  }
  const auto is_done = [](std::optional<StreamEvent>& event) {
    return !event || event->has_passed();
  };
  while (!closed_.empty() && std::ranges::all_of(closed_.front().events, is_done)) {
    last_passed_.store(closed_.front().number);
    closed_.pop_front();
  }
}

void ContextEvents::synchronize() {
  const std::lock_guard one_round_at_a_time(synchronizing_);
  std::unique_lock lock(mutex_);
  if (last_requested_.load() != open_.number) return;
  const std::vector<bool> wanted = std::exchange(wanted_, std::vector<bool>(gpus().size()));
  const std::uint64_t number = open_.number++;
  lock.unlock();
  bool passed = true;
  for (const Gpu& gpu : gpus()) {
    const auto wait = [&gpu] {
      const ContextGuard guard(gpu);
      driver().synchronize_context();
    };
    if (!wanted[gpu.ordinal] || ignore_errors(wait)) continue;
    passed = false;
    record(gpu);  // When the next round passes, this round has passed too.
  }
  if (passed) last_passed_.store(number);
}

}  // namespace tensorlease::detail
