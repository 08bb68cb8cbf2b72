// SPDX-License-Identifier: Apache-2.0
// A model of a queue's tasks, after ipc/src/queue/task_table.cpp and queue_tasks.cpp. Each access to
// shared memory is one step, and members may die between any two steps. The ring, which ring.pml
// covers, is one cell that gets its next message as soon as it is empty.
//
// A task has one live taker at a time, keeps its hold, and is taken at most MAX_ATTEMPTS times. In
// the end it has been finished once, or else reported, and no record is in use. No task is handed
// out after the end of the stream was seen.

#define MEMBERS 3
#define SURVIVOR MEMBERS
#define NOBODY 4
#define RECORDS 2
#define MAX_ATTEMPTS 2

#define FREE 0
#define RESERVED 1
#define RUNNING 2
#define RETURNING 3
#define WAITING 4
#define RELEASING 5
#define make_word(state, attempts, member) ((attempts) * 32 + (member) * 8 + (state))
#define state_of(w) ((w) % 8)
#define member_of(w) ((w) / 8 % 4)
#define attempts_of(w) ((w) / 32)

// The cell and the holds name record 0 or 1, or have one of these values.
#define IN_CELL 2
#define NONE 3

mtype = { finisher, quitter, repairer, watcher };

// These variables model the domain's file. The cell has message `lap`, until the messages run out.
byte messages, lap;
byte cell = IN_CELL;
byte holds[2] = IN_CELL;
byte words[RECORDS], positions[RECORDS], encoded_messages[RECORDS];
// This variable models the kernel.
bool dead[MEMBERS + 1];
// These variables are the ledger, which records what happened so that assertions can check it.
byte worker[2] = NOBODY;
byte attempts[2];
bool finished[2], reported[2], ended;

#define MESSAGE encoded_messages[index]
#define is_leased (cell == index && lap == positions[index])

inline free_cell() {
  atomic { assert(holds[lap] != IN_CELL); lap++; cell = (lap < messages -> IN_CELL : NONE) }
}

inline copy_from() {
  MESSAGE = lap;
  atomic { assert(holds[MESSAGE] == IN_CELL || holds[MESSAGE] == index); holds[MESSAGE] = index }
}

inline release_all() {
  atomic {
    holds[0] = (holds[0] == index -> NONE : holds[0]);
    holds[1] = (holds[1] == index -> NONE : holds[1])
  }
}

// The probe comes after `word` was read.
inline repair() {
  word = words[index];
  if
  :: atomic {
       state_of(word) != FREE && state_of(word) != WAITING && dead[member_of(word)] &&
       words[index] == word ->
       word = make_word((state_of(word) == RUNNING -> RETURNING : state_of(word)), attempts_of(word), me);
       words[index] = word
     };
     if
     :: state_of(word) != RETURNING && !is_leased -> release_all(); words[index] = FREE
     :: state_of(word) == RESERVED && is_leased ->
        copy_from();
        words[index] = make_word(RETURNING, 0, me);
        free_cell();
        words[index] = make_word(WAITING, 0, 0)
     :: state_of(word) == RETURNING ->
        if
        :: is_leased -> free_cell()
        :: else
        fi;
        words[index] = make_word(WAITING, attempts_of(word), 0)
     fi
  :: else
  fi
}

inline repair_all() {
  do
  :: index < RECORDS -> repair(); atomic { index++; word = 0 }
  :: else -> index = 0; break
  od
}

// Sets `word` to RUNNING or RETURNING if it has claimed the record `index` in that state.
inline claim_task() {
  if
  :: atomic { state_of(words[0]) == WAITING -> index = 0; word = make_word(RETURNING, attempts_of(words[0]), me); words[0] = word }
  :: atomic { state_of(words[1]) == WAITING -> index = 1; word = make_word(RETURNING, attempts_of(words[1]), me); words[1] = word }
  :: atomic { cell == IN_CELL -> position = lap };
     if
     :: atomic { words[0] == FREE -> index = 0; words[0] = make_word(RESERVED, 0, me) }
     :: atomic { words[0] != FREE && words[1] == FREE -> index = 1; words[1] = make_word(RESERVED, 0, me) }
     :: else -> index = NONE
     fi;
     if
     :: index != NONE ->
        positions[index] = position;
        if
        :: atomic { cell == IN_CELL && lap == position -> cell = index };
           copy_from();
           atomic { word = make_word(RUNNING, 1, me); words[index] = word };
           free_cell()
        :: else -> words[index] = FREE
        fi
     :: else
     fi
  :: else
  fi
}

