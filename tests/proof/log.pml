// SPDX-License-Identifier: Apache-2.0
// A model of a topic or a catalog entry, after ipc/src/topic/log.cpp, topic_state.cpp and
// subscriber.cpp. Each access to shared memory is one step. A member may stop for good after any
// write, and die later. Inlines have the names of the functions that they model. Calls do not wait,
// since a call that waits only repeats these steps.
//
// A reader gets the message that was appended under its number, and holds the storage before the
// storage can be reused. A subscriber that is waited for misses no message, and no reader finds
// nothing while a message is there for it. No message is appended after the end of the stream was
// seen. Once all calls have returned, and after a sweep, the log keeps only what can still be read.
// In the end the log still works.

#define MEMBERS 3
#define SURVIVOR MEMBERS
#define MESSAGES (2 * MEMBERS + 2)  // Each member has two and the survivor one; 0 is none.
#define CURSORS 2

// A member's script is a number, whose digits from the lowest up are its calls.
#define SEND 1
#define CLEAR 2
#define REPAIR 3
#define CLOSE 4
#define REAP 5
#define EVICT 6
#define SUBSCRIBE 7
#define TAKE 8
#define LEAVE 9
#define call (script % 10)
#define calls(a, b, c) ((a) + 10 * (b) + 100 * (c))

// The writer's word and a subscriber slot's are 0, or name a member.
#define word_of(member) ((member) + 1)
#define is_dead(word) ((word) != 0 && dead[(word) - 1])
#define is_present(word) ((word) != 0 && !reaped[(word) - 1])

// These variables model the domain's file.
bool latest, closed;
byte cells, head, tail, writer;
byte encoded_messages[2];
// This is the hold on each message's storage: 0, or one more than a number in the log.
byte holds[MESSAGES];
byte owners[CURSORS], cursors[CURSORS];
bool reaped[MEMBERS + 1];
// This variable models the kernel.
bool dead[MEMBERS + 1];
// These variables are the ledger, which records what happened so that assertions can check it.
byte appended[MESSAGES];  // This is indexed by a message's number in the log.
byte running = MEMBERS;
bool ended, cleared;

#define is_held(m) (holds[m] > head)
#define waits_for_head(s) (is_present(owners[s]) && cursors[s] <= head)
#define keeps_only_what_can_be_read \
  (head == tail || (latest -> head + 1 == tail : waits_for_head(0) || waits_for_head(1)))

inline forget() {
  seen = 0; lowest = 0; first = 0; index = 0; number = 0; encoded = 0;
  is_due = false; in_time = false
}

// Ends a step that writes. A death anywhere else leaves the same state as a death after such a
// step.
inline may_die() {
  if
  :: me != SURVIVOR -> forget(); script = 0; message = 0; subscriber = 0; goto stop
  :: true
  fi
}

inline raise_head(to) { head = (head < to -> to : head); may_die() }

// `lowest` is 0 once there is nothing to release.
inline release() {
  lowest = tail;
  atomic { first = head; lowest = (lowest > first -> lowest : 0) };
  do
  :: atomic { lowest == 0 -> first = 0; index = 0; break }
  :: atomic { lowest != 0 && latest -> raise_head(lowest - 1); lowest = 0 }
  :: atomic { lowest != 0 && !latest && index == CURSORS -> raise_head(lowest); lowest = 0 }
  :: atomic { lowest != 0 && !latest && index < CURSORS && !is_present(owners[index]) -> index++ }
  :: lowest != 0 && !latest && index < CURSORS && is_present(owners[index]) ->
     atomic {
       lowest = (cursors[index] < lowest -> cursors[index] : lowest);
       lowest = (lowest > first -> lowest : 0);
       index++
     }
  od
}

// Takes over the writer word of the dead member in `seen`.
inline take_over() {
  if
  :: atomic { !is_dead(seen) || writer != seen -> goto next_call }
  :: atomic { is_dead(seen) && writer == seen -> writer = word_of(me); seen = 0; may_die() };
     atomic {
       for (index : 1 .. MESSAGES - 1) {
         holds[index] = (holds[index] == tail + 1 -> 0 : holds[index])
       };
       index = 0;
       may_die()
     }
  fi
}

// Only the writer changes the tail, so the tail need not be remembered here.
#define fits (tail < head + cells)

inline append() {
  atomic { holds[message] = tail + 1; may_die() };
  atomic { encoded_messages[tail % cells] = message; may_die() };
  atomic { assert(!ended); appended[tail] = message; tail++; may_die() }
}

// The caller has the writer word. The earlier check for room decides nothing, and is left out.
inline send() {
  if
  :: call == SEND && closed
  :: call == SEND && !closed ->
     if
     :: fits -> append()
     :: !fits ->
        release();
        if
        :: fits -> append()
        :: atomic { !fits -> assert(!latest && me != SURVIVOR) }
        fi
     fi
  fi
}

// This reaps nobody, as if every dead member were in quarantine.
inline evict_dead_subscribers() {
  atomic { call == EVICT -> owners[0] = (is_dead(owners[0]) -> 0 : owners[0]); may_die() };
  atomic { owners[1] = (is_dead(owners[1]) -> 0 : owners[1]); may_die() }
}

