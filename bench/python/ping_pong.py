# SPDX-License-Identifier: Apache-2.0
"""Defines the two ends of a hand-off, in which one small tensor goes to and fro."""

import pages

SMALL = (1024,)


def ping(end, count):
    send, receive = end.send, end.receive
    tensor = end.empty(SMALL).fill_(count)
    for _ in range(count):
        send(tensor)
        back = receive()
        pages.check(back, count)


def pong(end, count):
    send, receive = end.send, end.receive
    for _ in range(count):
        tensor = receive()
        pages.check(tensor, count)
        send(tensor)
        del tensor
