// SPDX-License-Identifier: Apache-2.0
// A model of a bounded queue, after ipc/src/queue/ring.cpp and queue_state.cpp. Each access to
// shared memory is one step, and members may die between any two steps. Inlines have the names of
// the functions that they model. Calls do not wait, since a call that waits only repeats these
// steps.
//
// A message whose send returned arrives once, in its sender's order and with its hold, unless its
// receiver died with it. None arrives after the end of the stream was seen. In the end the queue
// still works, and no cell holds anything.

#define MEMBERS 3
#define SURVIVOR MEMBERS
// Each member and the survivor have two messages; 0 is no message.
#define MESSAGES (2 * MEMBERS + 3)

#define EMPTY 0
#define WRITING 1
#define FULL 2
#define READING 3
#define make_stamp(lap, state, member) ((lap) * 16 + (member) * 4 + (state))
#define lap_of(s) ((s) / 16)
#define state_of(s) ((s) % 4)
#define member_of(s) ((s) / 4 % 4)
#define is_busy(s) (state_of(s) == WRITING || state_of(s) == READING)

#define CELL (position % cells)
#define LAP (position / cells)

mtype = { claimed, none, busy, sender, receiver, closer, sweeper };

// These variables model the domain's file.
byte cells, head, tail;
byte stamps[2], encoded_messages[2];
byte holds[2];  // This is the message whose storage the cell's word holds.
bool closed;
// This variable models the kernel.
bool dead[MEMBERS + 1];
// These variables are the ledger, which records what happened so that assertions can check it.
bool sent[MESSAGES], taken[MESSAGES];
bool ended;

inline advance_past(end) {
  atomic { end = (end == position -> position + 1 : end); position = 0; stamp = 0 }
}

// The probe comes after `stamp` was read. This sets `outcome` if the stamp's member is alive.
inline repair() {
  if
  :: atomic { !dead[member_of(stamp)] -> outcome = busy }
  :: dead[member_of(stamp)] ->
     if
     :: atomic { stamps[CELL] == stamp -> stamps[CELL] = make_stamp(lap_of(stamp), READING, me) };
        holds[CELL] = 0;
        stamps[CELL] = make_stamp(lap_of(stamp) + 1, EMPTY, 0)
     :: stamps[CELL] != stamp
     fi
  fi
}

inline claim_to_write() {
  do
  :: atomic { outcome == 0 -> position = tail; stamp = 0 };
     atomic {
       stamp = stamps[CELL];
       if
       :: lap_of(stamp) < LAP && !is_busy(stamp) -> outcome = none
       :: else
       fi
     };
     if
     :: outcome != 0
     :: outcome == 0 && lap_of(stamp) < LAP -> repair()
     :: lap_of(stamp) >= LAP && stamp != make_stamp(LAP, EMPTY, 0) -> advance_past(tail)
     :: atomic {
          stamp == make_stamp(LAP, EMPTY, 0) ->
          if
          :: stamps[CELL] == stamp -> stamps[CELL] = make_stamp(LAP, WRITING, me); outcome = claimed
          :: else
          fi
        }
     fi
  :: else -> break
  od
}

inline find_message() {
  do
  :: atomic { outcome == 0 -> position = head; stamp = 0 };
     atomic {
       stamp = stamps[CELL];
       if
       :: stamp == make_stamp(LAP, FULL, 0) -> outcome = claimed
       :: stamp == make_stamp(LAP, EMPTY, 0) || lap_of(stamp) < LAP -> outcome = none
       :: else
       fi
     };
     if
     :: outcome != 0
     :: outcome == 0 && lap_of(stamp) == LAP && state_of(stamp) == WRITING -> repair()
     :: else -> advance_past(head)
     fi
  :: else -> break
  od
}

inline forget() { atomic { position = 0; stamp = 0; outcome = 0; encoded = 0 } }

inline send(message) {
  if
  :: closed
  :: !closed ->
     claim_to_write();
     if
     :: outcome != claimed
     :: outcome == claimed && closed -> stamps[CELL] = make_stamp(LAP + 1, EMPTY, 0)
     :: outcome == claimed && !closed ->
        atomic { assert(holds[CELL] == 0); holds[CELL] = message };
        encoded_messages[CELL] = message;
        // From here on the message must arrive, even if the sender dies before the send returns.
        atomic { stamps[CELL] = make_stamp(LAP, FULL, 0); sent[message] = true };
        advance_past(tail)
     fi
  fi;
  forget()
}

