# SPDX-License-Identifier: Apache-2.0
"""Telling a signal handler's exception from others, inside an `except` block."""

import sys

from tensorlease._signals import is_from_handler


def is_interrupted() -> bool:
    """Whether a signal handler raised the exception that is being handled.

    The check copies the variables of each frame in the traceback. A block that gave the exception a
    name would thereby put it in a cycle, and keep all that those frames hold until a collection.
    """
    error = sys.exception()
    return error is not None and is_from_handler(error)
