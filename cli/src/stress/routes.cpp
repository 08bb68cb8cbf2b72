// SPDX-License-Identifier: Apache-2.0
// The list of routes, how they are drained, and what a death leaves to be accounted for on them.
#include "stress/routes.hpp"

#include "output.hpp"
#include "stress/cache_route.hpp"
#include "stress/catalog_route.hpp"
#include "stress/growing_cache_route.hpp"
#include "stress/queue_route.hpp"
#include "stress/task_route.hpp"
#include "stress/ticket_route.hpp"
#include "stress/topic_route.hpp"

namespace tensorlease::cli {

void Route::drain(RouteUser& user) {
  const auto take_all = [&] {
    detail::Deadline deadline(from_seconds(storm_.options.patience));
    std::uint64_t count = 0;
    while (!deadline.passed() && receive(user)) ++count;
    return count;
  };
  take_all();
  CheckedTensors tensors;
  tensors.emplace_back(domain_, 1, 0, shared_.corrupt);
  if (!send(user, tensors) || take_all() == 0) {
    storm_.fail(shared_.wedged, "nothing passes through ", name(), " at the end");
  }
  release_retained();
}

Routes open_routes(Storm& storm, const Domain& domain) {
  Routes routes;
  const auto next = [&] { return RouteSetup{storm, domain, routes.size()}; };
  routes.push_back(std::make_unique<CacheRoute>(next(), "evicting", CachePolicy::lru));
  routes.push_back(std::make_unique<CacheRoute>(next(), "keeping", CachePolicy::keep));
  routes.push_back(std::make_unique<GrowingCacheRoute>(next()));
  if (storm.options.cache_only) return routes;

  routes.push_back(std::make_unique<QueueRoute>(next(), "bounded", 16, Role::producer));
  routes.push_back(
      std::make_unique<QueueRoute>(next(), "unbounded", Queue::unbounded, Role::producer));
  if (storm.options.forwarders != 0) {
    routes.push_back(std::make_unique<QueueRoute>(next(), "forwarded", 7, Role::forwarder));
  }
  routes.push_back(std::make_unique<TaskRoute>(next()));
  routes.push_back(std::make_unique<TicketRoute>(next()));
  routes.push_back(std::make_unique<TopicRoute>(next(), "waiting", TopicPolicy::wait));
  routes.push_back(std::make_unique<TopicRoute>(next(), "latest", TopicPolicy::latest));
  routes.push_back(std::make_unique<CatalogRoute>(next()));
  return routes;
}

void account_for_dead_worker(Storm& storm, std::uint32_t worker) {
  for (ThreadState& thread : storm.threads_of(storm.workers[worker])) {
    thread.receiving = 0;
    // `taking` is one more than the index of the route from which the thread was taking a message.
    if (const std::size_t taking = thread.taking.exchange(0))
      storm.deliveries.allow_one_loss(taking - 1);
  }
  using Status = TicketBuffer::Status;
  for (TicketBuffer& buffer : storm.shared->ticket_buffers) {
    const TicketBuffer::State state = buffer.state;
    if (state.worker != worker) continue;
    if (state.status == Status::issuing) buffer.state = {Status::needs_scope, 0};
    if (state.status == Status::redeeming) buffer.state = {Status::maybe_redeemed, 0};
  }
}

}  // namespace tensorlease::cli