#define is_second(m) ((m) % 2 == 0)

inline receive() {
  do
  :: find_message();
     if
     :: outcome != claimed -> break
     :: atomic { outcome == claimed && stamps[CELL] != stamp -> outcome = 0 }
     :: atomic {
          outcome == claimed && stamps[CELL] == stamp ->
          stamps[CELL] = make_stamp(LAP, READING, me);
          encoded = encoded_messages[CELL];
          assert(sent[encoded] && !taken[encoded] && !ended);
          assert(!is_second(encoded) || taken[encoded - 1] || !sent[encoded - 1]);
          taken[encoded] = true
        };
        atomic { assert(encoded_messages[CELL] == encoded && holds[CELL] == encoded); holds[CELL] = 0 };
        stamps[CELL] = make_stamp(LAP + 1, EMPTY, 0);
        advance_past(head);
        break
     fi
  od
}

inline look_for_end() {
  if
  :: closed -> find_message(); atomic { ended = ended || outcome == none }
  :: else
  fi;
  forget()
}

// Models `repair_all` in a large queue, where it finds cells by their holds.
inline repair_cells_with_holds() {
  do
  :: atomic { position < cells && holds[CELL] == 0 -> position++ }
  :: position < cells && holds[CELL] != 0 ->
     stamp = stamps[CELL];
     if
     :: is_busy(stamp) -> repair()
     :: else
     fi;
     atomic { position++; stamp = 0; outcome = 0 }
  :: position >= cells -> break
  od;
  forget()
}

inline repair_all() {
  do
  :: atomic { position < cells -> stamp = stamps[CELL] };
     if
     :: is_busy(stamp) -> repair()
     :: else
     fi;
     atomic { position++; stamp = 0; outcome = 0 }
  :: else -> break
  od;
  forget()
}

proctype Member(byte me; mtype role; byte rounds) {
  byte position, stamp, encoded, round;
  mtype outcome;
  {
    do
    :: round < rounds ->
       if
       :: role == sender -> send(2 * me + 1 + round)
       :: role == receiver -> receive(); forget()
       :: role == closer -> closed = true; look_for_end()
       :: role == sweeper -> repair_all()
       :: role == sweeper -> repair_cells_with_holds()
       fi;
       round++
    :: else -> break
    od
  } unless { atomic { dead[me] -> forget() } };
  round = 0
}

proctype Killer() {
end:
  do
  :: atomic { !dead[0] -> dead[0] = true }
  :: atomic { !dead[1] -> dead[1] = true }
  :: atomic { !dead[2] -> dead[2] = true }
  od
}

#define scenario(size, a, rounds_a, b, rounds_b, c, rounds_c) \
  cells = size; run Member(0, a, rounds_a); run Member(1, b, rounds_b); run Member(2, c, rounds_c)

init {
  byte me = SURVIVOR;
  byte position, stamp, encoded, round;
  mtype outcome;
  atomic {
    run Killer();
    if
    :: scenario(2, sender, 2, sender, 1, receiver, 2)
    :: scenario(1, sender, 2, sender, 1, receiver, 2)
    :: scenario(2, sender, 2, receiver, 1, receiver, 2)
    :: scenario(1, sender, 2, receiver, 1, receiver, 2)
    :: scenario(2, sender, 2, receiver, 1, closer, 1)
    :: scenario(2, sender, 1, sender, 1, closer, 1)
    :: scenario(1, sender, 2, receiver, 1, sweeper, 1)
    fi
  };

  // All members have died by now, some only after they were done. The survivor may sweep first.
  timeout;
  atomic {
    if
    :: skip -> repair_all();
       for (round : 0 .. 1) {
         assert(!is_busy(stamps[round]) && (holds[round] == 0 || state_of(stamps[round]) == FULL))
       }
    :: skip -> repair_cells_with_holds();
       for (round : 0 .. 1) { assert(holds[round] == 0 || state_of(stamps[round]) == FULL) }
    :: skip
    fi;
    do
    :: receive();
       assert(outcome != busy);
       if
       :: outcome == none -> break
       :: else -> forget()
       fi
    od;
    forget();
    for (round : 1 .. MESSAGES - 1) { assert(sent[round] == taken[round]) };

    closed = false;
    ended = false;
    for (round : 2 * SURVIVOR + 1 .. MESSAGES - 1) {
      send(round);
      receive();
      forget();
      assert(taken[round])
    };
    assert(holds[0] == 0 && holds[1] == 0)
  }
}
