# SPDX-License-Identifier: Apache-2.0
"""Instances and numpy scalars must arrive as pickle gives them, and the usual ones need no pickler.

Two objects count as the same if their own pickles are equal, which covers types, values, the order
of attributes, and shared references.
"""

import collections
import contextlib
import copyreg
import dataclasses
import datetime
import decimal
import enum
import gc
import pickle
import random
import sys
import threading
import types
import typing
import weakref
from functools import partial
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import run_script, through

import tensorlease
from tensorlease._native import _RawMessage

THIS = sys.modules[__name__]
calls = []


@dataclasses.dataclass
class Plain:
    a: object = 1
    b: object = "two"

    @dataclasses.dataclass
    class Inner:
        é: object = 3


@dataclasses.dataclass(frozen=True)
class Frozen:
    a: object = 1


@dataclasses.dataclass(slots=True)
class Slots:
    a: object = 1
    b: object = 2


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlots:
    a: object = 1
    limit: typing.ClassVar[int] = 5
    scale: dataclasses.InitVar[int] = 1
    b: object = 2


class FrozenSlotsWithDict(FrozenSlots):
    pass


class Bare:
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


class Mixed(Bare):
    __slots__ = ("__hidden", "slot", "unset")


class Sealed(Bare):
    """Pickle restores a dict without `__setattr__`, but slots with it."""

    __slots__ = ("slot",)

    def __setattr__(self, name, value):
        calls.append(name)
        super().__setattr__(name, value)


class Restoring(Mixed):
    def __setstate__(self, state):
        self.state = state


class Constructed(Bare):
    def __new__(cls, **_):
        calls.append("new")
        made = super().__new__(cls)
        made.early = 1
        return made


class Pair(typing.NamedTuple):
    a: object
    b: object = 0


class PairWithDict(Pair):
    def __new__(cls, a, b):
        return super().__new__(cls, a + 1, b)


class Colour(enum.Enum):
    RED = 1
    GREEN = (2, "g")


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Split(enum.StrEnum):
    TRAIN = "training"


def having(obj, **attributes):
    vars(obj).update(attributes)
    return obj


def twice(make):
    part = make()
    return [Plain(part, part), Slots(part), FrozenSlots(part), Pair(part)]


def shared_by_two_alone(kind):
    return [kind(part := [1]), kind(part)]


NUMPY_TYPES = sorted({np.dtype(code).type for code in "?bBhHiIlLqQnNpPefdgFDG"}, key=str)
WALKED = {
    "dataclass": Plain,
    "inner class": Plain.Inner,
    "frozen": Frozen,
    "slots": Slots,
    "frozen slots": FrozenSlots,
    "frozen slots and dict": lambda: having(FrozenSlotsWithDict(), dropped=1),
    "no attributes": Bare,
    "slots and dict": lambda: Mixed(slot=1, other=2, _Mixed__hidden=3),
    "only slots set": lambda: Mixed(slot=None),
    "setattr": lambda: Sealed(slot=1, other=2),
    "setstate": lambda: [Restoring(), Restoring(a=1), Restoring(slot=1), Restoring(a=1, slot=2)],
    "new": lambda: Constructed(child=Constructed()),
    "namedtuple": lambda: Pair(1, Pair("x" * 40_000)),
    "namedtuple subclass": lambda: having(PairWithDict(1, 2), more=3),
    "enums": lambda: (Colour.RED, Colour.GREEN, Access(3), Access(0), Split.TRAIN, Colour.RED),
    "dates": lambda: [
        datetime.datetime(2020, 1, 2, 3, fold=1, tzinfo=datetime.UTC),
        *(datetime.date.max, datetime.time(1, fold=1), datetime.timedelta(-1, 2, 3)),
    ],
    "decimal": lambda: decimal.Decimal("-0.10"),
    "nested": lambda: {"k": Plain(Slots([Frozen(Colour.RED)], np.int8(1)), FrozenSlots(Pair(1)))},
    "many": lambda: [Plain(n, Slots(n)) for n in range(200)],
    "shared instances": lambda: [twice(make) for make in (Plain, list, lambda: np.float32("nan"))],
    "shared parts": lambda: [*map(shared_by_two_alone, (Plain, Slots, FrozenSlots, Pair))],
}


