// SPDX-License-Identifier: Apache-2.0
// Tests each operation of topics and the catalog, with its member killed or stopped at every step.
#include <gtest/gtest.h>

#include <csignal>

#include "proof/audit.hpp"
#include "proof/explore.hpp"

namespace tensorlease::test {
namespace {

constexpr TopicOptions waiting{.policy = TopicPolicy::wait, .capacity = 2};
constexpr TopicOptions latest{.policy = TopicPolicy::latest};

void make_tensor(Actor& actor) { actor.make(); }
void subscribe(Actor& actor) { actor.subscribe(); }
void post_held(Actor& actor) { actor.post(); }
void read_one(Actor& actor) { actor.read(); }
void publish_held(Actor& actor) { actor.publish(); }

// Leaves the message as the only holder of a new tensor.
void post_new(Actor& actor) {
  actor.make();
  actor.post();
  actor.drop_all();
}

void publish_new(Actor& actor) {
  actor.make();
  actor.publish();
  actor.drop_all();
}

// Goes round the cells, if it can, and recycles each tensor as soon as that is unheld.
void go_round(Actor& actor) {
  for (int round = 0; round < 3; ++round) {
    actor.read();
    actor.drop_all();
    post_new(actor);
  }
  actor.make();
}

void replace_twice(Actor& actor) {
  actor.get();
  actor.drop_all();
  for (int round = 0; round < 2; ++round) publish_new(actor);
  actor.get();
  actor.make();
}

TEST(SlowLogSteps, Send) {
  explore({.topic = waiting,
           .prepare = make_tensor,
           .arrange =
               [](Actor& survivor) {
                 survivor.subscribe();
                 post_new(survivor);
               },
           .act = post_held,
           .rival = go_round});
}

TEST(SlowLogSteps, SendTheLatest) {
  explore({.topic = latest,
           .prepare = make_tensor,
           .arrange =
               [](Actor& survivor) {
                 survivor.subscribe();
                 post_new(survivor);
                 post_new(survivor);
               },
           .act = post_held,
           .rival = go_round});
}

TEST(SlowLogSteps, SendWhileTheTopicIsClosed) {
  explore({.topic = waiting, .arrange = subscribe, .act = post_held, .rival = [](Actor& survivor) {
             survivor.topic().close();
             survivor.read_to_the_end();
           }});
}

TEST(SlowLogSteps, SendAfterADeadSender) {
  explore({.topic = waiting,
           .arrange =
               [](Actor& survivor) {
                 survivor.subscribe();
                 survivor.make();
                 survivor.crash(post_held, [&survivor] {
                   return has_message_hold(survivor.member().region());
                 });
                 survivor.drop_all();
               },
           .act = post_held,
           .rival = go_round});
}

TEST(SlowLogSteps, SendPastADeadSubscriber) {
  explore({.topic = waiting,
           .arrange =
               [](Actor& survivor) {
                 survivor.crash(
                     [](Actor& actor) {
                       actor.subscribe();
                       while (actor.post()) {
                       }
                       raise(SIGKILL);
                     },
                     [] { return false; });
               },
           .act = post_held,
           .rival =
               [](Actor& survivor) {
                 survivor.subscribe();
                 go_round(survivor);
               }});
}

TEST(SlowLogSteps, Receive) {
  explore({.topic = waiting,
           .prepare = subscribe,
           .arrange =
               [](Actor& survivor) {
                 survivor.subscribe();
                 post_new(survivor);
                 post_new(survivor);
               },
           .act = read_one,
           .rival = go_round});
}

TEST(SlowLogSteps, ReceiveWhileTheLatestIsReplaced) {
  explore({.topic = latest,
           .prepare = subscribe,
           .arrange =
               [](Actor& survivor) {
                 survivor.subscribe();
                 survivor.make();
                 survivor.post(spilling_payload);
                 survivor.drop_all();
               },
           .act = read_one,
           .rival =
               [](Actor& survivor) {
                 go_round(survivor);
                 survivor.member().trim();
                 survivor.make(spilling_payload);
               }});
}

// With no storage to hold, only the check of the head shows that the copy is whole.
TEST(SlowLogSteps, ReceiveAPayloadWhileTheLatestIsReplaced) {
  const Script post_twice = [](Actor& actor) {
    for (int round = 0; round < 2; ++round) actor.post(64);
  };
  explore({.topic = latest,
           .prepare = subscribe,
           .arrange = post_twice,
           .act = read_one,
           .rival = post_twice});
}

TEST(SlowLogSteps, SubscribeWhileMessagesPass) {
  explore({.topic = waiting, .act = subscribe, .rival = post_new});
}

TEST(SlowLogSteps, SubscribeAgainstAnother) {
  explore({.topic = waiting,
           .arrange =
               [](Actor& survivor) {
                 // The subscriber slot keeps this cursor, which the head then passes.
                 survivor.subscribe();
                 survivor.leave();
                 post_new(survivor);
               },
           .act = subscribe,
           .rival =
               [](Actor& survivor) {
                 post_new(survivor);
                 survivor.subscribe();
                 go_round(survivor);
               }});
}

TEST(SlowLogSteps, Leave) {
  explore({.topic = waiting,
           .prepare = subscribe,
           .arrange = post_new,
           .act = [](Actor& victim) { victim.leave(); },
           .rival =
               [](Actor& survivor) {
                 survivor.subscribe();
                 go_round(survivor);
               }});
}

TEST(SlowLogSteps, PublishANewEntry) {
  explore({.prepare = make_tensor, .act = publish_held, .rival = replace_twice});
}

TEST(SlowLogSteps, ReplaceAnEntry) {
  explore({.prepare =
               [](Actor& victim) {
                 publish_new(victim);
                 victim.make();
               },
           .act = publish_held,
           .rival =
               [](Actor& survivor) {
                 replace_twice(survivor);
                 survivor.remove_entry();
               }});
}

TEST(SlowLogSteps, GetWhileTheEntryIsReplaced) {
  explore(
      {.arrange = publish_new, .act = [](Actor& victim) { victim.get(); }, .rival = replace_twice});
}

// The victim remembers where the log was, and a queue takes over its named object and its control
// storage's slot.
TEST(SlowLogSteps, UseARememberedEntryWhileItsLogEnds) {
  explore({.prepare = publish_new,
           .act =
               [](Actor& victim) {
                 victim.get();
                 victim.publish();
               },
           .rival =
               [](Actor& survivor) {
                 survivor.remove_entry();
                 survivor.open_permanent_queue();
                 replace_twice(survivor);
               }});
}

TEST(SlowLogSteps, RemoveAnEntryAndEndItsLog) {
  explore({.prepare = publish_new,
           .act =
               [](Actor& victim) {
                 victim.remove_entry();
                 victim.forget_entry();
               },
           .rival = replace_twice});
}

}  // namespace
}  // namespace tensorlease::test
