// SPDX-License-Identifier: Apache-2.0
// A model of a cache, after ipc/src/cache/. Each access that another member could notice is one
// step. A member may stop for good after any write, and die later. Inlines have the names of the
// functions that they model. A change in the journal takes effect with its commit.
//
// A reader gets a value that its key had during the call, whole and held before its storage can be
// reused. It misses only a key that was absent at some moment of the call. It starts again only
// after a writer has made progress, so a stopped writer cannot delay it. No two live members
// compute one key, nobody claims a key that has a value, and no computed value replaces another. In
// the end the table, the free lists, the count and the holds agree, every key can be computed, and
// removing every key frees all.

#define MEMBERS 3
#define SURVIVOR MEMBERS
#define KEYS 2
#define ENTRIES 4   // Entry 0 is none. An entry has the cells with its number.
#define STORAGES 8  // Storage 0 is none.
#define LEVELS 3
#define CLAIMS 2

// A member's script is a number, whose hexadecimal digits from the lowest up are its calls. The
// first four calls are for key 0, and adding 1 makes them calls for key 1.
#define PUT 1
#define REMOVE 3
#define GET 5
#define COMPUTE 7
#define GROW 9
#define REPAIR 10
#define call (script % 16)
#define key ((call + 1) % 2)
#define is(verb) (call - key == verb)
#define calls(a, b) ((a) + 16 * (b))

// A word is 0, or names a member, or is the serial of an entry.
#define word_of(member) ((member) + 1)
#define FIRST_SERIAL (MEMBERS + 2)
#define is_dead(word) ((word) != 0 && (word) < FIRST_SERIAL && dead[(word) - 1])

// All links are in one array, so that an index can name any of them. Level 0 has one bucket, and
// later levels have one for each key. All buckets are in one stripe.
#define next(entry, at) (2 * (entry) + (at) % 2)
#define bucket(k, at) (2 * ENTRIES + (at == 0 -> 0 : 2 * (at) - 1 + (k)))
#define LINKS (2 * ENTRIES + 2 * LEVELS - 1)

// These variables model the domain's file.
byte lock, redo_link, redo_entry;
byte level, version, pending, pending_holder, count, capacity;
byte links[LINKS];
bool is_taken[ENTRIES];
// A message is a payload if `depth` is 0, a tensor's storage if it is 1, and a spill if it is 2.
byte depth;
byte keys[ENTRIES], messages[ENTRIES];
// Each storage has the word that its producer hands over, and a bit for each reader's hold.
byte holds[STORAGES], readers[STORAGES];
// A tensor's storage contains a value, and a spill contains the number of a tensor's storage.
byte contents[STORAGES];
byte claim_owners[CLAIMS], claim_keys[CLAIMS];
bool is_outdated[CLAIMS];
// This variable models the kernel.
bool dead[MEMBERS + 1];
// These variables are the ledger, which records what happened so that assertions can check it.
byte current[KEYS], redo_key, redo_value;
byte reading[MEMBERS + 1];   // This is one more than the key that a member reads, or 0.
short allowed[MEMBERS + 1];  // This has a bit for each value that the key had meanwhile.
byte computing[KEYS];
hidden byte each, found, total;

// Values start above the storages' numbers, so that neither can pass for the other. 0 is none.
#define FIRST_VALUE STORAGES
#define bit_of(v) (v == 0 -> 1 : (v < FIRST_VALUE -> 0 : 2 << (v - FIRST_VALUE)))
#define own_serial (FIRST_SERIAL + value - FIRST_VALUE)
#define holder_of(m) (depth == 0 -> 0 : holds[m])
#define is_claimed(c) (claim_owners[c] != 0 && claim_keys[c] == key)
#define is_being_computed(c) (is_claimed(c) && !is_dead(claim_owners[c]))

// These say what the lock's holder does next.
#define is_settled (redo_link == 0 && pending == 0)
#define is_ready (is_settled && !is_done)
#define is_inserting (is_ready && (is(PUT) || (claim != 0 && !is_outdated[claim - 1])))
#define needs_room (current[key] == 0 && count == capacity)
#define is_claiming (is_ready && is(COMPUTE) && claim == 0)