class Reducing(Bare):
    def __reduce__(self):
        calls.append("reduce")
        return str, ("reduced",)


class ReducingEx(Bare):
    def __reduce_ex__(self, protocol):
        calls.append("reduce_ex")
        return str, ("reduced",)


@dataclasses.dataclass(frozen=True, slots=True)
class GettingState:
    pass


# Python 3.11.2 would replace a method in the class's body.
GettingState.__getstate__ = lambda _: calls.append("getstate")


class GettingArguments(Bare):
    def __getnewargs__(self):
        calls.append("getnewargs")
        return ()


class GettingKeywords(Bare):
    def __getnewargs_ex__(self):
        calls.append("getnewargs_ex")
        return (), {}


class Watching(Bare):
    def __getattribute__(self, name):
        calls.append(name)
        return super().__getattribute__(name)


class Computing(Slots):
    a = property(lambda _: calls.append("property"), lambda *_: None)


class Backwards(Pair):
    def __iter__(self):
        return iter(self[::-1])


class ByName(enum.Enum):
    ONE = 1

    def __reduce_ex__(self, protocol):
        calls.append("reduce_ex")
        return getattr, (ByName, self.name)


class Items(list):
    pass


class Single(np.float32):
    pass


def cycle(kind):
    obj = kind([])
    obj.a.append(obj)
    return obj


def sharing_a_dict():
    first, second = Bare(a=[1]), Bare()
    second.__dict__ = first.__dict__
    return first, second


def with_dict(attributes):
    obj = Bare()
    vars(obj).update(attributes)
    return obj


def deep():
    obj = None
    for _ in range(40):
        obj = Plain(obj)
    return obj


# Some releases, such as Debian 12's 3.11.2, pickle an enum by name. That is left to the pickler.
ENUMS_ARE_WALKED = Colour.RED.__reduce_ex__(4)[0] is Colour

PICKLED = {
    **{
        kind.__name__: kind
        for kind in (Reducing, ReducingEx, GettingState, GettingArguments, GettingKeywords)
    },
    "enum by name": lambda: ByName.ONE,
    "getattribute": Watching,
    "property over a slot": Computing,
    "iter": lambda: Backwards(1, 2),
    "getstate of the instance": lambda: with_dict({"__getstate__": lambda: {"own": 1}}),
    "reduce of the instance": lambda: with_dict({"__reduce_ex__": lambda _: (str, ("own",))}),
    "number as a name": lambda: with_dict({1: 2}),
    "surrogate in a name": lambda: with_dict({"\udc80": 2}),
    "list subclass": lambda: having(Items([1]), a=2),
    "exception": lambda: having(KeyError(1), a=2),
    "numpy subclass": lambda: Single(1),
    "numpy duration": lambda: np.timedelta64(1, "D"),
    **{f"cycle of {kind.__name__}": partial(cycle, kind) for kind in (Plain, FrozenSlots, Pair)},
    "one dict": sharing_a_dict,
    "dict and owner": lambda: [obj := Bare(a=[1]), vars(obj)],
    "deep": deep,
    "late": lambda: [Constructed(), Sealed(slot=1), Colour.RED, Reducing()],
}


@pytest.fixture(params=["copy", "_in_place", "_by_snapshot"])
def channel(request, queue):
    return queue if request.param == "copy" else getattr(queue, request.param)()


def relay(channel):
    """Passes the next message through a relay's steps, and returns whether it is a walk."""
    description, segments = _RawMessage.get(channel, 0).split(channel.domain)
    _RawMessage.assemble(description, segments, channel.domain).put(channel, 0)
    return b"\x89TLP\1" in description


def check(channel, make):
    """Compares the result and the calls of the classes' methods. Returns whether it was a walk."""
    sent = make()
    pickle.dumps(sent)  # The first pickle of a class lists its slots.
    calls.clear()
    expected = pickle.loads(pickle.dumps(sent))
    expected_calls = calls.copy()
    calls.clear()
    channel.put(sent)
    is_walk = relay(channel)
    got = channel.get_nowait()
    assert calls == expected_calls
    assert pickle.dumps(got) == pickle.dumps(expected)
    return is_walk


