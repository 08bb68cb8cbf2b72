// SPDX-License-Identifier: Apache-2.0
#include "tensorlease/domain.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "catalog/catalog_state.hpp"
#include "queue/queue_state.hpp"
#include "tensorlease/core/collect_stats.hpp"
#include "tensorlease/core/shape.hpp"
#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/domain_state.hpp"
#include "tensorlease/ipc/queue_hint.hpp"
#include "ticket/tickets.hpp"
#include "topic/topic_state.hpp"

namespace tensorlease {

using detail::cannot;
using detail::cat;
using detail::DomainState;
using detail::ObjectKind;
using detail::quote;
using detail::with_context;

namespace {

// What `open_default` has opened. The fork gate guards it, and it is never destroyed.
struct Defaults {
  std::string random_name = "default-" + detail::hex(detail::random_bytes(8));
  std::vector<Domain> domains;
};

Defaults& defaults() {
  static constinit Defaults* state = nullptr;
  if (state == nullptr) state = new Defaults;
  return *state;
}

}  // namespace

Domain Domain::open(std::string_view name, const DomainOptions& options) {
  return with_context(cannot("open domain", name), [&] {
    return Domain(DomainState::open(detail::Address(name), detail::with_environment(options),
                                    DomainState::IfAbsent::create));
  });
}

Domain Domain::open_default() {
  const std::optional<std::string> named = detail::environment("TENSORLEASE_DOMAIN");
  const auto random_name = [] {
    const detail::ForkGate gate;
    return defaults().random_name;
  };
  Domain domain =
      named ? with_context([] { return "TENSORLEASE_DOMAIN"; }, [&named] { return open(*named); })
            : open(random_name());
  const detail::ForkGate gate;
  std::vector<Domain>& kept = defaults().domains;
  if (std::ranges::find(kept, domain) == kept.end()) kept.push_back(domain);
  return domain;
}

Domain Domain::join(std::string_view name, Timeout timeout) {
  return with_context(cannot("join domain", name), [&] {
    auto state = DomainState::open(detail::Address(name), {.timeout = timeout},
                                   DomainState::IfAbsent::return_null);
    if (!state) throw DomainError("no process of this user has it open");
    return Domain(std::move(state));
  });
}

Domain Domain::of(const Storage& storage) {
  if (!storage) throw InvalidArgument("a null storage is in no domain");
  detail::StorageAccess::local(storage)->member->check_joined();
  return Domain(DomainState::find(storage));
}

const std::string& Domain::name() const noexcept { return state_->name(); }

Storage Domain::allocate(std::size_t size) const {
  return with_context([this] { return "domain " + quote(name()); },
                      [&] { return state_->member().allocate(size); });
}

Tensor Domain::empty(Dims shape, DType dtype) const {
  const std::uint64_t size = with_context([] { return "cannot allocate a tensor"; },
                                          [&] { return detail::contiguous_bytes(shape, dtype); });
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
  detail::reach_of(shape, strides, dtype);
  if (data == nullptr && tensor.numel() != 0) {
    throw InvalidArgument(cat("cannot copy ", tensor.numel(), " elements from a null pointer"));
  }
  detail::copy_elements(tensor.storage().data(), static_cast<const std::byte*>(data), shape,
                        strides, dtype);
  return tensor;
}

Tensor Domain::copy(const Tensor& tensor) const {
  if (!tensor) throw InvalidArgument("cannot copy a null tensor");
  if (tensor.storage().on_device()) {
    throw InvalidArgument("cannot copy a GPU tensor: use cuda::to_host or cuda::copy");
  }
  return copy(tensor.data(), tensor.shape(), tensor.dtype(), tensor.strides());
}

Queue Domain::queue(std::string_view name, const QueueOptions& options) const {
  return with_context(cannot("open queue", name), [&] {
    return Queue(state_->share_queue(detail::open_queue(state_->member(), name, options)));
  });
}

std::optional<Queue> Domain::find_queue(std::string_view name) const {
  return with_context(cannot("open queue", name), [&]() -> std::optional<Queue> {
    auto object =
        detail::find_object(state_->member(), state_->member().context(), ObjectKind::queue, name);
    if (!object) return std::nullopt;
    return Queue(state_->share_queue(*std::move(object)));
  });
}

bool detail::may_have_queue(const Domain& domain, std::string_view name) noexcept {
  return may_have_object(DomainState::of(domain).member().region(), ObjectKind::queue, name);
}

bool Domain::remove_queue(std::string_view name) const {
  return with_context(cannot("remove queue", name), [&] {
    return detail::remove_object(state_->member(), ObjectKind::queue, name);
  });
}

Topic Domain::topic(std::string_view name, const TopicOptions& options) const {
  return with_context(cannot("open topic", name), [&] {
    return Topic(state_->share_topic(detail::open_topic(state_->member(), name, options)));
  });
}

std::optional<Topic> Domain::find_topic(std::string_view name) const {
  return with_context(cannot("open topic", name), [&]() -> std::optional<Topic> {
    auto object =
        detail::find_object(state_->member(), state_->member().context(), ObjectKind::topic, name);
    if (!object) return std::nullopt;
    return Topic(state_->share_topic(*std::move(object)));
  });
}

bool Domain::remove_topic(std::string_view name) const {
  return with_context(cannot("remove topic", name), [&] {
    return detail::remove_object(state_->member(), ObjectKind::topic, name);
  });
}

Catalog Domain::catalog() const { return Catalog(std::make_shared<detail::CatalogState>(*this)); }

Scope Domain::scope(std::string_view name) const {
  return with_context(cannot("open scope", name), [&] {
    return Scope(std::string(name),
                 detail::open_object(state_->member(), state_->member().context(),
                                     ObjectKind::scope, name, {})
                     .control);
  });
}

std::string Domain::ticket(const Tensor& tensor) const {
  return detail::issue_ticket(*state_, tensor, nullptr);
}

std::string Domain::ticket(const Tensor& tensor, const Scope& scope) const {
  return detail::issue_ticket(*state_, tensor, &scope.control_storage_);
}

std::size_t Domain::trim() const {
  return with_context(cannot("trim domain", name()), [this] { return state_->member().trim(); });
}

Stats Domain::stats() const {
  // So that the dead are not reported as holders, even before the next sweep.
  detail::reap_dead_members(state_->member().region());
  return state_->stats();
}

void Domain::check_no_leaks(Timeout timeout) const {
  constexpr Timeout pause = std::chrono::milliseconds(5);
  detail::PeerDeadline deadline(timeout);
  for (Stats seen = stats(); seen.held.storages + seen.device_held.storages != 0; seen = stats()) {
    if (deadline.passed()) {
      throw LeakError(cat("domain ", quote(name()), " still has held storages after ",
                          detail::format_duration(deadline.waited().count()), ". ",
                          detail::describe_holders(seen, seen.held.storages == 0)));
    }
    detail::sleep_for(std::min(deadline.left(), pause));
  }
}

}  // namespace tensorlease