inline forget() { seen_version = 0; seen_level = 0; link = 0; entry = 0; holder = 0 }

inline end_call() { forget(); message = 0; claim = 0; is_done = false }

// Ends a step that writes. A death anywhere else leaves the same state as a death after such a
// step.
inline may_die() {
  if
  :: me != SURVIVOR -> d_step { end_call(); script = 0; value = 0 }; goto stop
  :: true
  fi
}

inline drop_holds() {
  for (each : 1 .. STORAGES - 1) {
    holds[each] = (holds[each] == word_of(me) -> 0 : holds[each]);
    readers[each] = readers[each] & ~(1 << me)
  }
}

// The lowest storage that nobody holds is reused at once.
inline allocate(what) {
  each = 1;
  do
  :: holds[each] != 0 || readers[each] != 0 -> each++
  :: else -> break
  od;
  holds[each] = word_of(me); contents[each] = what; message = each
}

inline start_again() {
  assert(version != seen_version || level != seen_level);
  d_step { drop_holds(); forget(); message = 0 };
  goto read
}

inline is_unchanged() {
  atomic { if :: version != seen_version -> start_again() :: else fi };
  atomic { if :: level != seen_level -> start_again() :: else fi }
}

// This leaves the encoded message in `message`, or 0 after a miss.
inline try_find() {
  atomic {
    seen_version = version;
    allowed[me] = (reading[me] == 0 -> bit_of(current[key]) : allowed[me]);
    reading[me] = key + 1
  };
  seen_level = level;
  entry = links[bucket(key, seen_level)];
  do
  :: entry == 0 || message != 0 -> break
  :: entry != 0 && message == 0 && keys[entry] != key ->
     entry = links[next(entry, seen_level)];
     is_unchanged()
  :: entry != 0 && message == 0 && keys[entry] == key ->
     atomic { message = messages[entry]; entry = 0 };
     is_unchanged();
     holder = holder_of(message)
  od;
  is_unchanged()
}

// This holds the spill and then the tensor, and leaves the value in `message`.
inline copy_message() {
  do
  :: message == 0 || link == depth -> break
  :: atomic { message != 0 && link < depth -> readers[message] = readers[message] | 1 << me };
     atomic { if :: holds[message] != holder -> start_again() :: else fi };
     atomic { message = contents[message]; link++ }
  od
}

// The lock's holder finds the key's entry, and the link that leads to it or ends its chain.
inline find(k) {
  link = bucket(k, level);
  do
  :: links[link] != 0 && keys[links[link]] != k -> link = next(links[link], level)
  :: else -> break
  od
}

// The link is stored by `recover`, which the lock's holder runs before anything else.
inline commit_and_publish(to, k, v) {
  pending = links[link];
  pending_holder = (pending == 0 -> 0 : holder_of(messages[pending]));
  redo_link = link + 1; redo_entry = to; redo_key = k; redo_value = v; link = 0
}

inline recover() {
  links[redo_link - 1] = redo_entry;
  current[redo_key] = redo_value;
  for (each : 0 .. MEMBERS) {
    allowed[each] = allowed[each] | (reading[each] == redo_key + 1 -> bit_of(redo_value) : 0)
  };
  redo_link = 0; redo_entry = 0; redo_key = 0; redo_value = 0
}

inline release(storage) {
  holds[storage] = (holds[storage] == pending_holder -> 0 : holds[storage]); may_die()
}

inline free_pending() {
  atomic { redo_link == 0 && pending != 0 -> version++; may_die() };
  atomic {
    if
    :: depth == 2 && holds[messages[pending]] == pending_holder ->
       release(contents[messages[pending]])
    :: else
    fi
  };
  atomic { if :: depth != 0 -> release(messages[pending]) :: else fi };
  atomic {
    assert(is_taken[pending]);
    is_taken[pending] = false; pending = 0; pending_holder = 0; may_die()
  }
}

inline erase(k) {
  d_step {
    find(k);
    if
    :: links[link] != 0 -> count--; commit_and_publish(links[next(pending, level)], k, 0)
    :: else -> link = 0
    fi
  };
  may_die()
}

