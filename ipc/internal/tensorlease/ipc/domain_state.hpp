// SPDX-License-Identifier: Apache-2.0
// The state behind a `Domain` handle.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string_view>

#include "tensorlease/core/member.hpp"
#include "tensorlease/core/named_object.hpp"
#include "tensorlease/domain.hpp"
#include "tensorlease/ipc/address.hpp"
#include "tensorlease/ipc/bell_ringer.hpp"
#include "tensorlease/ipc/control_server.hpp"
#include "tensorlease/ipc/frame.hpp"

namespace tensorlease::detail {

/// Everything that this process has of one domain. A process has at most one such object for each
/// domain, and every handle into the domain shares it. This class is thread-safe.
class DomainState : boost::noncopyable {
 public:
  enum class IfAbsent : std::uint8_t { create, return_null };

  /// Joins the domain at `address`, and makes sure that this process admits newcomers.
  static std::shared_ptr<DomainState> open(const Address& address, const DomainOptions& options,
                                           IfAbsent if_absent);
  /// Returns the domain that has this id, or null if this process is not a member.
  static std::shared_ptr<DomainState> find(std::string_view id);

  static DomainState& of(const Domain& domain) noexcept { return *domain.state_; }
  static std::shared_ptr<DomainState> owner_of(const Member& member) noexcept {
    return std::static_pointer_cast<DomainState>(member.owner());
  }
  static Domain handle_to(std::shared_ptr<DomainState> state) noexcept {
    return Domain(std::move(state));
  }
  /// Returns whether `state` is the last handle. If so, the caller sees all that other threads did
  /// before they dropped theirs.
  static bool is_last(const std::shared_ptr<DomainState>& state) noexcept;
  /// If `state` is the last handle, takes the domain off this process's list so that no new handle
  /// can be made, and returns true.
  static bool unlist_if_last(const std::shared_ptr<DomainState>& state);

  DomainState(Address address, Fd file, SocketPair socket_pair, bool is_new, Timeout lock_timeout);
  ~DomainState();

  [[nodiscard]] const std::string& name() const noexcept { return address_.name(); }
  [[nodiscard]] std::string_view id() const noexcept;
  [[nodiscard]] Member& member() noexcept { return member_; }
  /// A socket pair for the layers above. Every member has both ends from joining, so whatever is
  /// sent into the pair stays there for as long as the domain has a member.
  [[nodiscard]] const SocketPair& socket_pair() const noexcept { return socket_pair_; }
  [[nodiscard]] Address address_of(HoldWord member) const {
    return address_.of_member(id(), member.id());
  }
  [[nodiscard]] Address address_of_bell(std::uint32_t number) const {
    return address_.of_bell(id(), number);
  }
  /// Returns false in a forked child that has not opened the domain itself, and in a process that
  /// has closed the domain's descriptors. Nothing calls `sweep` in such a process.
  [[nodiscard]] bool is_serving() const;
  void sweep() noexcept;
  /// Every sweep calls this function, if it is set, with a context that waits for no lock. The
  /// layer that uses the socket pair sets it when the library is loaded. Its exceptions are
  /// ignored.
  static inline void (*sweep_hook)(const SocketPair&, const Context&) = nullptr;

  /// Returns the state that this process's handles to an open channel share, and constructs the
  /// state if there is none. `State` must be the same type for all channels of one kind.
  template <typename State>
  std::shared_ptr<State> share_channel(OpenObject object) {
    // The state is declared first, because its destructor must not run while the fork gate is held.
    std::shared_ptr<State> state;
    const ForkGate gate;
    std::weak_ptr<void>& shared = channels_[{member_.region().objects[object.id].kind, object.id}];
    state = std::static_pointer_cast<State>(shared.lock());
    if (!state) shared = state = std::make_shared<State>(member_, std::move(object));
    return state;
  }
  /// Opens a channel by name and returns its shared state, or null if there is no such channel.
  template <typename State>
  std::shared_ptr<State> find_channel(ObjectKind kind, std::string_view name) {
    std::optional<OpenObject> object = find_object(member_, member_.context(), kind, name);
    return object ? share_channel<State>(*std::move(object)) : nullptr;
  }
  /// Returns the shared states of one kind of channel, in all of this process's domains.
  static std::vector<std::shared_ptr<void>> open_channels(ObjectKind kind);

 private:
  template <typename Matches>
  static std::shared_ptr<DomainState> find_if(Matches matches);
  static void create_and_list(std::shared_ptr<DomainState>& state, const Address& address, Fd file,
                              SocketPair socket_pair, bool is_new, Timeout lock_timeout);
  /// Returns false if the program has closed a descriptor that newcomers need.
  [[nodiscard]] bool has_descriptors() const noexcept;
  /// Starts a server unless one is running. A stopped server moves to `replaced`, so that the
  /// caller can join its thread once the fork gate is open.
  void serve(Fd listener, std::unique_ptr<ControlServer>& replaced);
  void handle_request(const proto::Request& request, int listener, proto::Reply& reply,
                      ReplyFds& fds) const;

  Address address_;
  SocketPair socket_pair_;
  Member member_;
  BellRinger ringer_{member_.region().base(), address_, id()};
  // The fork gate guards the server and the map.
  std::unique_ptr<ControlServer> server_;
  std::map<std::pair<ObjectKind, std::uint32_t>, std::weak_ptr<void>> channels_;
};

}  // namespace tensorlease::detail