@pytest.mark.parametrize("name", WALKED)
def test_a_usual_instance_needs_no_pickler(channel, name):
    assert check(channel, WALKED[name]) == (ENUMS_ARE_WALKED or name not in ("enums", "nested"))


@pytest.mark.parametrize("name", PICKLED)
def test_an_unusual_instance_is_left_to_the_pickler(channel, name):
    assert not check(channel, PICKLED[name])


@pytest.mark.parametrize("kind", NUMPY_TYPES)
def test_a_numpy_scalar_keeps_its_bits(channel, kind):
    rng = random.Random(1)
    size = np.dtype(kind).itemsize
    patterns = [bytes(size), b"\1" * size, *(rng.randbytes(size) for _ in range(20))]
    sent = tuple(np.frombuffer(b"".join(patterns), kind))
    channel.put(sent)
    assert relay(channel)
    for got, expected in zip(channel.get_nowait(), pickle.loads(pickle.dumps(sent)), strict=True):
        assert type(got) is type(expected) and got.tobytes() == expected.tobytes()
        assert kind is not np.bool_ or got is expected


def test_the_arrays_of_an_instance_are_shared(domain, channel):
    tensor = domain.zeros(3, torch.float32)
    got = through(channel, Plain(tensor, Pair(np.arange(3), tensor)))
    assert got.a.data_ptr() == tensor.data_ptr() and got.b.b is got.a
    assert got.b.a.tolist() == [0, 1, 2]


def test_the_first_instance_of_a_class_with_slots_arrives(channel, monkeypatch):
    pickle.dumps(Slots())
    monkeypatch.delattr(Slots, "__slotnames__")
    assert [through(channel, Slots(5)) for _ in range(2)] == [Slots(5)] * 2


@pytest.mark.parametrize("sent", [Plain(), Pair(1), Colour.RED, np.float32(1), datetime.date.min])
def test_a_reducer_applies_from_the_moment_that_it_is_registered(queue, monkeypatch, sent):
    drop_in = queue._in_place()
    assert through(queue, sent) == through(drop_in, sent) == sent
    monkeypatch.setitem(ForkingPickler._extra_reducers, type(sent), lambda _: (str, ("forking",)))
    assert (through(queue, sent), through(drop_in, sent)) == (sent, "forking")
    monkeypatch.undo()
    monkeypatch.setitem(copyreg.dispatch_table, type(sent), lambda _: (str, ("copyreg",)))
    assert through(queue, sent) == through(drop_in, sent) == "copyreg"


@pytest.mark.skipif(not ENUMS_ARE_WALKED, reason="this Python does not call an enum's class")
def test_a_reducer_of_the_metaclass_applies(channel, monkeypatch):
    reduction = getattr, (Access.READ, "__eq__")
    monkeypatch.setitem(
        copyreg.dispatch_table,
        enum.EnumType,
        lambda kind: reduction if kind is Colour else "Access",
    )
    assert through(channel, Colour.RED) is pickle.loads(pickle.dumps(Colour.RED)) is True


def test_a_replaced_pickler_gets_the_instances_of_a_drop_in(queue, monkeypatch):
    monkeypatch.setattr(ForkingPickler, "dumps", lambda obj: pickle.dumps("replaced"))
    assert through(queue._in_place(), Plain()) == "replaced"
    assert through(queue, Plain()) == Plain()


def test_a_change_to_a_base_class_applies_at_once(channel, monkeypatch):
    assert through(channel, Constructed(a=1)).a == 1
    monkeypatch.setattr(Bare, "__getstate__", lambda _: {"a": 2}, raising=False)
    assert through(channel, Constructed(a=1)).a == 2


def outcome(call):
    try:
        return pickle.dumps(call())
    except Exception as error:
        return type(error), str(error)


def local_instance():
    @dataclasses.dataclass
    class Local:
        a: int = 1

    return Local()


class Pretending:
    __class__ = Bare


class WithNativeState(types.ModuleType):
    pass


def without_field():
    obj = FrozenSlots()
    object.__delattr__(obj, "b")
    return obj


