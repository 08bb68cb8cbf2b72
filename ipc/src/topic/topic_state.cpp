// SPDX-License-Identifier: Apache-2.0
#include "topic/topic_state.hpp"

#include "tensorlease/core/text.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::size_t default_backlog = 64;
static_assert(Topic::max_subscribers == max_members);

const char* describe(TopicPolicy policy) noexcept {
  return policy == TopicPolicy::latest ? "latest" : "wait";
}

LogShape shape_of(const TopicOptions& options) {
  const TopicPolicy policy = options.policy.value_or(TopicPolicy::wait);
  const std::size_t capacity =
      options.capacity.value_or(policy == TopicPolicy::latest ? 1 : default_backlog);
  if (capacity == 0 || capacity > Topic::max_capacity) {
    throw InvalidArgument(
        cat("the capacity is ", capacity, ", but must be from 1 to ", Topic::max_capacity));
  }
  if (policy == TopicPolicy::latest && capacity != 1) {
    throw InvalidArgument(
        cat("the capacity is ", capacity, ", but the policy latest keeps only 1"));
  }
  check_sender_count(options.senders);
  return {
      policy,
      policy == TopicPolicy::latest ? Log::cells_for_latest : static_cast<std::uint32_t>(capacity),
      Topic::max_subscribers, static_cast<std::uint32_t>(options.senders.value_or(0)),
      options.temporary.value_or(false)};
}

void check_same(const TopicOptions& options, const Log& log) {
  const LogBody& body = log.body();
  if (options.policy && *options.policy != body.policy) {
    throw InvalidArgument(cat("it exists with the policy ", describe(body.policy), ", not ",
                              describe(*options.policy)));
  }
  if (options.capacity && *options.capacity != log.capacity()) {
    throw InvalidArgument(
        cat("it exists with capacity ", log.capacity(), ", not ", *options.capacity));
  }
  check_same_ending(options.senders, body.senders, options.temporary, body.temporary);
}

}  // namespace

OpenObject open_topic(Member& member, std::string_view name, const TopicOptions& options) {
  const LogShape shape = shape_of(options);
  ObjectSpec recipe = Log::recipe(member.region(), shape);
  recipe.permanent = !shape.temporary;
  OpenObject object = open_object(member, member.context(), ObjectKind::topic, name, recipe);
  check_same(options, Log(member.region(), object.id));
  return object;
}

// Has the log's writer word, unless the time ran out.
class TopicState::Writing {
 public:
  Writing(TopicState& topic, const Context& context, Timeout timeout)
      : log_(topic.log_), context_(context), deadline_(std::max(timeout, shortest_lock_wait)) {
    const auto try_lock = [&] {
      topic.end_.check_open();
      return log_.try_lock(context_.self);
    };
    for (locked_ = try_lock(); !locked_ && !deadline_.passed();) {
      locked_ = topic.lock_waiter_.wait(
          log_.body().unlocked, std::min(deadline_.left(), WaitObserver::longest_sleep), try_lock);
    }
  }
  ~Writing() {
    if (locked_) log_.unlock();
  }
  Writing(const Writing&) = delete;
  Writing& operator=(const Writing&) = delete;

  explicit operator bool() const noexcept { return locked_; }
  void check() const {
    if (locked_) return;
    throw_stopped(context_.region, log_.body().writer.load(), deadline_.waited(), "publishing it");
  }

 private:
  const Log& log_;
  const Context& context_;
  PeerDeadline deadline_;
  bool locked_ = false;
};

TopicState::TopicState(Member& member, OpenObject object)
    : member_(member),
      control_storage_(std::move(object.control)),
      log_(member.region(), object.id),
      end_(member,
           {log_.body().closed, log_.senders(), log_.body().readable, log_.body().writable}),
      name_(read_text(member.region().objects[object.id].name)) {}

bool TopicState::send(const Message& message, Timeout timeout) {
  return within(member_, timeout, [&](const Context& context) { return send(context, message); });
}

bool TopicState::send(const Context& context, const Message& message) {
  end_.check_open();
  OutgoingMessage encoded(member_, context, message);
  end_.count_as_sender(context.self);
  while (wait_for_room(CallDeadline::left())) {
    const Writing writing(*this, context, CallDeadline::left());
    if (!writing) return false;
    // A subscriber reads the flag and then the writer word, and this is the other order. So either
    // it waits for this message, or the send fails.
    critical_window();
    end_.check_open();
    if (log_.has_room()) {
      log_.append(encoded);
      return true;
    }
    if (CallDeadline::passed()) break;
  }
  return false;
}

bool TopicState::wait_for_room(Timeout timeout) {
  return room_waiter_.wait(log_.body().writable, timeout, [this] {
    end_.check_open();
    // The latest can always be replaced, though only the writer can be sure to see that.
    if (log_.keeps_latest() || log_.has_room()) return true;
    if (!subscriber_probes_.due()) return false;
    log_.evict_the_dead();
    return log_.has_room();
  });
}

std::uint64_t TopicState::replace(const Message& message) {
  const Context context = member_.context();
  OutgoingMessage encoded(member_, context, message);
  encoded.hold_also(context, control_storage_);
  const Writing writing(*this, context, context.lock_timeout);
  writing.check();
  log_.release();  // makes room, if the last writer has yet to
  return log_.version_of(log_.append(encoded));
}

bool TopicState::clear() {
  const Context context = member_.context();
  const Writing writing(*this, context, context.lock_timeout);
  writing.check();
  return log_.clear();
}

std::size_t TopicState::count_subscribers() {
  member_.check_joined();
  log_.evict_the_dead();
  return log_.count_subscribers();
}

bool TopicState::wait_for_subscribers(std::size_t count, Timeout timeout) {
  member_.check_joined();
  if (count > Topic::max_subscribers) {
    throw InvalidArgument(cat(count, " are awaited, but the limit is ", Topic::max_subscribers));
  }
  bool enough = false;
  Waiter().wait(log_.body().writable, timeout, [&] {
    enough = log_.count_subscribers() >= count && count_subscribers() >= count;
    return enough || end_.is_closed(false);
  });
  return enough;
}

}  // namespace tensorlease::detail
