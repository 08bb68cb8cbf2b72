// SPDX-License-Identifier: Apache-2.0
// Each thread's scopes of allocation, and allocating a private block for the latest of them.
#include <pthread.h>

#include <algorithm>
#include <vector>

#include "allocation/allocation.hpp"
#include "gil.hpp"
#include "tensorlease/core/wait.hpp"

namespace tensorlease::python {

using detail::Clock;

struct AllocationScope::Target {
  // A refusal is slow, since the domain first reclaims all that it can, or waits for a stopped
  // member. So for this long the scope does not ask for as much again.
  static constexpr std::chrono::seconds pause_after_refusal{1};

  Domain domain;
  PrivateBlock::Origin origin;
  std::size_t refused_size = 0;
  Clock::time_point refused_until{};
};

namespace {

// The destructors of other thread-local objects may still allocate once `scopes` is gone.
constinit thread_local bool has_scopes = false;

struct Scopes {
  ~Scopes() { has_scopes = false; }

  std::vector<std::weak_ptr<AllocationScope::Target>> targets;
};

thread_local Scopes scopes;

std::shared_ptr<AllocationScope::Target> latest_target() noexcept {
  for (auto& targets = scopes.targets; !targets.empty(); targets.pop_back()) {
    if (auto target = targets.back().lock()) return target;
  }
  has_scopes = false;
  return nullptr;
}

// Only a worker's scopes use this, and only the thread of its loop has such scopes.
constinit thread_local std::size_t largest_batch = 0;

// A block takes memory for all its pages at once. An array that is far larger than any batch is
// likely a table or a buffer, of which the program may never touch most pages.
bool is_within_allowance(std::size_t size, bool is_for_zeros) noexcept {
  constexpr std::size_t least_allowance = 256 << 20;
  if (is_for_zeros && size > std::max(always_mapped, 2 * largest_batch)) return false;
  const std::size_t allowance = std::max(least_allowance, 4 * largest_batch);
  return size <= allowance && PrivateBlock::counted_bytes() <= allowance - size;
}

void forget_scopes() noexcept {
  largest_batch = 0;
  if (has_scopes) scopes.targets.clear();
}

}  // namespace

AllocationScope::AllocationScope(const Domain& domain, PrivateBlock::Origin origin)
    : target_(std::make_shared<Target>(Target{domain, origin})) {
  std::erase_if(scopes.targets, [](const auto& target) { return target.expired(); });
  scopes.targets.push_back(target_);
  has_scopes = true;
}

// This runs at load time, since a handler that was registered on first use could miss a fork that
// is already under way.
[[gnu::constructor]] static void forget_scopes_in_children() {
  pthread_atfork(nullptr, nullptr, forget_scopes);
}

void note_batch_size(std::size_t bytes) noexcept { largest_batch = std::max(largest_batch, bytes); }

void* allocate_in_scope(std::size_t size, PrivateBlock::Owner owner, bool is_for_zeros) noexcept {
  if (size < PrivateBlock::min_size || !has_scopes) return nullptr;
  const auto target = latest_target();
  if (!target || (size >= target->refused_size && Clock::now() < target->refused_until)) {
    return nullptr;
  }
  try {
    const bool is_asked_for = target->origin == PrivateBlock::Origin::program;
    if (!is_asked_for && !(is_within_allowance(size, is_for_zeros) &&
                           PrivateBlock::is_affordable(target->domain, size))) {
      return nullptr;
    }
    const IgnoringWaits observer;
    const detail::CallDeadline shortest_wait(Timeout{0});
    const Storage storage = target->domain.allocate(size);
    return PrivateBlock::add(storage, target->origin, owner) ? storage.data() : nullptr;
  } catch (const std::exception&) {
    target->refused_size = size;
    target->refused_until = Clock::now() + AllocationScope::Target::pause_after_refusal;
    return nullptr;
  }
}

}  // namespace tensorlease::python