@pytest.mark.parametrize(
    "make",
    [
        local_instance,
        type("Plain", (), {}),
        type("Gone", (), {"__module__": "no_such_module"}),
        collections.namedtuple("Unnamed", ()),
        lambda: enum.Enum("Unnamed", "a").a,
        Pretending,
        lambda: WithNativeState("name"),
        without_field,
        lambda: Plain(threading.Lock()),
    ],
)
def test_the_senders_error_is_pickles(channel, make):
    sent = make()
    expected = outcome(lambda: pickle.dumps(sent))
    assert isinstance(expected, tuple)
    assert outcome(lambda: channel.put(sent)) == expected
    assert channel.empty()


class Delegating:
    def __getattr__(self, name):
        raise LookupError(name)


@dataclasses.dataclass(frozen=True, slots=True)
class OneField:
    only: object


@pytest.mark.parametrize("sent", [Plain(), Slots(), FrozenSlots(), Pair(1), Access.READ])
def test_the_receiver_uses_its_own_class_of_that_name(channel, monkeypatch, sent):
    others = [Bare, Mixed, Restoring, Slots, OneField, FrozenSlots, Pair, Colour, Delegating]
    for other in [*others, int, object, types.GeneratorType, abs, None, "missing"]:
        pickled = pickle.dumps(sent)
        channel.put(sent)
        assert relay(channel) == (ENUMS_ARE_WALKED or sent is not Access.READ)
        if other == "missing":
            monkeypatch.delattr(THIS, type(sent).__name__)
        else:
            monkeypatch.setattr(THIS, type(sent).__name__, other)
        results = [outcome(channel.get_nowait), outcome(lambda: pickle.loads(pickled))]  # noqa: B023
        monkeypatch.undo()
        assert results[0] == results[1], other
        assert channel.empty()


def test_a_receiver_imports_the_modules_and_is_audited(domain, queue):
    for sent in decimal.Decimal(1), np.float16(2), decimal.Decimal(3):
        queue.put(sent)
    source = """
        import sys, tensorlease
        queue = tensorlease.Domain.join(sys.argv[1]).queue("queue")
        assert "numpy" not in sys.modules and "decimal" not in sys.modules
        print(repr(queue.get_nowait()), type(queue.get_nowait()).__name__)
        sys.addaudithook(lambda event, names: event == "pickle.find_class" and print(*names))
        queue.get_nowait()
    """
    assert run_script(source, domain.name) == "Decimal('1') float16\ndecimal Decimal\n"


def test_nothing_keeps_a_class_or_an_instance_alive(channel, monkeypatch):
    kind = dataclasses.make_dataclass("Passing", ["a"])
    kind.__module__ = __name__
    monkeypatch.setattr(THIS, "Passing", kind, raising=False)
    sent = kind(Bare())
    got = through(channel, sent)
    references = [*map(weakref.ref, (kind, sent, sent.a, got, got.a))]
    monkeypatch.undo()
    del kind, sent, got
    gc.collect()
    assert not any(reference() for reference in references)


def test_a_damaged_walk_of_instances_is_an_error_or_an_object(queue, monkeypatch):
    # No damage may turn the module's name into that of a real module.
    module = types.ModuleType("~~~~")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for kind in Plain, Slots, FrozenSlots, Pair, Colour:
        monkeypatch.setattr(kind, "__module__", module.__name__)
        setattr(module, kind.__name__, kind)
    sent = twice(lambda: (Colour.GREEN if ENUMS_ARE_WALKED else 2, np.float64(1), np.True_))
    pickle.dumps(sent)
    queue.put(sent)
    description, _ = _RawMessage.get(queue, 0).split(queue.domain)
    payload = description[description.index(b"\x89TLP\1") :]
    rng, accepted = random.Random(5), 0
    errors = ValueError, TypeError, AttributeError, ImportError, pickle.UnpicklingError
    for _ in range(3000):
        damaged = bytearray(payload)
        for _ in range(rng.randrange(1, 3)):
            damaged[rng.randrange(7, len(damaged))] = rng.randrange(rng.choice([3, 20, 256]))
        with contextlib.suppress(*errors):
            through(queue, tensorlease.Message(payload=damaged))
            accepted += 1
    assert 100 < accepted < 2900
