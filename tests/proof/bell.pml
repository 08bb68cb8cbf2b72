// SPDX-License-Identifier: Apache-2.0
// A model of the bells, after ipc/src/channel/channel_event.hpp and the dispatcher in
// python/tensorlease/_waiting/dispatcher.py. Each access to shared memory or to a socket is one
// step. Each sender adds one message, each watcher wants one, and any of them may die at any step.
// The watchers have bells with different bits, or bells that share a bit.
//
// No live watcher is left asleep while a message waits. Only a sender's death may make a watcher
// depend on its periodic check: the death of a watcher never does.

#define SENDERS 2
#define BELLS 3
#define BITS 2
#define bit_of(bell) (1 << ((bell) % BITS))

// These variables model the domain's file.
byte messages, armed, highest_bell;
// This variable models the kernel: whether each bell's socket has a datagram.
bool readable[BELLS];
// This variable is the ledger.
bool has_sender_died;

inline sender_may_die() {
  if
  :: has_sender_died = true; goto finished
  :: skip
  fi
}

inline watcher_may_die() {
  if
  :: goto finished
  :: skip
  fi
}

active [SENDERS] proctype sender() {
  byte taken, highest, bell;
  atomic { messages++; sender_may_die() }
  if
  :: armed == 0 -> goto finished
  :: else
  fi;
  atomic { taken = armed; armed = 0; sender_may_die() }
  highest = highest_bell;
  do
  :: atomic {
       bell <= highest ->
       if
       :: taken & bit_of(bell) -> readable[bell] = true; sender_may_die()
       :: else
       fi;
       bell++
     }
  :: else -> break
  od;
finished:
  atomic { taken = 0; highest = 0; bell = 0 }
}

active [SENDERS] proctype watcher() {
  byte bell;
  if
  :: _pid == SENDERS -> bell = 0
  :: _pid != SENDERS -> bell = 1
  :: _pid != SENDERS -> bell = 2
  fi;
  do
  :: atomic { highest_bell = (bell > highest_bell -> bell : highest_bell); watcher_may_die() }
     if
     :: !(armed & bit_of(bell)) -> atomic { armed = armed | bit_of(bell); watcher_may_die() }
     :: else
     fi;
     if
     :: atomic { messages > 0 -> messages--; break }
     :: else
     fi;
     // There are as many messages as watchers, so a watcher that stays here is an invalid end state.
     if
     :: readable[bell]
     :: timeout && has_sender_died
     fi;
     readable[bell] = false
  od;
finished:
  skip
}
