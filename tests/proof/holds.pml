// SPDX-License-Identifier: Apache-2.0
// A model of the holds on one storage, after core/src/holds/holds.cpp,
// core/src/members/membership.cpp, core/src/members/member.cpp and ipc/src/ticket/ticket.cpp. Each
// access to shared memory and each system call is one step, and any member may die between any two
// steps. Inlines have the names of the functions that they model.
//
// A storage is never reused early: no generation starts while a live member, a message or a valid
// ticket holds the storage, and nobody's word is taken away. A storage is never leaked: in the end
// every word is zero or stale.

#define WORDS 3
#define IDS 2

#define PRODUCER 0
#define CONSUMER 1
#define CHILD 2
#define NOBODY 3

// These are the hold words. A member's word has its id and epoch.
#define TICKET 1
#define MESSAGE 2
#define member_word(id, e) (16 * ((id) + 1) + (e))
#define is_member(w) ((w) >= 16)
#define is_stale(w) \
  (is_member(w) -> epoch[(w) / 16 - 1] != (w) % 16 : (w) == TICKET && scope_ended)

// These variables model the domain's file.
byte words[WORDS];
byte version, generation;
byte epoch[IDS];
bool scope_ended;
// These variables model the kernel.
byte lock_owner[IDS];  // This says who has the liveness lock on each id.
bool alive[3];
// These variables are what each member knows.
byte self[3];
byte own[3];  // This is the index of a member's word, plus 1, while it holds the storage.
// These variables track the holds that are in transit.
byte message;  // This is the index of the message's word, plus 1.
bool ticket_issued, ticket_unredeemed;

#define holds(p) (alive[p] && own[p] != 0)
#define has_its_word(p) (!holds(p) || words[own[p] - 1] == self[p] && !is_stale(self[p]))

inline check_words() {
  assert(has_its_word(PRODUCER) && has_its_word(CONSUMER) && has_its_word(CHILD));
  assert(message == 0 || words[message - 1] == MESSAGE)
}

// Leaves the word's index in `i`. Where the code would add an overflow block, the model gives up
// and leaves WORDS.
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

// Leaves `i` at WORDS if the storage is unheld.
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
inline send_or_issue() {
  add_hold(self[me]);
  atomic {
    if
    :: i < WORDS && message == 0 -> words[i] = MESSAGE; message = i + 1
    :: i < WORDS && !ticket_issued ->
       words[i] = TICKET; ticket_issued = true; ticket_unredeemed = true
    :: i < WORDS -> words[i] = 0  // The send failed.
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

// The child uses the consumer's id, so this waits until the consumer has been reaped, unless the
// consumer never joins.
inline claim_free_id(who) {
  epoch[1] % 2 == 0;
  if
  :: atomic { lock_owner[1] == NOBODY -> lock_owner[1] = me };
     atomic { epoch[1] = (epoch[1] + 1) | 1; self[who] = member_word(1, epoch[1]) }
  :: lock_owner[1] != NOBODY
  fi
}

inline before_fork_and_fork() {
  claim_free_id(CHILD);
  if
  :: self[CHILD] != 0 ->
     add_hold(self[CHILD]);
     atomic {
       if
       :: i < WORDS -> alive[CHILD] = true; own[CHILD] = i + 1; lock_owner[1] = CHILD; check_words()
       :: else -> unlock_and_reap(1)
       fi;
       i = 0
     }
  :: else
  fi
}

inline unlock_and_reap(id) {
  if
  :: lock_owner[id] == me -> lock_owner[id] = NOBODY; epoch[id] = epoch[id] + epoch[id] % 2
  :: else
  fi
}

// Until it is reaped, a dead member looks the same as a stopped member. So death and reaping are
// one step.
inline die() {
  unlock_and_reap(0); unlock_and_reap(1);
  own[me] = 0; self[me] = 0;
  alive[me] = false  // This comes last, because it ends the member's process at once.
}

#define SENDS 1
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
    :: own[me] != 0 && (plan & SENDS) -> send_or_issue()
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

proctype Killer() {
  byte me;
end:
  do
  :: atomic { alive[PRODUCER] -> me = PRODUCER; die(); me = 0 }
  :: atomic { alive[CONSUMER] -> me = CONSUMER; die(); me = 0 }
  :: atomic { alive[CHILD] -> me = CHILD; die(); me = 0 }
  :: atomic { !scope_ended && ticket_issued -> scope_ended = true }
  od
}

// Models the last step of reap_if_dead, by a member so slow that another member has reaped the
// consumer first, and the consumer's id may have been taken again.
proctype SlowReaper() {
end:
  atomic { epoch[1] > 1 -> epoch[1] = (epoch[1] == 1 -> 2 : epoch[1]); check_words() }
}

// Models try_retire. The check that `collect` makes first, without the lock, could only make this
// safer.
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
    lock_owner[0] = PRODUCER; lock_owner[1] = NOBODY; epoch[0] = 1;
    self[PRODUCER] = member_word(0, 1); words[0] = self[PRODUCER]; own[PRODUCER] = 1;
    alive[PRODUCER] = true; alive[CONSUMER] = true;
    run Killer();
    if
    :: run Member(PRODUCER, SENDS); run Member(CONSUMER, SENDS); run Collector()
    :: run Member(PRODUCER, SENDS | RECYCLES); run Member(CONSUMER, SENDS)
    :: run Member(PRODUCER, SENDS | RECYCLES); run Member(CONSUMER, 0); run Collector()
    :: run Member(PRODUCER, FORKS | RECYCLES); run Member(CHILD, SENDS); run Collector()
    :: run Member(PRODUCER, SENDS | FORKS); run Member(CONSUMER, 0); run Member(CHILD, 0);
       run SlowReaper()
    fi
  };
  // By now the scope has ended, and all have died and been reaped.
  timeout;
  atomic {
    for (i : 0 .. WORDS - 1) { assert(words[i] == 0 || is_stale(words[i]) || message == i + 1) }
  }
}