inline take(finishes) {
  claim_task();
  if
  :: state_of(word) == RETURNING && attempts_of(word) >= MAX_ATTEMPTS ->
     atomic { assert(!finished[MESSAGE] && !ended); reported[MESSAGE] = true };
     words[index] = make_word(RELEASING, 0, me);
     atomic { assert(holds[MESSAGE] == index); holds[MESSAGE] = NONE };
     words[index] = FREE
  :: state_of(word) == RETURNING && attempts_of(word) < MAX_ATTEMPTS ->
     atomic { word = make_word(RUNNING, attempts_of(word) + 1, me); words[index] = word }
  :: else
  fi;
  if
  :: state_of(word) == RUNNING ->
     atomic {
       assert(holds[MESSAGE] == index && !finished[MESSAGE] && !reported[MESSAGE] && !ended);
       assert(worker[MESSAGE] == NOBODY || dead[worker[MESSAGE]]);
       assert(attempts_of(word) > attempts[MESSAGE] && attempts_of(word) <= MAX_ATTEMPTS);
       worker[MESSAGE] = me;
       attempts[MESSAGE] = attempts_of(word)
     };
     if
     :: finishes ->
        atomic { assert(words[index] == word); words[index] = make_word(RELEASING, 0, me); finished[MESSAGE] = true };
        atomic { assert(holds[MESSAGE] == index); holds[MESSAGE] = NONE };
        words[index] = FREE
     :: else ->
        atomic { assert(words[index] == word); worker[MESSAGE] = NOBODY; words[index] = make_word(WAITING, attempts_of(word), 0) }
     fi
  :: else
  fi;
  atomic { index = 0; word = 0; position = 0 }
}

// A receiver passes a leased cell, so the ring is drained once its last message is leased.
inline look_for_end() {
  if
  :: lap == messages || (lap == messages - 1 && cell != IN_CELL) ->
     if
     :: words[0] == FREE -> atomic { ended = ended || words[1] == FREE }
     :: else
     fi
  :: else
  fi
}

proctype Member(byte me; mtype role; byte rounds) {
  byte index, word, position;
  {
    do
    :: rounds > 0 ->
       if
       :: role == finisher || role == quitter -> take(role == finisher)
       :: role == repairer -> repair_all()
       :: role == watcher -> look_for_end()
       fi;
       rounds--
    :: else -> break
    od
  } unless { atomic { dead[me] -> index = 0; word = 0; position = 0; rounds = 0 } }
}

proctype Killer() {
end:
  do
  :: atomic { !dead[0] -> dead[0] = true }
  :: atomic { !dead[1] -> dead[1] = true }
  :: atomic { !dead[2] -> dead[2] = true }
  od
}

#define scenario(count, a, rounds_a, b, rounds_b, c, rounds_c) \
  messages = count; run Member(0, a, rounds_a); run Member(1, b, rounds_b); run Member(2, c, rounds_c)

init {
  byte me = SURVIVOR;
  byte index, word, position, round;
  atomic {
    run Killer();
    if
    :: scenario(2, finisher, 2, quitter, 1, repairer, 1)
    :: scenario(1, finisher, 1, repairer, 1, repairer, 1)
    :: scenario(1, quitter, 3, finisher, 1, repairer, 1)
    :: scenario(2, finisher, 1, quitter, 2, watcher, 1)
    fi
  };

  // All members have died by now, some only after they were done.
  timeout;
  atomic {
    repair_all();
    take(true);
    take(true);
    assert(lap == messages && words[0] == FREE && words[1] == FREE);
    for (round : 0 .. messages - 1) {
      assert(finished[round] != reported[round] && holds[round] == NONE)
    }
  }
}