inline hand_over(storage) {
  assert(holds[storage] == word_of(me)); holds[storage] = own_serial; may_die()
}

inline insert() {
  atomic {
    is_inserting && !needs_room ->
    assert(is(PUT) || current[key] == 0);
    d_step {
      find(key);
      do
      :: entry == 0 || is_taken[entry] -> entry++
      :: else -> break
      od;
      messages[entry] = message
    };
    may_die()
  };
  atomic { keys[entry] = key; may_die() };
  atomic {
    links[next(entry, level)] = (links[link] == 0 -> 0 : links[next(links[link], level)]);
    may_die()
  };
  atomic { is_taken[entry] = true; pending = entry; pending_holder = own_serial; may_die() };
  atomic { if :: depth != 0 -> hand_over(message) :: else fi };
  atomic { if :: depth == 2 -> hand_over(contents[message]) :: else fi };
  atomic {
    count = count + (links[link] == 0);
    d_step { commit_and_publish(entry, key, value); entry = 0; message = 0; is_done = true };
    may_die()
  }
}

// Each key has a bucket of its own in the new table, which nobody can see before the level.
inline add_level() {
  atomic { is_ready && call == GROW -> entry = 1 };
  do
  :: atomic {
       entry < ENTRIES && is_taken[entry] -> links[next(entry, level + 1)] = 0; entry++; may_die()
     }
  :: atomic { entry < ENTRIES && !is_taken[entry] -> entry++ }
  :: atomic {
       entry == ENTRIES ->
       d_step {
         for (each : 0 .. KEYS - 1) { find(each); links[bucket(each, level + 1)] = links[link] };
         level++; forget(); is_done = true
       };
       may_die();
       break
     }
  od
}

inline unlock() { assert(lock == word_of(me)); lock = 0; may_die() }

// A dead owner may or may not have been reaped. If it has, its claim is free.
inline try_claim() {
  atomic {
    is_claiming && current[key] == 0 && !is_being_computed(0) && !is_being_computed(1) ->
    claim = (claim_owners[0] == 0 || is_dead(claim_owners[0]) -> 1 : 2);
    claim_keys[claim - 1] = key; is_outdated[claim - 1] = false;
    may_die()
  };
  atomic { claim_owners[claim - 1] = word_of(me); may_die() }
}

inline outdate_claims() {
  for (each : 0 .. CLAIMS - 1) {
    is_outdated[each] = is_outdated[each] || ((is(PUT) || is(REMOVE)) && is_claimed(each))
  }
}

inline release_claim(index, owner) {
  claim_owners[index] = (claim_owners[index] == owner -> 0 : claim_owners[index])
}

// This waits for the claim whose index is in `link`, and whose owner is in `holder`.
inline has_claim_ended() {
  if
  :: claim_owners[link] != holder || claim_keys[link] != key
  :: is_dead(holder) -> release_claim(link, holder)
  fi
}

