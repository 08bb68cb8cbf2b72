# SPDX-License-Identifier: Apache-2.0
"""What the native module needs in order to treat an instance as pickle does, without a pickler.

The constants are the methods that the standard library gives to classes, whose effects the native
module knows. The functions run one step of the real unpickler, for the cases that it does not know.
"""

import collections
import dataclasses
import enum
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any


@dataclasses.dataclass(frozen=True, slots=True, init=False, repr=False, eq=False)
class _Frozen:
    field: None


STOCK_DUMPS = (
    vars(ForkingPickler)["dumps"]
    if ForkingPickler.dumps.__module__ == ForkingPickler.__module__
    else None
)
ENUM_REDUCE_EX = enum.Enum.__reduce_ex__
NAMED_TUPLE_GETNEWARGS_CODE = vars(collections.namedtuple("Empty", ()))["__getnewargs__"].__code__
DATACLASS_GETSTATE = vars(_Frozen).get("__getstate__")
DATACLASS_SETSTATE = vars(_Frozen).get("__setstate__")
ORDINARY_FIELD_TYPE = getattr(dataclasses.fields(_Frozen)[0], "_field_type", None)


def _unpickle(opcode: bytes, *operands: Any) -> Any:
    """An out-of-band buffer may be any object, so the operands reach the stack as such buffers."""
    program = pickle.PROTO + b"\5" + pickle.NEXT_BUFFER * len(operands) + opcode + pickle.STOP
    return pickle.loads(program, buffers=operands)


def find_class(module: str, qualified_name: str) -> Any:
    return _unpickle(pickle.STACK_GLOBAL, module, qualified_name)


def new_instance(kind: object, arguments: tuple[object, ...]) -> Any:
    return _unpickle(pickle.NEWOBJ, kind, arguments)


def set_state(instance: object, state: object) -> None:
    _unpickle(pickle.BUILD, instance, state)
