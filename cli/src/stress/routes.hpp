// SPDX-License-Identifier: Apache-2.0
// Routes: the ways by which tensors pass between the workers of a storm.
//
// A new kind of route is a subclass of `Route` in a header of its own, and an entry in
// `open_routes`.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "stress/random.hpp"
#include "stress/storm.hpp"

namespace tensorlease::cli {

/// What a route needs to know of the thread that is using it.
struct RouteUser {
  /// The worker's index, or `StressOptions::max_workers` for the supervisor.
  std::uint32_t worker;
  ThreadState& thread;
  Random random;
  Timeout longest_wait;
  std::uint64_t number;  ///< It is below `Storm::thread_count`, and passes to a replacement.
};

/// What every route is constructed with.
struct RouteSetup {
  Storm& storm;
  const Domain& domain;
  std::size_t index;  ///< The route's index in the delivery table.
};

/// A route records all that it carries in the delivery table. Each process has its own route
/// objects, whose `send` and `receive` must be thread-safe.
class Route {
 public:
  Route(const RouteSetup& setup, std::string name)
      : storm_(setup.storm), domain_(setup.domain), index_(setup.index), name_(std::move(name)) {}
  virtual ~Route() = default;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] virtual bool is_sender(Role role) const { return role != Role::consumer; }
  [[nodiscard]] virtual bool is_receiver(Role role) const { return role != Role::producer; }
  /// Workers pick each route in proportion to its weight. A route whose calls pass many critical
  /// windows has less, or it would draw most of the kills.
  [[nodiscard]] virtual std::size_t weight() const { return 4; }

  /// Sends some or all of `tensors`. Returns false if there was no room.
  virtual bool send(RouteUser& user, const CheckedTensors& tensors) = 0;
  /// Returns nothing if no message was waiting.
  virtual std::optional<CheckedTensors> receive(RouteUser& user) = 0;

  /// The supervisor calls this before the workers start, and often from then on.
  virtual void maintain() {}
  /// Receives what is left once the workers have ended, checks that the route still works, and
  /// leaves it holding nothing.
  virtual void drain(RouteUser& user);
  /// Releases the messages that the route keeps after they were read. `drain` ends with this.
  virtual void release_retained() {}
  /// Removes the route's named objects from the domain.
  virtual void remove() {}

 protected:
  /// Makes a call, and shows the thread as busy with `activity` meanwhile.
  static auto during(RouteUser& user, Activity activity, const auto& call) {
    struct Restorer {
      ThreadState& thread;
      Activity before;
      ~Restorer() { thread.activity = before; }
    };
    const Restorer restorer{user.thread, user.thread.activity.exchange(activity)};
    return call();
  }
  static Timeout pick_wait(RouteUser& user) {
    return user.random.one_in(4) ? user.longest_wait : Timeout{0};
  }
  [[nodiscard]] std::uint64_t pick_padding(RouteUser& user) const {
    return user.random.spread(1, user.random.one_in(8) ? storm_.options.max_size : 64);
  }

  Storm& storm_;
  SharedState& shared_ = storm_.shared.front();
  Domain domain_;
  std::size_t index_;

 private:
  std::string name_;
};

using Routes = std::vector<std::unique_ptr<Route>>;
/// Opens every route, in the order of their indices in the delivery table.
Routes open_routes(Storm& storm, const Domain& domain);

/// Records the receives that a dead worker had begun, and frees the ticket buffers that it was
/// using.
void account_for_dead_worker(Storm& storm, std::uint32_t worker);

}  // namespace tensorlease::cli
