// SPDX-License-Identifier: Apache-2.0
// Each thread's scopes of allocation, and allocating a private block for the latest of them.
#include <pthread.h>

#include <vector>

#include "allocation/allocation.hpp"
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

// The allocating library may or may not hold the GIL, so no outer observer may see a wait.
struct IgnoringWaits final : detail::WaitObserver {
  void before_wait() noexcept override {}
  void after_sleep(bool /*ended_by_signal*/) override {}
};

std::shared_ptr<AllocationScope::Target> latest_target() noexcept {
  for (auto& targets = scopes.targets; !targets.empty(); targets.pop_back()) {
    if (auto target = targets.back().lock()) return target;
  }
  has_scopes = false;
  return nullptr;
}

void forget_scopes() noexcept {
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

void* allocate_in_scope(std::size_t size) noexcept {
  if (size < PrivateBlock::min_size || !has_scopes) return nullptr;
  const auto target = latest_target();
  if (!target || (size >= target->refused_size && Clock::now() < target->refused_until)) {
    return nullptr;
  }
  try {
    const bool is_asked_for = target->origin == PrivateBlock::Origin::program;
    if (!is_asked_for && !PrivateBlock::is_affordable(target->domain, size)) return nullptr;
    const IgnoringWaits observer;
    const detail::CallDeadline shortest_wait(Timeout{0});
    const Storage storage = target->domain.allocate(size);
    return PrivateBlock::add(storage, target->origin) ? storage.data() : nullptr;
  } catch (const std::exception&) {
    target->refused_size = size;
    target->refused_until = Clock::now() + AllocationScope::Target::pause_after_refusal;
    return nullptr;
  }
}

}  // namespace tensorlease::python
