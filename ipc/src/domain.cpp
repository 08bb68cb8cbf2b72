// SPDX-License-Identifier: Apache-2.0
// The calls of `Domain` that open it, allocate in it and inspect it. The calls that open a channel
// or a scope are in the folder of that kind.
#include "tensorlease/domain.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "tensorlease/core/shape.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/collect_stats.hpp"
#include "tensorlease/ipc/domain_state.hpp"

namespace tensorlease {

using namespace detail;

namespace {

// The domains that `open_default` has opened. The fork gate guards this state, which is never
// destroyed.
struct Defaults {
  std::string random_name = "default-" + hex(random_bytes(8));
  std::vector<Domain> domains;
};

Defaults& defaults() {
  static auto* const state = new Defaults;
  return *state;
}

}  // namespace

Domain Domain::open(std::string_view name, const DomainOptions& options) {
  return with_context(cannot("open domain", name), [&] {
    return Domain(
        DomainState::open(Address(name), with_environment(options), DomainState::IfAbsent::create));
  });
}

Domain Domain::open_default() {
  const std::optional<std::string> named = environment("TENSORLEASE_DOMAIN");
  const auto random_name = [] {
    const ForkGate gate;
    return defaults().random_name;
  };
  Domain domain =
      named ? with_context([] { return "TENSORLEASE_DOMAIN"; }, [&named] { return open(*named); })
            : open(random_name());
  const ForkGate gate;
  std::vector<Domain>& kept = defaults().domains;
  if (std::ranges::find(kept, domain) == kept.end()) kept.push_back(domain);
  return domain;
}

Domain Domain::join(std::string_view name, Timeout timeout) {
  return with_context(cannot("join domain", name), [&] {
    auto state =
        DomainState::open(Address(name), {.timeout = timeout}, DomainState::IfAbsent::return_null);
    if (!state) throw DomainError("no process of this user has it open");
    return Domain(std::move(state));
  });
}

Domain Domain::of(const Storage& storage) {
  if (!storage) throw InvalidArgument("a null storage is in no domain");
  const Member& member = *StorageAccess::local(storage)->member;
  member.check_joined();
  return Domain(DomainState::owner_of(member));
}

const std::string& Domain::name() const noexcept { return state_->name(); }

Storage Domain::allocate(std::size_t size) const {
  return with_context([this] { return "domain " + quote(name()); },
                      [&] { return state_->member().allocate(size); });
}

Tensor Domain::empty(Dims shape, DType dtype) const {
  const std::uint64_t size =
      with_context(cannot("allocate a tensor"), [&] { return contiguous_bytes(shape, dtype); });
  return {allocate(size), dtype, shape};
}

Tensor Domain::zeros(Dims shape, DType dtype) const {
  Tensor tensor = empty(shape, dtype);
  std::memset(tensor.data(), 0, tensor.nbytes());
  return tensor;
}

Tensor Domain::copy(const void* data, Dims shape, DType dtype, Dims strides) const {
  Tensor tensor = empty(shape, dtype);
  if (strides.empty()) strides = tensor.strides();
  reach_of(shape, strides, dtype);
  if (data == nullptr && tensor.numel() != 0) {
    throw InvalidArgument(cat("cannot copy ", tensor.numel(), " elements from a null pointer"));
  }
  copy_elements(tensor.storage().data(), static_cast<const std::byte*>(data), shape, strides,
                dtype);
  return tensor;
}

Tensor Domain::copy(const Tensor& tensor) const {
  if (!tensor) throw InvalidArgument("cannot copy a null tensor");
  if (tensor.storage().on_device()) {
    throw InvalidArgument("cannot copy a GPU tensor: use cuda::to_host or cuda::copy");
  }
  return copy(tensor.data(), tensor.shape(), tensor.dtype(), tensor.strides());
}

void Domain::reserve(std::size_t bytes) const {
  with_context([this] { return "domain " + quote(name()); },
               [&] { state_->member().reserve(bytes); });
}

std::size_t Domain::trim() const {
  return with_context(cannot("trim domain", name()), [this] { return state_->member().trim(); });
}

Stats Domain::stats() const {
  // Reaping first keeps dead members from being reported as holders before the next sweep.
  reap_dead_members(state_->member().region());
  Stats stats = collect_stats(state_->member().region());
  stats.name = name();
  return stats;
}

void Domain::check_no_leaks(Timeout timeout) const {
  constexpr Timeout pause = std::chrono::milliseconds(5);
  PeerDeadline deadline(timeout);
  for (Stats seen = stats(); seen.held.storages + seen.device_held.storages != 0; seen = stats()) {
    if (deadline.passed()) {
      throw LeakError(cat("domain ", quote(name()), " still has held storages after ",
                          format_duration(deadline.waited().count()), ". ",
                          describe_holders(seen, seen.held.storages == 0)));
    }
    sleep_for(std::min(deadline.left(), pause));
  }
}

}  // namespace tensorlease