inline claim_subscriber_slot() {
  atomic {
    call == SUBSCRIBE ->
    subscriber = is_present(owners[0]); owners[subscriber] = word_of(me); may_die()
  };
  seen = (latest -> 0 : tail);
  atomic { cursors[subscriber] = seen; seen = 0; may_die() }
}

// `is_due` belongs to the ledger, and says that there was a message to read when the call began.
inline next() {
  atomic {
    call == TAKE ->
    number = (latest && cursors[subscriber] < head -> head : cursors[subscriber]);
    is_due = cursors[subscriber] < tail
  };
  if
  :: atomic { number >= tail -> assert((!is_due || cleared) && me != SURVIVOR); goto next_call }
  :: atomic { number < tail -> number = (latest -> tail - 1 : number); is_due = false }
  fi
}

inline start_again() { assert(latest); number = 0; encoded = 0; in_time = false; goto again }

inline copy_message() {
  encoded = encoded_messages[number % cells];
  if
  :: atomic { number < head -> start_again() }
  :: atomic { number >= head -> assert(encoded == appended[number]) }
  fi;
  in_time = is_held(encoded);  // The reader adds its hold here.
  if
  :: atomic { number < head -> start_again() }
  :: atomic { number >= head -> assert(in_time && (me != SURVIVOR || encoded == message - 1)) }
  fi
}

// Every call that changes the log ends by releasing. Sharing that code keeps the verifier small.
proctype Member(byte me; int script) {
  byte message = 2 * me + 1;
  byte seen, lowest, first, index, subscriber, number, encoded;
  bool is_due, in_time;
again:
  if
  :: atomic {
       call == 0 ->
       running--;
       assert(running != 0 || keeps_only_what_can_be_read);
       message = 0;
       subscriber = 0;
       goto stop
     }
  :: atomic { call == CLOSE -> closed = true; goto next_call }
  :: atomic { call == REPAIR && writer == 0 -> ended = closed; goto next_call }
  :: if
     :: atomic { (call == SEND || call == CLEAR) && writer == 0 -> writer = word_of(me); may_die() }
     :: atomic { call != 0 && call <= REPAIR && writer != 0 -> seen = writer }; take_over()
     fi;
     if
     :: send()
     :: atomic { call == CLEAR -> cleared = true; raise_head(tail) }
     :: call == REPAIR
     fi;
     atomic {
       assert(writer == word_of(me));
       writer = 0;
       ended = ended || (call == REPAIR && closed);
       may_die()
     }
  :: atomic { call == REAP -> reaped[0] = dead[0]; reaped[1] = dead[1]; reaped[2] = dead[2] }
  :: evict_dead_subscribers()
  :: claim_subscriber_slot()
  :: next();
     copy_message();
     atomic { cursors[subscriber] = number + 1; forget(); may_die() }
  :: atomic { call == LEAVE -> owners[subscriber] = 0; subscriber = 0; may_die() }
  fi;
  release();
next_call:
  atomic { message = message + (call == SEND); script = script / 10; forget(); goto again };
stop:
  dead[me] = me != SURVIVOR
}

// A size of 0 means that the log keeps only the latest message.
#define scenario(size, a, b, c) \
  latest = size == 0; cells = (latest -> 2 : size); \
  run Member(0, a); run Member(1, b); run Member(2, c)

init {
  byte each;
  atomic {
    if
    :: scenario(1, calls(SEND, SEND, 0), calls(SUBSCRIBE, TAKE, TAKE), 0)
    :: scenario(1, SEND, calls(SUBSCRIBE, TAKE, 0), calls(REAP, REPAIR, 0))
    :: scenario(1, SEND, calls(SUBSCRIBE, TAKE, 0), calls(SUBSCRIBE, LEAVE, 0))
    :: scenario(2, SEND, SEND, calls(SUBSCRIBE, TAKE, 0))
    :: scenario(2, SEND, SEND, calls(CLOSE, REPAIR, 0))
    :: scenario(1, SEND, SUBSCRIBE, calls(EVICT, SEND, 0))
    :: scenario(0, calls(SEND, SEND, 0), SEND, calls(SUBSCRIBE, TAKE, 0))
    :: scenario(0, calls(SEND, SEND, 0), CLEAR, calls(SUBSCRIBE, TAKE, 0))
    fi
  };

  // All members have died by now, some only after they were done. The survivor may sweep first.
  timeout;
  if
  :: atomic { running = 1; run Member(SURVIVOR, calls(REAP, REPAIR, 0)) };
     timeout;
     atomic {
       assert(writer == 0);
       for (each : 1 .. MESSAGES - 1) {
         assert(!is_held(each) || appended[holds[each] - 1] == each)
       };
       each = 0
     }
  :: skip
  fi;
  atomic {
    closed = false;
    ended = false;
    running = 1;
    run Member(SURVIVOR, EVICT + 10 * calls(SUBSCRIBE, SEND, TAKE))
  };
  timeout;
  atomic { for (each : 1 .. MESSAGES - 2) { assert(!is_held(each)) } }
}
