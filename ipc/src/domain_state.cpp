// SPDX-License-Identifier: Apache-2.0
// Joins or creates a domain, lists this process's domains, and answers control requests.
#include "tensorlease/ipc/domain_state.hpp"

#include "stats/encoded_stats.hpp"
#include "tensorlease/core/cleanup.hpp"
#include "tensorlease/ipc/channel_kinds.hpp"
#include "tensorlease/ipc/collect_stats.hpp"
#include "tensorlease/ipc/control_client.hpp"

namespace tensorlease::detail {

namespace {

struct ListedDomain {
  const DomainState* state;  // The pointer is valid while the domain is listed.
  std::weak_ptr<DomainState> handle;
};

// Returns this process's domains, the newest first. The fork gate guards the list. The list is
// never destroyed, since static destructors may drop handles.
std::vector<ListedDomain>& open_domains() {
  static auto* const domains = new std::vector<ListedDomain>;
  return *domains;
}

void unlist(const DomainState* state) {
  const ForkGate gate;
  std::erase_if(open_domains(), [state](const auto& listed) { return listed.state == state; });
}

constexpr ObjectHooks object_hooks{
    repair_channels, [](const Region& region) { return describe_holders(collect_stats(region)); },
    object_kind_names};

}  // namespace

// Dropping the last handle joins the server's thread, which needs the fork gate. So in this file a
// handle is always declared before the gate under which the handle is filled.

template <typename Matches>
std::shared_ptr<DomainState> DomainState::find_if(Matches matches) {
  const ForkGate gate;
  for (const ListedDomain& listed : open_domains()) {
    if (!listed.state->member_.self() || !matches(*listed.state)) continue;
    if (std::shared_ptr<DomainState> state = listed.handle.lock()) return state;
  }
  return nullptr;
}

std::shared_ptr<DomainState> DomainState::find(std::string_view id) {
  return find_if([id](const DomainState& state) { return state.id() == id; });
}

std::shared_ptr<DomainState> DomainState::open(const Address& address, const DomainOptions& options,
                                               IfAbsent if_absent) {
  const auto has_name = [&address](const DomainState& state) {
    return state.name() == address.name();
  };
  proto::Request join;
  join.mutable_join();
  for (PeerDeadline deadline(options.timeout);; pause_before_retry(deadline)) {
    // A domain that is not serving was inherited through a fork, or has had descriptors closed.
    std::shared_ptr<DomainState> known = find_if(has_name);
    if (known && known->is_serving()) return known;

    std::shared_ptr<DomainState> state;
    if (std::optional<Response> response = send_request(address, join, deadline)) {
      if (response->fds.size() != 4) throw DomainError("its member's reply lacks the descriptors");
      critical_window();
      SocketPair socket_pair{std::move(response->fds[2]), std::move(response->fds[3])};
      std::unique_ptr<ControlServer> replaced;
      const ForkGate gate;
      state = find(response->reply.domain_id());
      if (state) {
        state->member_.restore_file(std::move(response->fds[0]));
        for (const int end : {0, 1}) state->socket_pair_[end].restore(std::move(socket_pair[end]));
      } else {
        create_and_list(state, address, std::move(response->fds[0]), std::move(socket_pair), false,
                        options.timeout);
      }
      state->serve(std::move(response->fds[1]), replaced);
      return state;
    }

    // No member is left to give the closed descriptors back, so the name is free.
    if (known && !known->has_descriptors()) known.reset();
    if (!known && if_absent == IfAbsent::return_null) return nullptr;
    const DomainPlan plan = known ? DomainPlan{} : plan_domain(options, read_machine_limits());
    Fd listener = address.listen();
    if (!listener) continue;
    critical_window();
    state = known;
    std::unique_ptr<ControlServer> replaced;
    const ForkGate gate;
    if (!state) {
      create_and_list(state, address, Region::create_file(plan), make_socket_pair(), true,
                      options.timeout);
    }
    state->serve(std::move(listener), replaced);
    return state;
  }
}

void DomainState::create_and_list(std::shared_ptr<DomainState>& state, const Address& address,
                                  Fd file, SocketPair socket_pair, bool is_new,
                                  Timeout lock_timeout) {
  state = std::make_shared<DomainState>(address, std::move(file), std::move(socket_pair), is_new,
                                        lock_timeout);
  state->member_.set_owner(state);
  open_domains().insert(open_domains().begin(), {state.get(), state});
}

bool DomainState::is_last(const std::shared_ptr<DomainState>& state) noexcept {
  if (state.use_count() != 1) return false;
  // `use_count` is a relaxed load. Dropping a copy acquires what each earlier drop released.
  std::shared_ptr<DomainState>(state).reset();
  return true;
}

bool DomainState::unlist_if_last(const std::shared_ptr<DomainState>& state) {
  const ForkGate gate;
  if (!is_last(state)) return false;
  unlist(state.get());
  return true;
}

DomainState::DomainState(Address address, Fd file, SocketPair socket_pair, bool is_new,
                         Timeout lock_timeout)
    : address_(std::move(address)),
      socket_pair_(std::move(socket_pair)),
      member_(std::move(file), is_new, lock_timeout, object_hooks) {
  for (Fd& end : socket_pair_) end.let_children_inherit();
}

DomainState::~DomainState() {
  unlist(this);
  server_.reset();
  address_.remove_if_stale();
}

std::string_view DomainState::id() const noexcept {
  const DomainId& id = member_.region().header->identity.id;
  return {id.data(), id.size()};
}

std::vector<std::shared_ptr<void>> DomainState::open_channels(ObjectKind kind) {
  std::vector<std::shared_ptr<void>> states;
  const ForkGate gate;
  for (const ListedDomain& listed : open_domains()) {
    for (const auto& [key, shared] : listed.state->channels_) {
      if (key.first == kind && !states.emplace_back(shared.lock())) states.pop_back();
    }
  }
  return states;
}

bool DomainState::has_descriptors() const noexcept {
  return member_.region().fd() >= 0 && socket_pair_[0].get() >= 0 && socket_pair_[1].get() >= 0;
}

bool DomainState::is_serving() const {
  const ForkGate gate;
  return server_ && server_->is_running() && has_descriptors();
}

void DomainState::serve(Fd listener, std::unique_ptr<ControlServer>& replaced) {
  if (is_serving()) return;
  const auto sweep_if_able = [this] {
    sweep();
    return has_descriptors();
  };
  replaced = std::move(server_);
  server_ = std::make_unique<ControlServer>(
      std::move(listener), std::bind_front(&DomainState::handle_request, this), sweep_if_able);
}

void DomainState::sweep() noexcept {
  const Uninterruptible cannot_throw;
  member_.sweep();
  if (sweep_hook == nullptr) return;
  // After an error, the next sweep tries again.
  ignore_errors([this] {
    sweep_hook(socket_pair_, {member_.region(), member_.self(), Timeout{0}});
  });
}

void DomainState::handle_request(const proto::Request& request, int listener, proto::Reply& reply,
                                 ReplyFds& fds) const {
  reply.set_domain_id(std::string(id()));
  if (request.has_join()) {
    fds.numbers = {member_.region().fd(), listener, socket_pair_[0].get(), socket_pair_[1].get()};
  } else if (request.has_status()) {
    *reply.mutable_stats() = encode_stats(collect_stats(member_.region()));
    *reply.mutable_loaders() = encode_loader_stats(collect_loader_stats(member_.region()));
  } else {
    throw DomainError("the request is of an unknown kind");
  }
}

}  // namespace tensorlease::detail
