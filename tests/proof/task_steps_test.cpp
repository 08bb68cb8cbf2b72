// SPDX-License-Identifier: Apache-2.0
// Tests each operation of tasks, with its member killed or stopped at every step. A death excuses
// no lost task here.
#include <gtest/gtest.h>

#include "proof/audit.hpp"
#include "proof/explore.hpp"

namespace tensorlease::test {
namespace {

using detail::Stamp;

void take_a_task(Actor& actor) { actor.take(); }

void take_and_finish(Actor& actor) {
  actor.take();
  actor.finish_tasks();
}

void send_a_task(Actor& actor) {
  actor.make(64, 2);
  actor.send();
  actor.drop_all();
}

// Makes the table of tasks, so that a scenario's steps are not those of an allocation. The first
// task is like the second, so that no later run finds this thread's buffers larger.
void send_after_a_first_task(Actor& actor) {
  send_a_task(actor);
  take_and_finish(actor);
  actor.drop_all();
  send_a_task(actor);
}

// Competes for the task, then for its cell on the next lap, and then for its memory.
void compete_for_tasks(Actor& actor) {
  take_and_finish(actor);
  for (int round = 0; round < 3; ++round) actor.send();
  actor.take();
  actor.abandon_tasks();
  actor.drop_all();
  actor.member().trim();
  actor.make();
}

bool has_leased_cell(const Actor& actor) {
  const detail::Ring ring(actor.member().region(), 1);
  return ring.locate(ring.body().head.load()).cell->stamp.load().state() == Stamp::State::leased;
}

// The taker dies when it has handed one of the message's two holds over.
void leave_dead_taker(Actor& actor) {
  send_after_a_first_task(actor);
  int windows = 0;
  actor.crash(take_a_task, [&] { return has_leased_cell(actor) && ++windows == 2; });
}

void leave_abandoned_task(Actor& actor) {
  send_after_a_first_task(actor);
  actor.take();
  actor.abandon_tasks();
  actor.drop_all();
}

TEST(SlowTaskSteps, TakeAndFinish) {
  explore({.arrange = send_after_a_first_task, .act = take_and_finish, .rival = compete_for_tasks});
}

TEST(SlowTaskSteps, TakeSpilledAndAbandon) {
  explore({.arrange =
               [](Actor& survivor) {
                 survivor.send();
                 take_and_finish(survivor);
                 survivor.make(64, 2);
                 survivor.send(spilling_payload);
                 survivor.drop_all();
               },
           .act =
               [](Actor& victim) {
                 victim.take();
                 victim.abandon_tasks();
               },
           .rival = compete_for_tasks});
}

TEST(SlowTaskSteps, TakeThatMakesTheTable) {
  explore({.arrange = send_a_task, .act = take_a_task, .rival = take_and_finish});
}

TEST(SlowTaskSteps, TakeWhileTheStreamEnds) {
  explore({.arrange =
               [](Actor& survivor) {
                 send_after_a_first_task(survivor);
                 survivor.queue().end().close();
               },
           .act = take_a_task,
           .rival = [](Actor& survivor) { survivor.look_for_end(); }});
}

TEST(SlowTaskSteps, TakeADeadTakersTask) {
  explore({.arrange = leave_dead_taker, .act = take_and_finish, .rival = compete_for_tasks});
}

TEST(SlowTaskSteps, SendIntoADeadTakersCell) {
  explore({.queue = {.capacity = 1},
           .arrange = leave_dead_taker,
           .act = [](Actor& victim) { victim.send(); },
           .rival = compete_for_tasks,
           .confirm =
               [](Actor& survivor) {
                 require(survivor.queue().size() == 2, "the sender did not repair the cell");
               }});
}

TEST(SlowTaskSteps, ReceiveATaskThatCameBack) {
  explore({.arrange = leave_abandoned_task,
           .act = [](Actor& victim) { victim.receive(); },
           .rival = compete_for_tasks});
}

TEST(SlowTaskSteps, TakeADeadSendersPlace) {
  const Script restart = [](Actor& actor) {
    try {
      actor.send();
    } catch (const LimitError&) {
      return;  // The other member has the place.
    }
  };
  explore({.queue = {.capacity = 3, .senders = 1, .restart_timeout = Timeout::max()},
           .arrange = [](Actor& survivor) { survivor.reopen_queue(); },
           .act = restart,
           .rival =
               [&restart](Actor& survivor) {
                 restart(survivor);
                 require(!survivor.queue().ended(), "the stream did not wait for a restart");
               }});
}

}  // namespace
}  // namespace tensorlease::test
