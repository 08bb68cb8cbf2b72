// SPDX-License-Identifier: Apache-2.0
// Opens a topic, writes to a log with waiting, and defines the topics' `ChannelKind`.
#include "topic/topic_state.hpp"

#include "tensorlease/core/text.hpp"
#include "tensorlease/ipc/stats_fields.hpp"

namespace tensorlease::detail {

namespace {

constexpr std::size_t default_capacity = 64;
static_assert(Topic::max_subscribers == max_members);

LogConfig config_of(const TopicOptions& options) {
  const TopicPolicy policy = options.policy.value_or(TopicPolicy::wait);
  const std::size_t capacity =
      options.capacity.value_or(policy == TopicPolicy::latest ? 1 : default_capacity);
  if (capacity == 0 || capacity > Topic::max_capacity) {
    throw InvalidArgument(
        cat("the capacity is ", capacity, ", but must be from 1 to ", Topic::max_capacity));
  }
  if (policy == TopicPolicy::latest && capacity != 1) {
    throw InvalidArgument(
        cat("the capacity is ", capacity, ", but the policy latest keeps only 1"));
  }
  check_senders(options.senders, options.restart_timeout);
  return {
      policy,
      policy == TopicPolicy::latest ? Log::cells_for_latest : static_cast<std::uint32_t>(capacity),
      Topic::max_subscribers,
      static_cast<std::uint32_t>(options.senders.value_or(0)),
      options.temporary.value_or(false),
      options.restart_timeout.value_or(Timeout{0})};
}

void check_same_options(const TopicOptions& options, const Log& log) {
  const LogBody& body = log.body();
  if (options.policy && *options.policy != body.policy) {
    throw InvalidArgument(cat("it exists with the policy ", enum_name(body.policy), ", not ",
                              enum_name(*options.policy)));
  }
  check_same_stream_options(
      {options.capacity, options.senders, options.temporary, options.restart_timeout},
      log.capacity(), body.senders, body.temporary, body.restart.timeout);
}

std::optional<TopicStats> read_stats(const Region& region, std::uint32_t object_id) {
  return Log(region, object_id).stats();
}

}  // namespace

constinit const ChannelKind<TopicStats> topic_kind{.id = ObjectKind{3},
                                                   .noun = "topic",
                                                   .list = &Stats::topics,
                                                   .repair = Log::repair,
                                                   .read_stats = read_stats};

OpenObject open_topic(Member& member, std::string_view name, const TopicOptions& options) {
  const LogConfig config = config_of(options);
  ObjectSpec spec = Log::spec(member.region(), config);
  spec.permanent = !config.temporary;
  OpenObject object = open_object(member, member.context(), topic_kind.id, name, spec);
  check_same_options(options, Log(member.region(), object.id));
  return object;
}

// Takes the log's writer word for a scope. The object converts to false if the time ran out.
class TopicState::WriterLock : boost::noncopyable {
 public:
  WriterLock(TopicState& topic, const Context& context, Timeout timeout)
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
  ~WriterLock() {
    if (locked_) log_.unlock();
  }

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
      end_(member, {log_.body().closed, log_.senders(), log_.body().restart, log_.body().readable,
                    log_.body().writable}),
      name_(read_text(member.region().objects[object.id].name)) {}

bool TopicState::send(const Message& message, Timeout timeout) {
  return run_with_timeout(member_, timeout, [&](const Context& context) {
    end_.check_open();
    OutgoingMessage outgoing(member_, context, message);
    end_.count_as_sender(context.self);
    while (wait_for_room(CallDeadline::left())) {
      const WriterLock lock(*this, context, CallDeadline::left());
      if (!lock) return false;
      // A subscriber reads the closed flag and then the writer word, while a sender takes the word
      // and then reads the flag. So either the subscriber waits for this message, or the send
      // fails.
      critical_window();
      end_.check_open();
      if (log_.has_room()) {
        log_.append(outgoing);
        return true;
      }
      if (CallDeadline::passed()) break;
    }
    return false;
  });
}

bool TopicState::wait_for_room(Timeout timeout) {
  return room_waiter_.wait(log_.body().writable, timeout, [this] {
    end_.check_open();
    // The latest message can always be replaced, but only the member that has the writer word is
    // sure to see room for that.
    if (log_.keeps_latest() || log_.has_room()) return true;
    if (!subscriber_probes_.due()) return false;
    log_.evict_dead_subscribers();
    return log_.has_room();
  });
}

std::uint64_t TopicState::replace(const Message& message) {
  const Context context = member_.context();
  OutgoingMessage outgoing(member_, context, message);
  outgoing.hold_also(context, control_storage_);
  const WriterLock lock(*this, context, context.lock_timeout);
  lock.check();
  log_.release();  // This makes room, if the last writer has not done so yet.
  return log_.version_of(log_.append(outgoing));
}

bool TopicState::clear() {
  const Context context = member_.context();
  const WriterLock lock(*this, context, context.lock_timeout);
  lock.check();
  return log_.clear();
}

std::size_t TopicState::count_subscribers() {
  member_.check_joined();
  log_.evict_dead_subscribers();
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
