# SPDX-License-Identifier: Apache-2.0
"""Lets the tests' lambdas and local functions reach a child that is not forked.

The tests can therefore use the default start method also where that is forkserver. Such a function
goes by value, with its variables, and only as a process starts. The package's own functions do not.
"""

import importlib
import marshal
import types
from multiprocessing import reduction
from pathlib import Path

_TESTS = Path(__file__).parent


def _is_local(value):
    return (
        type(value) is types.FunctionType
        and "<" in value.__qualname__
        and Path(value.__code__.co_filename).is_relative_to(_TESTS)
    )


def _rebuild(code, module, defaults, values):
    names, cells = vars(importlib.import_module(module)), tuple(map(types.CellType, values))
    return types.FunctionType(marshal.loads(code), names, None, defaults, cells)


class _Pickler(reduction.ForkingPickler):
    def reducer_override(self, value):
        if _is_local(value):
            values = [cell.cell_contents for cell in value.__closure__ or ()]
            code = marshal.dumps(value.__code__)
            return _rebuild, (code, value.__module__, value.__defaults__, values)
        return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)


def send_by_value():
    # Multiprocessing calls `dump` only for a new process. Its queues and pipes call `dumps`.
    reduction.dump = lambda value, file, protocol=None: _Pickler(file, protocol).dump(value)
