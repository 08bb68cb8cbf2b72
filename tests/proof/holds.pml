// SPDX-License-Identifier: Apache-2.0
// The holds on one storage, after core/src/holds.cpp, roster.cpp, member.cpp and
// ipc/src/ticket.cpp. Each access to shared memory and each system call is one step, and any member
// may die between any two. Inlines have the names of the functions that they model.
//
// Never early: no generation starts while a live member, a message or a valid ticket holds the
// storage, and nobody's word is taken away. Never leaked: in the end every word is zero or stale.

#define WORDS 3
#define IDS 2

#define PRODUCER 0
#define CONSUMER 1
#define CHILD 2
#define NOBODY 3

// Hold words. A member's has its id and epoch.
#define TICKET 1
#define MESSAGE 2
#define member_word(id, e) (16 * ((id) + 1) + (e))
#define is_member(w) ((w) >= 16)
#define is_stale(w) \
  (is_member(w) -> epoch[(w) / 16 - 1] != (w) % 16 : (w) == TICKET && scope_ended)

// The file.
byte words[WORDS];
byte version, generation;
byte epoch[IDS];
bool scope_ended;
// The kernel.
byte life[IDS];  // who has the lock on each id
bool alive[3];
// What each member knows.
byte self[3];
byte own[3];  // its word, plus 1, while it holds the storage
// In transit.
byte message;  // its word, plus 1
bool ticket_issued, ticket_unredeemed;

#define holds(p) (alive[p] && own[p] != 0)
#define has_its_word(p) (!holds(p) || words[own[p] - 1] == self[p] && !is_stale(self[p]))

inline check_words() {
  assert(has_its_word(PRODUCER) && has_its_word(CONSUMER) && has_its_word(CHILD));
  assert(message == 0 || words[message - 1] == MESSAGE)
}

// Leaves the word in `i`. Where the code would add an overflow block, the model gives up: WORDS.
inline add_hold(holder) {
  do
  :: atomic { i < WORDS -> seen = words[i] };
     if
     :: atomic { seen != 0 && !is_stale(seen) -> seen = 0; i++ }
     :: seen == 0 || is_stale(seen) ->
        if
        :: atomic { words[i] == seen -> words[i] = holder; seen = 0; check_words() };
           version++;
           break
        :: atomic { words[i] != seen -> seen = 0; i++ }
        fi
     fi
  :: i == WORDS -> break
  od
}

// Leaves `i` at WORDS if so.
inline is_unheld() {
  do
  :: atomic { i < WORDS && words[i] == 0 -> i++ }
  :: atomic { i < WORDS && words[i] != 0 -> seen = words[i] };
     if
     :: atomic { !is_stale(seen) -> seen = 0 }; break
     :: is_stale(seen) ->
        if
        :: atomic { words[i] == seen || words[i] == 0 -> words[i] = 0; seen = 0; i++; check_words() }
        :: atomic { words[i] != seen && words[i] != 0 -> seen = 0 }; break
        fi
     fi
  :: i == WORDS -> break
  od
}

inline read_state() { atomic { seen_version = version; seen_generation = generation } }
#define state_is_unchanged (version == seen_version && generation == seen_generation)

inline start_next_generation() {
  assert(!holds(PRODUCER) && !holds(CONSUMER) && !holds(CHILD));
  assert(message == 0 && (!ticket_unredeemed || scope_ended));
  version = 0;
  generation++
}

inline release() {
  atomic {
    check_words();
    if
    :: own[me] != 0 -> words[own[me] - 1] = 0; own[me] = 0
    :: else
    fi
  }
}

// Sends a message or issues a ticket. The cell that a message passes through is in ring.pml.
inline pass_on() {
  add_hold(self[me]);
  atomic {
    if
    :: i < WORDS && message == 0 -> words[i] = MESSAGE; message = i + 1
    :: i < WORDS && !ticket_issued ->
       words[i] = TICKET; ticket_issued = true; ticket_unredeemed = true
    :: i < WORDS -> words[i] = 0  // the send failed
    :: else
    fi;
    i = 0
  }
}

// Receives or redeems.
inline take() {
  if
  :: atomic { message != 0 -> own[me] = message; words[message - 1] = self[me]; message = 0 }
  :: ticket_issued && !scope_ended ->
     do
     :: atomic { i < WORDS && words[i] != TICKET -> i++ }
     :: atomic {
          i < WORDS && words[i] == TICKET ->
          words[i] = self[me]; own[me] = i + 1; ticket_unredeemed = false; i = 0
        };
        break
     :: atomic { i == WORDS -> i = 0 }; break
     od
  :: skip
  fi
}

