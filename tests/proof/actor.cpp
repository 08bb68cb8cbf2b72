// SPDX-License-Identifier: Apache-2.0
// This file implements an actor's calls on storages, queues and tickets.
#include "proof/actor.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <span>

#include "proof/audit.hpp"
#include "ticket/tickets.hpp"

namespace tensorlease::test {

using namespace detail;

namespace {

constexpr Timeout no_wait{0};
constexpr std::string_view domain_name = "tensorlease-proof-never-bound";

std::span<std::uint64_t> words_of(const Tensor& tensor) {
  return {static_cast<std::uint64_t*>(tensor.data()), tensor.nbytes() / sizeof(std::uint64_t)};
}

Ledger* map_ledger() {
  void* memory =
      mmap(nullptr, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, "cannot map the ledger");
  return static_cast<Ledger*>(memory);
}

// An exception ends a forked child too, rather than unwinding into its parent's test.
[[noreturn]] void end_child_after(const std::function<void()>& body) noexcept {
  body();
  _exit(0);
}

}  // namespace

void Actor::Unmap::operator()(Ledger* ledger) const noexcept { munmap(ledger, sizeof(Ledger)); }

Actor::Actor(std::uint64_t capacity, const QueueOptions& options,
             const std::optional<TopicOptions>& topic, const std::optional<CacheOptions>& cache)
    : ledger_(map_ledger()) {
  std::array<int, 2> ends{};
  require(pipe(ends.data()) == 0, "cannot make a pipe");
  children_wait_ = Fd::from([&] { return ends[0]; });
  children_wait_.let_children_inherit();
  children_resume_ = Fd::from([&] { return ends[1]; });

  DomainPlan plan{};
  plan.backing = Backing::memfd;
  plan.capacity = capacity;
  domain_ = std::make_shared<DomainState>(Address(domain_name), Region::create_file(plan),
                                          detail::make_socket_pair(), true, no_wait);
  member().set_owner(domain_);
  queue_.emplace(member(), open_queue(member(), "main", options));
  scope_ = open_object(member(), member().context(), ObjectKind::scope, "main", {}).control;
  if (topic) topic_ = DomainState::handle_to(domain_).topic("main", *topic);
  keeps_latest_ = topic && topic->policy == TopicPolicy::latest;
  if (cache) cache_ = DomainState::handle_to(domain_).cache("main", *cache);
  cache_may_fill_ = cache && cache->capacity < capacity;
  forget_entry();

  // A thread caches the last message that it encoded. Replays must not depend on which message that
  // was.
  make();
  require(send() && receive(), "a new queue does not work");
  drop_all();
  member().trim();
}

void Actor::make(std::size_t bytes, int count) {
  while (count-- > 0) {
    const Tensor tensor(member().allocate(bytes), uint8, {static_cast<std::int64_t>(bytes)});
    const std::uint64_t mark = ++ledger_->marks;
    words_of(tensor).front() = words_of(tensor).back() = mark;
    held_.push_back({tensor, mark});
  }
}

Message Actor::message_of_held(std::string payload) const {
  Message message({}, std::move(payload));
  for (const Marked& held : held_) message.add(cat(message.size(), " ", held.mark), held.tensor);
  return message;
}

bool Actor::send(std::size_t payload) {
  const std::size_t id = ledger_->count++;
  Ledger::Delivery& delivery = ledger_->deliveries.at(id);
  try {
    delivery.promised =
        queue_.value().send(message_of_held(std::string(payload, static_cast<char>(id))), no_wait);
  } catch (const ClosedError&) {
    delivery.promised = false;
  }
  require(delivery.promised || delivery.arrivals == 0, "a message arrived whose send failed");
  return delivery.promised;
}

void Actor::arrived(std::size_t delivery) {
  require(++ledger_->deliveries.at(delivery).arrivals == 1, "delivery ", delivery, " came twice");
}

bool Actor::receive() {
  const bool had_ended = ledger_->stream_ended;
  ++ledger_->takers;
  const std::optional<Message> message = queue_.value().receive(no_wait);
  const std::size_t id = message ? hold(*message) : 0;
  --ledger_->takers;
  if (!message) return false;

  require(!had_ended, "a message arrived after the end of the stream");
  check_not_taken(id);
  arrived(id);
  return true;
}

std::size_t Actor::hold(const Message& message) {
  const std::string payload(message.payload());
  require(!payload.empty() && payload.find_first_not_of(payload[0]) == std::string::npos,
          "a payload is corrupt");
  for (const auto& [name, tensor] : message) {
    held_.push_back({tensor, std::stoull(name.substr(name.find(' ')))});
  }
  return static_cast<unsigned char>(payload[0]);
}

void Actor::receive_all() {
  while (receive()) {
  }
}

void Actor::look_for_end() {
  if (queue_.value().ended()) ledger_->stream_ended = true;
}

void Actor::arm_bell() {
  const Watch watch = Watch::to_receive(DomainState::handle_to(domain_).queue("main"));
  bell_ = std::make_unique<Bell>(watch);
  if (bell_->arm(watch)) bell_.reset();
}

void Actor::check_bell() {
  pollfd socket{bell_->fd(), POLLIN, 0};
  const bool has_rung = poll(&socket, 1, 0) == 1;
  for (const Ledger::Delivery& delivery : std::span(ledger_->deliveries).first(ledger_->count)) {
    require(has_rung || !delivery.promised || delivery.arrivals != 0, "a send rang no bell");
  }
  bell_.reset();
}

void Actor::reopen_queue() {
  queue_.reset();
  queue_.emplace(member(), open_queue(member(), "main", {}));
}

void Actor::issue_in(const Storage& scope, bool promised) {
  const std::string ticket = issue_ticket(*domain_, held_.back().tensor, &scope);
  Ledger::Delivery& delivery = ledger_->deliveries.at(ledger_->count++);
  delivery.mark = held_.back().mark;
  delivery.ticket_size = ticket.copy(delivery.ticket.data(), delivery.ticket.size());
  delivery.promised = promised;
}

void Actor::issue() { issue_in(scope_, true); }

void Actor::issue_in_own_scope() {
  own_scope_ = open_object(member(), member().context(), ObjectKind::scope, "own", {}).control;
  issue_in(own_scope_, false);
}

bool Actor::redeem() {
  for (std::size_t id = 0; id < ledger_->count; ++id) {
    const Ledger::Delivery& delivery = ledger_->deliveries[id];
    if (delivery.ticket_size == 0) continue;
    const proto::Ticket ticket = decode_ticket({delivery.ticket.data(), delivery.ticket_size});
    ++ledger_->takers;
    try {
      held_.push_back({redeem_in(*domain_, ticket), delivery.mark});
    } catch (const TicketError&) {
      --ledger_->takers;
      continue;
    }
    --ledger_->takers;
    arrived(id);
    return true;
  }
  return false;
}

void Actor::fill_side_queue() {
  side_queue_.emplace(member(), open_queue(member(), "side", {.capacity = 2, .temporary = true}));
  require(side_queue_->send(message_of_held({}), no_wait), "the side queue is full");
}

void Actor::close_extras() {
  side_queue_.reset();
  own_scope_ = {};
}

void Actor::open_permanent_queue() { open_queue(member(), "permanent", {.capacity = 2}); }

void Actor::remove_permanent_queue() const { remove_object(member(), queue_kind.id, "permanent"); }

void Actor::pin_first_chunk() { pin_chunk(member().context(), 0).release(); }

void Actor::join_again() {
  Fd file = Fd::from([this] { return dup(member().region().fd()); });
  second_ = std::make_unique<DomainState>(Address(domain_name), std::move(file),
                                          detail::make_socket_pair(), false, no_wait);
}

void Actor::fork_checking_child() const {
  const pid_t pid = fork();
  require(pid >= 0, "cannot fork");
  if (pid != 0) return;
  end_child_after([this] {
    char none = 0;
    require(member().self() && ::read(children_wait_.get(), &none, 1) == 0,
            "the child cannot wait");
    check_held();
  });
}

void Actor::crash(const std::function<void(Actor&)>& action, const std::function<bool()>& now) {
  const pid_t pid = fork();
  if (pid == 0) {
    static const std::function<bool()>* const due = &now;
    critical_window_hook = [] {
      if ((*due)()) raise(SIGKILL);
    };
    end_child_after([&] { action(*this); });
  }
  int status = 0;
  require(waitpid(pid, &status, 0) == pid && status == SIGKILL, "the planned crash was missed");
}

void Actor::overwrite_free_memory() const {
  std::vector<Storage> all;
  for (std::size_t size = chunk_size / 8; size >= cache_line; size /= 8) {
    try {
      while (true) std::memset(all.emplace_back(member().allocate(size)).data(), 0xee, size);
    } catch (const OutOfMemory&) {
      continue;  // Continue with the gaps that are left.
    }
  }
}

void Actor::check_held() const {
  for (const auto& [tensor, mark] : held_) {
    require(words_of(tensor).front() == mark && words_of(tensor).back() == mark, "held tensor ",
            mark, " is corrupt");
    const StorageId id = tensor.storage().id();
    require(generation_of(member().region(), id.slot) == id.generation, "held tensor ", mark,
            " was freed");
  }
}

void Actor::check_deliveries() {
  if (bell_) check_bell();
  check_logs();
  if (cache_) check_cache();
  // The next look for dead takers may be skipped, if the victim's clock last showed the same time.
  static_cast<void>(queue().size());
  receive_all();
  while (redeem()) {
  }
  check_held();
  int lost = 0;
  for (const Ledger::Delivery& delivery : std::span(ledger_->deliveries).first(ledger_->count)) {
    if (delivery.promised && delivery.arrivals == 0) ++lost;
  }
  require(lost <= ledger_->takers, lost, " deliveries are lost; ", ledger_->takers, " takers died");

  if (queue_.value().ended()) return;
  const std::vector<Marked> kept = std::exchange(held_, {});
  for (int round = 0; round < 8; ++round) require(send() && receive(), "the queue is wedged");
  held_ = kept;
}

void Actor::finish() {
  children_resume_ = Fd();
  for (int status = 0; wait(&status) > 0;) require(status == 0, "a child's tensors are corrupt");
  drop_all();
  close_extras();
  end_logs();
  if (cache_) end_cache();
  queue_.reset();
  scope_ = {};
  remove_object(member(), queue_kind.id, "main");
  remove_permanent_queue();
}

}  // namespace tensorlease::test
