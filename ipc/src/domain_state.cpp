// SPDX-License-Identifier: Apache-2.0
#include "domain_state.hpp"

#include "census.hpp"
#include "control_client.hpp"
#include "queue_state.hpp"
#include "status.hpp"
#include "text.hpp"
#include "topic_state.hpp"

namespace tensorlease::detail {

namespace {

struct Listed {
  const DomainState* state;  // valid while it is listed
  std::weak_ptr<DomainState> handle;
};

// Newest first, guarded by the fork gate. Never destroyed, since static destructors may drop
// handles.
std::vector<Listed>& open_domains() {
  static constinit std::vector<Listed>* domains = nullptr;
  if (domains == nullptr) domains = new std::vector<Listed>;
  return *domains;
}

template <typename State>
std::shared_ptr<State> share(std::map<std::uint32_t, std::weak_ptr<State>>& known, Member& member,
                             OpenKeeper& keeper) {
  std::shared_ptr<State> state;
  const ForkGate gate;
  std::weak_ptr<State>& shared = known[keeper.id];
  state = shared.lock();
  if (!state) shared = state = std::make_shared<State>(member, std::move(keeper));
  return state;
}

}  // namespace

void repair_keepers(const Context& context) {
  const Table<Keeper>& keepers = context.region.keepers;
  for (std::uint32_t id = 1; id < keepers.used(); ++id) {
    if (keepers[id].kind == KeeperKind::unused || keepers[id].kind == KeeperKind::scope) continue;
    const Transaction keeps_it_from_ending(context);
    const KeeperKind kind = keepers[id].kind;
    if (kind == KeeperKind::queue) Ring(context.region, id).repair_all(context.self);
    if (kind == KeeperKind::topic || kind == KeeperKind::entry) {
      const Log log(context.region, id);
      static_cast<void>(log.settle(context.self));
      log.release();
    }
  }
}

// Dropping the last handle joins the loop's thread, which needs the gate. So in this file a handle
// is always declared before the gate under which it is filled.

template <typename Matches>
std::shared_ptr<DomainState> DomainState::find_if(Matches matches) {
  const ForkGate gate;
  for (const Listed& listed : open_domains()) {
    if (!listed.state->member_.self() || !matches(*listed.state)) continue;
    if (std::shared_ptr<DomainState> state = listed.handle.lock()) return state;
  }
  return nullptr;
}

std::shared_ptr<DomainState> DomainState::find(std::string_view id) {
  return find_if([id](const DomainState& state) { return state.id() == id; });
}

std::shared_ptr<DomainState> DomainState::find(const Storage& storage) {
  return find_if([&storage](const DomainState& state) { return state.member_.holds(storage); });
}

std::shared_ptr<DomainState> DomainState::open(const Address& address, const DomainOptions& options,
                                               IfAbsent if_absent) {
  const auto has_name = [&address](const DomainState& state) {
    return state.name() == address.name();
  };
  proto::Request join;
  join.mutable_join();
  for (PeerDeadline deadline(options.timeout);; pause_before_retry(deadline)) {
    // One that is not serving was inherited through a fork, or has had descriptors closed.
    std::shared_ptr<DomainState> known = find_if(has_name);
    if (known && known->is_serving()) return known;

    std::shared_ptr<DomainState> state;
    if (std::optional<Answer> answer = ask(address, join, deadline)) {
      if (answer->fds.size() != 4) throw DomainError("its member's reply lacks the descriptors");
      critical_window();
      Vault::Ends vault{std::move(answer->fds[2]), std::move(answer->fds[3])};
      std::unique_ptr<ControlServer> stopped;
      const ForkGate gate;
      state = find(answer->reply.domain_id());
      if (state) {
        state->member_.restore_file(std::move(answer->fds[0]));
        state->vault_.restore(std::move(vault));
      } else {
        enter(state, address, std::move(answer->fds[0]), std::move(vault), false, options.timeout);
      }
      state->serve(std::move(answer->fds[1]), stopped);
      return state;
    }

    // Nobody is left to give descriptors back, so the name is free.
    if (known && !known->has_descriptors()) known.reset();
    if (!known && if_absent == IfAbsent::return_null) return nullptr;
    const Plan plan = known ? Plan{} : plan_domain(options, read_machine_limits());
    Fd listener = address.listen();
    if (!listener) continue;
    critical_window();
    state = known;
    std::unique_ptr<ControlServer> stopped;
    const ForkGate gate;
    if (!state) {
      enter(state, address, Region::create_file(plan), Vault::create(), true, options.timeout);
    }
    state->serve(std::move(listener), stopped);
    return state;
  }
}

void DomainState::enter(std::shared_ptr<DomainState>& state, const Address& address, Fd file,
                        Vault::Ends vault, bool is_new, Timeout patience) {
  state =
      std::make_shared<DomainState>(address, std::move(file), std::move(vault), is_new, patience);
  state->member_.set_owner(state);
  open_domains().insert(open_domains().begin(), {state.get(), state});
}

bool DomainState::unlist_if_last(const std::shared_ptr<DomainState>& state) {
  const ForkGate gate;
  if (state.use_count() != 1) return false;
  std::erase_if(open_domains(), [&](const Listed& listed) { return listed.state == state.get(); });
  return true;
}

DomainState::DomainState(Address address, Fd file, Vault::Ends vault, bool is_new, Timeout patience)
    : address_(std::move(address)),
      vault_(std::move(vault)),
      member_(std::move(file), is_new, patience, repair_keepers) {}

DomainState::~DomainState() {
  {
    const ForkGate gate;
    std::erase_if(open_domains(), [this](const Listed& listed) { return listed.state == this; });
  }
  server_.reset();
  address_.remove_if_vacant();
}

std::string_view DomainState::id() const noexcept {
  const DomainId& id = member_.region().header->identity.id;
  return {id.data(), id.size()};
}

Stats DomainState::stats() const {
  Census census = take_census(member_.region());
  census.stats.name = name();
  for (std::size_t i = 0; i < census.queue_keepers.size(); ++i) {
    Ring(member_.region(), census.queue_keepers[i]).count(census.stats.queues[i]);
  }
  for (std::size_t i = 0; i < census.topic_keepers.size(); ++i) {
    Log(member_.region(), census.topic_keepers[i]).count(census.stats.topics[i]);
  }
  for (std::size_t i = 0; i < census.entry_keepers.size(); ++i) {
    census.stats.catalog[i].version = Log(member_.region(), census.entry_keepers[i]).version();
  }
  std::erase_if(census.stats.catalog, [](const EntryStats& entry) { return entry.version == 0; });
  return std::move(census.stats);
}

std::shared_ptr<QueueState> DomainState::share_queue(OpenKeeper keeper) {
  return share(queues_, member_, keeper);
}

std::vector<std::shared_ptr<QueueState>> DomainState::open_queues() {
  std::vector<std::shared_ptr<QueueState>> queues;
  const ForkGate gate;
  for (const Listed& listed : open_domains()) {
    for (const auto& [id, known] : listed.state->queues_) {
      if (!queues.emplace_back(known.lock())) queues.pop_back();
    }
  }
  return queues;
}

std::shared_ptr<TopicState> DomainState::share_topic(OpenKeeper keeper) {
  return share(topics_, member_, keeper);
}

bool DomainState::has_descriptors() const noexcept {
  return member_.region().fd() >= 0 && vault_.ends()[0].get() >= 0 && vault_.ends()[1].get() >= 0;
}

bool DomainState::is_serving() const {
  const ForkGate gate;
  return server_ && server_->is_running() && has_descriptors();
}

void DomainState::serve(Fd listener, std::unique_ptr<ControlServer>& stopped) {
  if (is_serving()) return;
  const auto sweep_if_able = [this] {
    sweep();
    return has_descriptors();
  };
  stopped = std::move(server_);
  server_ = std::make_unique<ControlServer>(
      std::move(listener),
      ControlServer::Service{std::bind_front(&DomainState::answer, this), sweep_if_able});
}

void DomainState::sweep() noexcept {
  const Uninterruptible cannot_throw;
  member_.sweep();
  try {
    vault_.sweep({member_.region(), member_.self(), Timeout{0}});
  } catch (const std::exception&) {
    return;  // the next sweep tries again
  }
}

void DomainState::answer(const proto::Request& request, int listener, proto::Reply& reply,
                         std::vector<int>& fds) const {
  reply.set_domain_id(std::string(id()));
  switch (request.kind_case()) {
    case proto::Request::kJoin:
      fds = {member_.region().fd(), listener, vault_.ends()[0].get(), vault_.ends()[1].get()};
      return;
    case proto::Request::kStatus:
      return encode_stats(stats(), *reply.mutable_snapshot());
    case proto::Request::kChunks:
    case proto::Request::KIND_NOT_SET:
      throw DomainError("the request is of an unknown kind");
  }
}

}  // namespace tensorlease::detail
