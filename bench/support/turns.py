# SPDX-License-Identifier: Apache-2.0
"""Lets the sides of a comparison take turns. The side that goes first rotates."""

import statistics

ROUNDS = 7
ROUND_SECONDS = 0.25


def order_in_round(names, number):
    first = number % len(names)
    return names[first:] + names[:first]


def in_turn(names, rounds):
    for number in range(rounds):
        yield from order_in_round(list(names), number)


def take_turns(names, rounds, trial):
    """Returns a dict for each figure that `trial(name)` returns, with each side's median."""
    figures = {name: [] for name in names}
    for name in in_turn(names, rounds):
        figures[name].append(trial(name))
    medians = [map(statistics.median, zip(*rows, strict=True)) for rows in figures.values()]
    return [dict(zip(names, column, strict=True)) for column in zip(*medians, strict=True)]


def interleave(timers, least, rounds=ROUNDS):
    """Returns the median seconds per repetition of each `timer(count)`, with `count >= least`.

    Two rounds warm up and choose each side's count.
    """
    counts = dict.fromkeys(timers, least)

    def turn(name):
        return timers[name](counts[name])

    for name in in_turn(timers, 2):
        counts[name] = max(least, int(ROUND_SECONDS / turn(name)))
    return take_turns(timers, rounds, lambda name: [turn(name)])[0]
