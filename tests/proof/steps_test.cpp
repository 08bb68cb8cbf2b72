// SPDX-License-Identifier: Apache-2.0
// Tests each operation of storages, queues and tickets, with its member killed or stopped at every
// step.
#include <gtest/gtest.h>

#include "memory/retention.hpp"
#include "proof/audit.hpp"
#include "proof/explore.hpp"

namespace tensorlease::test {
namespace {

using detail::chunk_size;
using detail::idle_ticks;
using detail::Journal;

void make_one(Actor& actor) { actor.make(); }
void receive_one(Actor& actor) { actor.receive(); }
void redeem_one(Actor& actor) { actor.redeem(); }
void send_held(Actor& actor) { actor.send(); }
void trim(Actor& actor) { actor.member().trim(); }

void send_new(Actor& actor) {
  actor.make();
  actor.send();
  actor.drop_all();
}

// Competes for the queue's cells from both ends, for a whole lap, and then for memory.
void use_everything(Actor& actor) {
  actor.receive();
  for (int round = 0; round < 3; ++round) actor.send();
  actor.receive();
  actor.redeem();
  trim(actor);
  actor.make();
}

void collect_and_allocate(Actor& actor) {
  actor.drop_all();
  trim(actor);
  actor.make(64, 2);
}

// Leaves a tensor in the producer's limbo, held only by a ticket in the third of its words.
void leave_hold_in_third_word(Actor& actor) {
  actor.make();
  actor.issue();
  actor.issue();
  actor.redeem();
  actor.drop_all();
}

// Moves the hold of `leave_hold_in_third_word` to the second word, with no moment at which the
// tensor is unheld.
void move_hold_to_second_word(Actor& actor) {
  actor.redeem();
  actor.issue();
  actor.issue();
  actor.redeem();
  actor.drop_all();
}

std::uint32_t journal_length(const Actor& actor) {
  return actor.member().region().header->journal.length.load();
}

void leave_dead_sender(Actor& actor) {
  actor.make(64, 2);
  actor.crash(send_held, [&actor] { return has_message_hold(actor.member().region()); });
  actor.drop_all();
}

void leave_dead_receiver(Actor& actor) {
  actor.make();
  send_new(actor);
  // The first window is before the cell is claimed, and the second is inside it.
  int windows = 0;
  actor.crash(receive_one, [&windows] { return ++windows == 2; });
}

TEST(Recovery, ADeadReceiverDoesNotMakeAnUnboundedQueueGrow) {
  Actor actor(chunk_size, {.capacity = Queue::unbounded});
  leave_dead_receiver(actor);
  for (int round = 0; round < 100; ++round) ASSERT_TRUE(actor.send() && actor.receive());
  const detail::Ring only_queue(actor.member().region(), 1);
  EXPECT_EQ(only_queue.body().levels[1].offset.load(), 0U);
}

TEST(SlowSteps, Recycle) {
  explore({.prepare = send_new,
           .arrange =
               [](Actor& survivor) {
                 survivor.receive();
                 survivor.drop_all();
               },
           .act = make_one,
           .rival = collect_and_allocate});
}

TEST(SlowSteps, RecycleWhileAHoldMovesBehindTheScan) {
  explore(
      {.prepare = leave_hold_in_third_word, .act = make_one, .rival = move_hold_to_second_word});
}

TEST(SlowSteps, RecycleWhileAStaleWordIsTakenOver) {
  explore({.prepare =
               [](Actor& victim) {
                 victim.make();
                 victim.issue_in_own_scope();
                 victim.issue();
                 victim.close_extras();
                 victim.drop_all();
               },
           .act = make_one,
           .rival = move_hold_to_second_word});
}

TEST(SlowSteps, AllocateWithSplitsAndGrowth) {
  explore({.chunks = 2,
           .act = [](Actor& victim) { victim.make(chunk_size); },
           .rival =
               [](Actor& survivor) {
                 survivor.make(chunk_size / 2);
                 collect_and_allocate(survivor);
               }});
}

// The large storage fits only once the small ones' pool has given up the free end of its arena.
TEST(SlowSteps, AllocateAcrossPools) {
  explore({.arrange = [](Actor& survivor) { survivor.make(chunk_size / 64); },
           .act = [](Actor& victim) { victim.make(chunk_size - chunk_size / 16); },
           .rival =
               [](Actor& survivor) {
                 trim(survivor);
                 survivor.make(64, 2);
               }});
}

TEST(SlowSteps, Release) {
  explore({.prepare =
               [](Actor& victim) {
                 victim.make(64, 2);
                 victim.send();
               },
           .act = [](Actor& victim) { victim.drop_all(); },
           .rival = use_everything});
}

TEST(SlowSteps, Send) {
  explore({.prepare = [](Actor& victim) { victim.make(64, 2); },
           .arrange = send_new,
           .act = send_held,
           .rival = use_everything});
}

TEST(SlowSteps, SendSpilled) {
  explore({.prepare = make_one,
           .act = [](Actor& victim) { victim.send(spilling_payload); },
           .rival = use_everything});
}

TEST(SlowSteps, SendWithOverflowingHolds) {
  explore({.prepare =
               [](Actor& victim) {
                 victim.make();
                 for (int ticket = 0; ticket < 5; ++ticket) victim.issue();
               },
           .act = send_held,
           .rival =
               [](Actor& survivor) {
                 survivor.redeem();
                 survivor.issue();
                 use_everything(survivor);
               }});
}

TEST(SlowSteps, SendThatGrowsAnUnboundedQueue) {
  explore({.queue = {.capacity = Queue::unbounded},
           .prepare = make_one,
           .arrange =
               [](Actor& survivor) {
                 for (int message = 0; message < 31; ++message) survivor.send();
               },
           .act = send_held,
           .rival =
               [](Actor& survivor) {
                 survivor.send();
                 survivor.receive_all();
               }});
}

TEST(SlowSteps, SendWhileTheQueueIsClosed) {
  explore({.prepare = make_one, .act = send_held, .rival = [](Actor& survivor) {
             survivor.queue().end().close();
             survivor.look_for_end();
           }});
}

TEST(SlowSteps, SendAsTheLastDeclaredSender) {
  explore({.queue = {.capacity = 3, .senders = 2},
           .prepare = make_one,
           .arrange = [](Actor& survivor) { survivor.queue().end().finish_sending(); },
           .act =
               [](Actor& victim) {
                 victim.send();
                 victim.queue().end().finish_sending();
               },
           .rival = [](Actor& survivor) { survivor.look_for_end(); }});
}

TEST(SlowSteps, SendWhileABellIsArmed) {
  const Script arm = [](Actor& survivor) { survivor.arm_bell(); };
  explore({.arrange = arm, .act = send_held, .rival = arm});
}

TEST(SlowSteps, Receive) {
  explore({.arrange =
               [](Actor& survivor) {
                 survivor.make();
                 send_new(survivor);
                 send_new(survivor);
               },
           .act = receive_one,
           .rival = use_everything});
}

TEST(SlowSteps, ReceiveSpilled) {
  explore({.arrange =
               [](Actor& survivor) {
                 survivor.make(64, 2);
                 survivor.send(spilling_payload);
                 survivor.drop_all();
               },
           .act = receive_one,
           .rival = use_everything});
}

TEST(SlowSteps, IssueATicket) {
  explore({.prepare = make_one,
           .act =
               [](Actor& victim) {
                 victim.issue();
                 victim.drop_all();
               },
           .rival = use_everything});
}

TEST(SlowSteps, RedeemAgainstAnotherRedeemer) {
  explore({.arrange = leave_hold_in_third_word, .act = redeem_one, .rival = [](Actor& survivor) {
             survivor.redeem();
             collect_and_allocate(survivor);
           }});
}

TEST(SlowSteps, RedeemWhileTheScopeEnds) {
  explore({.arrange =
               [](Actor& survivor) {
                 survivor.make();
                 survivor.issue_in_own_scope();
               },
           .act = redeem_one,
           .rival =
               [](Actor& survivor) {
                 survivor.close_extras();
                 collect_and_allocate(survivor);
               }});
}

TEST(SlowSteps, JoinAndLeave) {
  explore({.act =
               [](Actor& victim) {
                 victim.join_again();
                 victim.leave_again();
               },
           .rival =
               [](Actor& survivor) {
                 leave_dead_sender(survivor);
                 use_everything(survivor);
               }});
}

TEST(SlowSteps, ForkWhileHolding) {
  explore({.prepare = [](Actor& victim) { victim.make(64, 2); },
           .act =
               [](Actor& victim) {
                 victim.fork_checking_child();
                 victim.drop_all();
               },
           .rival = collect_and_allocate});
}

TEST(SlowSteps, CreateAQueue) {
  const Script create = [](Actor& actor) { actor.open_permanent_queue(); };
  explore({.act = create, .rival = create});
}

TEST(SlowSteps, RemoveAQueue) {
  const Script create = [](Actor& actor) { actor.open_permanent_queue(); };
  explore({.arrange = create,
           .act = [](Actor& victim) { victim.remove_permanent_queue(); },
           .rival = create});
}

TEST(SlowSteps, EndAQueueThatHasAMessage) {
  const Script fill = [](Actor& actor) {
    actor.make();
    actor.fill_side_queue();
    actor.drop_all();
  };
  explore({.prepare = fill, .act = [](Actor& victim) { victim.close_extras(); }, .rival = fill});
}

TEST(SlowSteps, CreateAndEndAScope) {
  explore({.prepare = make_one,
           .arrange = make_one,
           .act =
               [](Actor& victim) {
                 victim.issue_in_own_scope();
                 victim.close_extras();
               },
           .rival =
               [](Actor& survivor) {
                 survivor.redeem();
                 survivor.issue_in_own_scope();
               }});
}

TEST(SlowSteps, CollectAndTrim) {
  explore({.chunks = 2,
           .arrange =
               [](Actor& survivor) {
                 survivor.make(chunk_size);
                 for (int ticket = 0; ticket < 6; ++ticket) survivor.issue();
                 while (survivor.redeem()) {
                 }
                 survivor.drop_all();
               },
           .act = trim,
           .rival = [](Actor& survivor) { survivor.make(chunk_size); }});
}

TEST(SlowSteps, Reserve) {
  explore({.chunks = 2,
           .act = [](Actor& victim) { victim.member().reserve(chunk_size); },
           .rival =
               [](Actor& survivor) {
                 survivor.make(chunk_size / 2);
                 survivor.make(chunk_size / 4);
                 trim(survivor);
               }});
}

// The chunk has been wanted again once, and is now one sweep away from going back after all.
TEST(SlowSteps, GiveBackAChunkThatWasKept) {
  const Script leave_idle = [](Actor& actor) {
    actor.make(chunk_size);
    actor.drop_all();
    const detail::Region& region = actor.member().region();
    const detail::Chunk& chunk = region.chunks.front();
    const std::uint32_t kept = std::max(region.header->retention.keep_ticks.load(), idle_ticks);
    // The first sweeps free the storage.
    for (std::uint32_t tick = 0; tick <= idle_ticks; ++tick) actor.member().sweep();
    while (region.header->tick.load() - chunk.freed_at + 1 < kept) actor.member().sweep();
  };
  explore({.chunks = 2,
           .prepare =
               [&leave_idle](Actor& victim) {
                 leave_idle(victim);
                 victim.member().sweep();
                 leave_idle(victim);
                 const detail::Retention& retention = victim.member().region().header->retention;
                 require(retention.wanted_chunks.load() == 1, "no chunk is kept");
               },
           .act = [](Actor& victim) { victim.member().sweep(); },
           .rival = [](Actor& survivor) { survivor.make(chunk_size); }});
}

TEST(SlowSteps, PinAChunk) {
  const Script pin = [](Actor& actor) { actor.pin_first_chunk(); };
  explore({.act = pin, .rival = [&pin](Actor& survivor) {
             pin(survivor);
             trim(survivor);
           }});
}

TEST(SlowSteps, RollBackADeadMembersJournal) {
  explore({.arrange =
               [](Actor& survivor) {
                 survivor.crash([](Actor& actor) { actor.make(8192); },
                                [&survivor] { return journal_length(survivor) != 0; });
               },
           .act = [](Actor& victim) { victim.remove_permanent_queue(); },
           .rival = make_one});
}

TEST(SlowSteps, FinishADeadMembersCommit) {
  explore({.arrange =
               [](Actor& survivor) {
                 survivor.make();
                 survivor.crash(
                     [](Actor& actor) {
                       actor.fill_side_queue();
                       actor.close_extras();
                     },
                     [&survivor] { return journal_length(survivor) == Journal::committed; });
               },
           .act = [](Actor& victim) { victim.remove_permanent_queue(); },
           .rival = [](Actor& survivor) { survivor.fill_side_queue(); }});
}

TEST(SlowSteps, RepairADeadSendersCell) {
  explore({.arrange = leave_dead_sender, .act = receive_one, .rival = [](Actor& survivor) {
             // The child takes the dead member's id, once that has been reaped.
             survivor.make();
             use_everything(survivor);
             survivor.fork_checking_child();
             survivor.drop_all();
           }});
}

// The queue has more cells than the domain has slots, and a later send has passed the dead cell.
TEST(SlowSteps, SweepUpInALargeQueue) {
  explore({.queue = {.capacity = 256},
           .arrange =
               [](Actor& survivor) {
                 send_new(survivor);
                 leave_dead_sender(survivor);
                 send_new(survivor);
               },
           .act = [](Actor& victim) { victim.member().sweep(); },
           .rival =
               [](Actor& survivor) {
                 survivor.send();
                 survivor.member().sweep();
                 survivor.member().sweep();
               }});
}

TEST(SlowSteps, SweepUpAfterADeadReceiver) {
  explore({.arrange = leave_dead_receiver,
           .act = [](Actor& victim) { victim.member().sweep(); },
           .rival = use_everything});
}

}  // namespace
}  // namespace tensorlease::test