inline try_recycle() {
  read_state();
  if
  :: seen_generation == 0 -> is_unheld()
  :: else
  fi;
  if
  :: atomic { i == WORDS && words[0] == 0 -> words[0] = self[me] };
     atomic {
       if
       :: state_is_unchanged -> start_next_generation(); own[me] = 1
       :: else
       fi
     };
     if
     :: own[me] == 0 -> words[0] = 0
     :: else
     fi
  :: i != WORDS || words[0] != 0
  fi;
  atomic { i = 0; seen = 0; seen_version = 0; seen_generation = 0 }
}

// The child's id is the consumer's, so this waits for that to be reaped, or for it never to join.
inline claim_free_id(who) {
  epoch[1] % 2 == 0;
  if
  :: atomic { life[1] == NOBODY -> life[1] = me };
     atomic { epoch[1] = (epoch[1] + 1) | 1; self[who] = member_word(1, epoch[1]) }
  :: life[1] != NOBODY
  fi
}

inline before_fork_and_fork() {
  claim_free_id(CHILD);
  if
  :: self[CHILD] != 0 ->
     add_hold(self[CHILD]);
     atomic {
       if
       :: i < WORDS -> alive[CHILD] = true; own[CHILD] = i + 1; life[1] = CHILD; check_words()
       :: else -> unlock_and_reap(1)
       fi;
       i = 0
     }
  :: else
  fi
}

inline unlock_and_reap(id) {
  if
  :: life[id] == me -> life[id] = NOBODY; epoch[id] = epoch[id] + epoch[id] % 2
  :: else
  fi
}

// Until it is reaped, a dead member looks the same as a stopped one. So the two are one step.
inline die() {
  unlock_and_reap(0); unlock_and_reap(1);
  own[me] = 0; self[me] = 0;
  alive[me] = false  // last, because it ends the member's process at once
}

#define PASSES_ON 1
#define FORKS 2
#define RECYCLES 4

proctype Member(byte me; byte plan) {
  byte i, seen, seen_version, seen_generation;
end:
  me != CHILD || alive[me];
  {
    if
    :: me == CONSUMER -> claim_free_id(CONSUMER); self[me] != 0; take()
    :: else
    fi;
    if
    :: own[me] != 0 && (plan & PASSES_ON) -> pass_on()
    :: else
    fi;
    if
    :: plan & FORKS -> before_fork_and_fork()
    :: else
    fi;
    release();
    if
    :: plan & RECYCLES -> try_recycle(); release()
    :: else
    fi;
    atomic {
      assert(words[0] != self[me] && words[1] != self[me] && words[2] != self[me]);
      die()
    }
  } unless { atomic { !alive[me] -> i = 0; seen = 0; seen_version = 0; seen_generation = 0 } }
}

proctype Fate() {
  byte me;
end:
  do
  :: atomic { alive[PRODUCER] -> me = PRODUCER; die(); me = 0 }
  :: atomic { alive[CONSUMER] -> me = CONSUMER; die(); me = 0 }
  :: atomic { alive[CHILD] -> me = CHILD; die(); me = 0 }
  :: atomic { !scope_ended && ticket_issued -> scope_ended = true }
  od
}

// The last step of reap_if_dead, by a member so slow that another has reaped the consumer first,
// and its id may have been taken again.
proctype SlowReaper() {
end:
  atomic { epoch[1] > 1 -> epoch[1] = (epoch[1] == 1 -> 2 : epoch[1]); check_words() }
}

// try_retire. The look that `collect` takes first, without the lock, could only make it safer.
proctype Collector() {
  byte i, seen, seen_version, seen_generation;
  read_state();
  is_unheld();
  atomic {
    if
    :: i == WORDS && state_is_unchanged -> start_next_generation()
    :: else
    fi;
    i = 0; seen = 0; seen_version = 0; seen_generation = 0
  }
}

init {
  byte i;
  atomic {
    life[0] = PRODUCER; life[1] = NOBODY; epoch[0] = 1;
    self[PRODUCER] = member_word(0, 1); words[0] = self[PRODUCER]; own[PRODUCER] = 1;
    alive[PRODUCER] = true; alive[CONSUMER] = true;
    run Fate();
    if
    :: run Member(PRODUCER, PASSES_ON); run Member(CONSUMER, PASSES_ON); run Collector()
    :: run Member(PRODUCER, PASSES_ON | RECYCLES); run Member(CONSUMER, PASSES_ON)
    :: run Member(PRODUCER, PASSES_ON | RECYCLES); run Member(CONSUMER, 0); run Collector()
    :: run Member(PRODUCER, FORKS | RECYCLES); run Member(CHILD, PASSES_ON); run Collector()
    :: run Member(PRODUCER, PASSES_ON | FORKS); run Member(CONSUMER, 0); run Member(CHILD, 0);
       run SlowReaper()
    fi
  };
  // By now the scope has ended, and all have died and been reaped.
  timeout;
  atomic {
    for (i : 0 .. WORDS - 1) { assert(words[i] == 0 || is_stale(words[i]) || message == i + 1) }
  }
}
