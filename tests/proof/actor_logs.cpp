// SPDX-License-Identifier: Apache-2.0
// This file implements an actor's calls on its topic and on its catalog entry.
#include "proof/actor.hpp"
#include "proof/audit.hpp"
#include "topic/log.hpp"

namespace tensorlease::test {

using namespace detail;

namespace {
constexpr std::string_view entry_name = "entry";
}

bool Actor::post(std::size_t payload) {
  History& history = ledger_->history;
  const std::size_t id = history.begin_write();
  bool sent = false;
  bool closed = false;
  try {
    sent = topic_.value().try_send(message_of_held(std::string(payload, static_cast<char>(id))));
  } catch (const ClosedError&) {
    closed = true;
  } catch (const TimeoutError&) {
    history.end_write(id, false);
    throw;
  }
  history.end_write(id, sent);
  require(sent || closed || !keeps_latest_ || has_writer(member().region()),
          "something other than a sender held back the latest message");
  return sent;
}

void Actor::subscribe() {
  reader_ = {.began = ledger_->history.now()};
  subscription_ = topic_.value().subscribe();
  reader_.returned = ledger_->history.now();
}

bool Actor::read() {
  History& history = ledger_->history;
  const History::Moment began = history.now();
  const std::optional<Message> message = subscription_.value().try_receive();
  require(!message || !subscription_ended_, "a message arrived after the end of the stream");
  const History::Found found = message ? hold(*message) : History::Found();
  keeps_latest_ ? history.check_latest(reader_, found, began)
                : history.check_next(reader_, found, began);
  return found.has_value();
}

void Actor::read_to_the_end() {
  while (read()) {
  }
  subscription_ended_ = subscription_.value().ended();
}

void Actor::publish(std::size_t payload) {
  History& history = ledger_->history;
  const History::Moment began = history.now();
  const std::size_t id = history.begin_write();
  try {
    const Message message = message_of_held(std::string(payload, static_cast<char>(id)));
    history.note_version(id, catalog_.value().publish(entry_name, message), began);
  } catch (const TimeoutError&) {
    history.end_write(id, false);
    throw;
  }
  history.end_write(id, true);
}

void Actor::get() {
  History& history = ledger_->history;
  const History::Moment began = history.now();
  const std::optional<Catalog::Entry> entry = catalog_.value().get(entry_name);
  const History::Found found = entry ? hold(entry->message) : History::Found();
  history.check_entry(found, began);
  if (entry) history.note_version(*found, entry->version, began);
}

void Actor::remove_entry() {
  History& history = ledger_->history;
  const std::size_t id = history.begin_write(true);
  try {
    catalog_.value().remove(entry_name);
  } catch (const TimeoutError&) {
    history.end_write(id, false);
    throw;
  }
  history.end_write(id, true);
}

void Actor::forget_entry() { catalog_ = DomainState::handle_to(domain_).catalog(); }

void Actor::check_logs() {
  if (!has_log()) return;
  if (topic_) {
    if (!subscription_) subscribe();
    read_to_the_end();
  } else {
    get();
  }
  check_held();

  const std::vector<Marked> kept = std::exchange(held_, {});
  for (int round = 0; round < 4 && !subscription_ended_; ++round) {
    if (topic_) {
      require(post() && read(), "the topic is wedged");
    } else {
      round == 0 ? remove_entry() : publish();
      get();
      forget_entry();
    }
  }
  held_ = kept;
}

void Actor::end_logs() {
  leave();
  if (topic_) remove_object(member(), topic_kind.id, topic_.value().name());
  topic_.reset();
  catalog_.value().remove(entry_name);
  catalog_.reset();
}

}  // namespace tensorlease::test