proctype Member(byte me; short script; byte value) {
  byte seen_version, seen_level, link, entry, holder, message;
  byte claim;  // This is one more than the index of the member's claim, or 0.
  bool is_done;
again:
  if
  :: atomic { call == 0 -> value = 0; goto stop }
  :: is(GET) || is(COMPUTE)
  :: atomic { is(PUT) -> goto produce }
  :: atomic { is(REMOVE) || call >= GROW -> goto write }
  fi;
read:
  try_find();
  copy_message();
  atomic {
    assert(allowed[me] & bit_of(message));
    d_step { reading[me] = 0; allowed[me] = 0; drop_holds(); forget() };
    if
    :: is(GET) || message != 0 -> goto next_call
    :: else -> goto write
    fi
  };
produce:
  atomic {
    message = value;
    d_step {
      for (link : 1 .. depth) { allocate(message) };
      link = 0
    }
  };
write:
  atomic { lock == 0 || is_dead(lock) -> lock = word_of(me); d_step { outdate_claims() }; may_die() };
  do
  :: atomic { redo_link != 0 -> d_step { recover() }; may_die() }
  :: free_pending()
  :: atomic { is_ready && is(REMOVE) -> is_done = true; erase(key) }
  :: atomic { is_inserting && needs_room -> erase(1 - key) }
  :: insert()
  :: add_level()
  :: atomic { is_claiming && current[key] != 0 -> unlock(); goto read }
  :: atomic {
       is_claiming && current[key] == 0 && (is_claimed(0) || is_claimed(1)) ->
       link = !is_claimed(0); holder = claim_owners[link]
     };
     atomic { unlock() };
     has_claim_ended();
     atomic { assert(me != SURVIVOR || !is_claimed(link)); forget(); may_die(); goto read }
  :: try_claim();
     atomic {
       assert(current[key] == 0 && (computing[key] == 0 || is_dead(computing[key])));
       computing[key] = word_of(me);
       unlock();
       if
       :: goto produce
       :: me != SURVIVOR -> break  // The function throws, or its result is not kept.
       fi
     }
  :: atomic {
       is_settled && (is_done || call == REPAIR || (claim != 0 && is_outdated[claim - 1])) ->
       unlock(); break
     }
  od;
  atomic {
    if
    :: claim != 0 -> computing[key] = 0; release_claim(claim - 1, word_of(me))
    :: else
    fi
  };
next_call:
  atomic { script = script / 16; d_step { drop_holds(); end_call(); value++ }; goto again };
stop:
  atomic { dead[me] = me != SURVIVOR; d_step { drop_holds() } }
}

// Checks that each taken entry is in its key's chain, and that each hold is such an entry's.
inline audit() {
  assert(lock == 0 && pending == 0 && redo_link == 0 && count <= capacity);
  for (each : 0 .. CLAIMS - 1) { assert(claim_owners[each] == 0 || is_dead(claim_owners[each])) };
  total = 0;
  for (each : 0 .. KEYS - 1) {
    find(each);
    found = links[link];
    assert((found != 0) == (current[each] != 0) && (found == 0 || is_taken[found]));
    total = total + (found != 0)
  };
  link = 0;
  assert(total == count && is_taken[1] + is_taken[2] + is_taken[3] == count);
  total = 0;
  for (each : 1 .. STORAGES - 1) { total = total + (holds[each] != 0) };
  assert(total == count * depth)
}

// Runs the survivor alone. If it gets stuck, Spin reports an invalid end state.
inline survive(script, first) { run Member(SURVIVOR, script, FIRST_VALUE + first); _nr_pr == 1 }

// The survivor runs the script `before` first.
#define scenario(room, storages, before, a, b, c) \
  capacity = room; depth = storages; survive(before, 6); \
  run Member(0, a, FIRST_VALUE); run Member(1, b, FIRST_VALUE + 2); \
  run Member(2, c, FIRST_VALUE + 4)

init {
  byte link;
  atomic {
    if
    :: scenario(2, 2, PUT, calls(PUT, PUT), GET, 0)
    :: scenario(2, 0, PUT, calls(PUT, PUT), GET, 0)
    :: scenario(2, 2, PUT, PUT, REPAIR, 0)
    :: scenario(1, 1, PUT, PUT + 1, PUT, GET)
    :: scenario(2, 0, calls(PUT, PUT + 1), calls(REMOVE, PUT), GET + 1, 0)
    :: scenario(2, 0, calls(PUT, PUT + 1), calls(GROW, GROW), GET + 1, 0)
    :: scenario(2, 0, calls(PUT, PUT + 1), GROW, REMOVE, GET + 1)
    :: scenario(2, 0, 0, COMPUTE, COMPUTE, COMPUTE)
    :: scenario(2, 0, 0, COMPUTE, COMPUTE + 1, 0)
    :: scenario(2, 1, 0, COMPUTE, calls(PUT, REMOVE), 0)
    fi
  };

  // All members have died by now, some only after they were done.
  _nr_pr == 1;
  if
  :: atomic { survive(REPAIR, 0); d_step { audit() } }
  :: skip
  fi;
  atomic { survive(calls(COMPUTE, COMPUTE + 1), 8) };
  atomic { survive(calls(REMOVE, REMOVE + 1), 0) };
  d_step { audit(); assert(count == 0) }
}
