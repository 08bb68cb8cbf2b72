// SPDX-License-Identifier: Apache-2.0
// Tests each operation of a cache, with its member killed or stopped at every step.
#include <gtest/gtest.h>

#include <csignal>

#include "cache/cache_state.hpp"
#include "proof/audit.hpp"
#include "proof/explore.hpp"

namespace tensorlease::test {
namespace {

using detail::CacheBody;

constexpr CacheOptions roomy{.capacity = detail::chunk_size};
// Two values with one small tensor each fit in this many bytes, and three do not.
constexpr std::size_t room_for_two = 800;
constexpr CacheOptions evicting{.capacity = room_for_two, .policy = CachePolicy::lru};
constexpr CacheOptions keeping{.capacity = room_for_two, .policy = CachePolicy::keep};
constexpr std::size_t first_buckets = detail::CacheControl::first_buckets;

const CacheBody& body_of(const Actor& actor) {
  return detail::CacheAccess::state_of(actor.cache()).table().body;
}

void hold_a_tensor(Actor& actor) { actor.make(); }
void look_up_second(Actor& actor) { actor.look_up(1); }
void compute_second(Actor& actor) { actor.get_or_compute(1); }

// Leaves the cache as the only holder of a new tensor.
void put_new(Actor& actor, std::size_t key, std::size_t payload = 8) {
  actor.drop_all();
  actor.make();
  actor.put(key, payload);
  actor.drop_all();
}

void put_first(Actor& actor) { put_new(actor, 0); }

// Leaves keys 0 and 1 in one bucket, in that order.
void put_two(Actor& actor) {
  put_new(actor, 0);
  put_new(actor, 1);
}

void put_two_payloads(Actor& actor) {
  actor.put(0, 64);
  actor.put(1, 64);
}

// This comes first in a rival, whose first change fails if the victim has the lock.
void look_up_all(Actor& actor) {
  for (std::size_t key = 0; key < cache_keys; ++key) actor.look_up(key);
}

// Changes every link of the bucket, and reuses the entries, cells and storages that this frees.
void read_and_change(Actor& actor) {
  look_up_all(actor);
  actor.remove_key(0);
  actor.check_held();
  for (const std::size_t key : {1, 2, 0}) put_new(actor, key);
  look_up_all(actor);
}

void read_and_compute(Actor& actor) {
  look_up_all(actor);
  compute_second(actor);
}

Script has_entries(std::size_t count) {
  return [count](Actor& actor) { EXPECT_EQ(actor.cache().size(), count); };
}

void is_at_level(const Actor& actor, std::uint32_t level) {
  EXPECT_EQ(body_of(actor).level.load(), level);
}

// Leaves free storages that the victim recycles, since other scenarios cover a new allocation.
Script leave_storages(std::size_t bytes, int count) {
  return [=](Actor& actor) {
    actor.make(bytes, count);
    actor.drop_all();
  };
}

// The cache's first put adds a segment of entries and a segment of cells.
TEST(SlowCacheSteps, PutThatAddsSegments) {
  explore({.cache = roomy,
           .prepare = leave_storages(64 * sizeof(detail::CacheCell), 2),
           .act = [](Actor& victim) { victim.put(1); },
           .rival = read_and_change,
           .confirm = has_entries(1)});
}

TEST(SlowCacheSteps, PutANewKey) {
  explore({.cache = roomy,
           .prepare = hold_a_tensor,
           .arrange = put_first,
           .act = [](Actor& victim) { victim.put(1); },
           .rival = read_and_change,
           .confirm = has_entries(2)});
}

// A key follows the replaced one in its bucket, and the rival checks that the count never dips.
TEST(SlowCacheSteps, ReplaceAValue) {
  explore({.cache = roomy,
           .prepare = hold_a_tensor,
           .arrange = put_two,
           .act = [](Actor& victim) { victim.put(0); },
           .rival =
               [](Actor& survivor) {
                 require(survivor.cache().size() == 2, "a replacement changed the count");
                 read_and_change(survivor);
               },
           .confirm = has_entries(2)});
}

TEST(SlowCacheSteps, PutSpilled) {
  explore({.cache = roomy,
           .prepare =
               [](Actor& victim) {
                 put_first(victim);
                 leave_storages(spilling_payload + 64, 1)(victim);
                 victim.make(64, 2);
               },
           .act = [](Actor& victim) { victim.put(1, spilling_payload); },
           .rival = read_and_change,
           .confirm = [](Actor& actor) { EXPECT_EQ(actor.cache().stats().held.storages, 4U); }});
}

TEST(SlowCacheSteps, PutThatEvicts) {
  explore({.cache = evicting,
           .prepare = hold_a_tensor,
           .arrange = put_two,
           .act = [](Actor& victim) { victim.put(2); },
           .rival = read_and_change,
           .confirm = [](Actor& actor) { EXPECT_EQ(actor.cache().stats().evictions, 1U); }});
}

// The key loses the value that the refused one was to replace.
TEST(SlowCacheSteps, PutThatIsRefused) {
  explore({.cache = keeping,
           .prepare = [](Actor& victim) { victim.make(room_for_two); },
           .arrange = put_two_payloads,
           .act = [](Actor& victim) { require(!victim.put(0), "an oversized value was kept"); },
           .rival = read_and_change,
           .confirm = has_entries(1)});
}

TEST(SlowCacheSteps, PutThatAddsALevel) {
  explore({.cache = roomy,
           .prepare =
               [](Actor& victim) {
                 put_two_payloads(victim);
                 victim.add_fillers(first_buckets);
                 require(body_of(victim).level == 0, "the table has grown too early");
                 leave_storages(2 * first_buckets * sizeof(detail::CacheLink), 1)(victim);
               },
           .act = [](Actor& victim) { victim.put(2); },
           .rival =
               [](Actor& survivor) {
                 look_up_all(survivor);
                 survivor.add_fillers(first_buckets + 1);
                 survivor.remove_key(0);
               },
           .confirm = [](Actor& actor) { is_at_level(actor, 1); }});
}

TEST(SlowCacheSteps, GetWhileTheValueIsReplaced) {
  explore({.cache = roomy,
           .arrange =
               [](Actor& survivor) {
                 put_first(survivor);
                 put_new(survivor, 1, spilling_payload);
               },
           .act = look_up_second,
           .rival =
               [](Actor& survivor) {
                 put_new(survivor, 1, spilling_payload);
                 put_new(survivor, 2, spilling_payload);
               }});
}

TEST(SlowCacheSteps, GetWhileTheValueIsEvicted) {
  explore(
      {.cache = evicting, .arrange = put_two, .act = look_up_second, .rival = [](Actor& survivor) {
         for (const std::size_t key : {0, 2, 0, 2}) put_new(survivor, key);
         require(survivor.cache().stats().evictions != 0, "nothing was evicted");
       }});
}

// With no storage to hold, only the version shows that the bucket was followed and the copy is
// whole.
TEST(SlowCacheSteps, GetWhileEntriesAndCellsAreReused) {
  explore({.cache = roomy,
           .arrange = put_two_payloads,
           .act = look_up_second,
           .rival = [](Actor& survivor) {
             survivor.remove_key(0);
             survivor.add_fillers(2);
             for (const std::size_t key : {1, 2}) survivor.put(key, 64);
           }});
}

// The second growth rewrites the links that the victim follows, and no version rises.
TEST(SlowCacheSteps, GetWhileTheTableGrowsTwice) {
  explore({.cache = roomy,
           .arrange = put_two_payloads,
           .act = look_up_second,
           .rival = [](Actor& survivor) {
             survivor.add_fillers(2 * first_buckets + 1);
             is_at_level(survivor, 2);
           }});
}

TEST(SlowCacheSteps, RemoveASpilledValue) {
  explore({.cache = roomy,
           .arrange =
               [](Actor& survivor) {
                 put_new(survivor, 0, spilling_payload);
                 put_new(survivor, 1);
               },
           .act = [](Actor& victim) { victim.remove_key(0); },
           .rival = read_and_change,
           .confirm = has_entries(1)});
}

// The two values share a tensor, which counts until the second of them goes.
TEST(SlowCacheSteps, Clear) {
  explore({.cache = roomy,
           .arrange =
               [](Actor& survivor) {
                 survivor.make();
                 put_two_payloads(survivor);
               },
           .act = [](Actor& victim) { victim.clear_cache(); },
           .rival = read_and_change,
           .confirm = has_entries(0)});
}

TEST(SlowCacheSteps, ComputeAgainstAnother) {
  explore({.cache = roomy,
           .prepare = hold_a_tensor,
           .arrange = put_first,
           .act = compute_second,
           .rival = read_and_compute,
           .confirm = has_entries(2)});
}

// The rival may free the dead member's claim first, and take a claim that must then stay.
TEST(SlowCacheSteps, TakeOverFromADeadComputer) {
  explore({.cache = roomy,
           .arrange =
               [](Actor& survivor) {
                 survivor.crash(
                     [](Actor& actor) { actor.get_or_compute(1, [] { raise(SIGKILL); }); },
                     [] { return false; });
               },
           .act =
               [](Actor& victim) {
                 try {
                   victim.claim(1);
                 } catch (const TimeoutError&) {
                   require(has_claim(victim.member().region()), "a free key cannot be claimed");
                 }
                 victim.abandon_claim();
               },
           .rival =
               [](Actor& survivor) {
                 look_up_all(survivor);
                 survivor.claim(1);
               }});
}

// The dead writer has handed over the spill. A ticket has since taken the word of its hold on the
// tensor, which the spill still lists.
TEST(SlowCacheSteps, FreeADeadWritersEntry) {
  explore({.cache = roomy,
           .arrange =
               [](Actor& survivor) {
                 const detail::Region& region = survivor.member().region();
                 survivor.put(0);
                 survivor.make();
                 survivor.crash([](Actor& actor) { actor.put(1, spilling_payload); },
                                [&region] { return has_message_hold(region); });
                 detail::reap_dead_members(region);
                 for (int ticket = 0; ticket < 2; ++ticket) survivor.issue();
                 survivor.drop_all();
                 EXPECT_NE(body_of(survivor).pending, 0U);
               },
           .act = [](Actor& victim) { victim.remove_key(2); },
           .rival = read_and_change,
           .confirm = [](Actor& actor) { EXPECT_EQ(body_of(actor).pending, 0U); }});
}

// The dead writer has committed, but readers still find the value that it replaced.
TEST(SlowCacheSteps, FinishADeadWritersReplacement) {
  explore({.cache = roomy,
           .arrange =
               [](Actor& survivor) {
                 put_two_payloads(survivor);
                 survivor.crash([](Actor& actor) { actor.put(0); },
                                [&survivor] {
                                  return survivor.member().region().header->journal.length ==
                                         detail::Journal::committed;
                                });
               },
           .act = [](Actor& victim) { victim.remove_key(2); },
           .rival = read_and_change,
           .confirm = has_entries(2)});
}

}  // namespace
}  // namespace tensorlease::test
