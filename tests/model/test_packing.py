import dataclasses
import json
import pickle
import subprocess
import threading
import traceback
import urllib.error

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callsheet import RemoteError
from callsheet._model.packing import pack, unpack


def travel(error):
    return unpack(pickle.loads(pickle.dumps(pack(error))))


def caught(call):
    try:
        call()
    except BaseException as error:
        return error


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    cell: int


class Slotted(Exception):
    __slots__ = ("step", "unset")

    def __init__(self, *, step):
        self.step = step


class QuotesItsLock(Exception):
    def __init__(self):
        self.lock = threading.Lock()

    def __str__(self):
        return f"held: {self.lock}"


class OwnNew(KeyError):
    def __new__(cls, table, key):
        return super().__new__(cls)


class BrokenStr(Exception):
    def __str__(self):
        raise RuntimeError


class Bottomless(Exception):
    def __getattr__(self, name):
        return getattr(self.inner, name)


class Batch(ExceptionGroup):
    def __new__(cls, errors, shard):
        self = super().__new__(cls, f"shard {shard}", errors)
        self.shard = shard
        return self


AWKWARD = [
    (caught(lambda: b"\xff".decode()), ["encoding", "object", "start", "end", "reason"]),
    (caught(lambda: compile("1 +", "deck.py", "exec")), ["filename", "lineno", "offset", "text", "msg"]),
    (caught(lambda: open("/no/such/file")), ["errno", "filename", "strerror", "args"]),  # noqa: SIM115
    (caught(lambda: __import__("no_such_module")), ["name"]),
    (caught(lambda: threading.Lock().colour), ["name"]),
    (caught(lambda: json.loads("{")), ["pos", "doc", "lineno"]),
    (caught(lambda: numpy.zeros(2).sum(axis=5)), ["axis", "ndim"]),
    (caught(lambda: numpy.add("a", 1)), []),
    (SystemExit(3), ["code"]),
    (BlockingIOError(11, "try again", 5), ["characters_written"]),
    (subprocess.CalledProcessError(2, ["ls"], output=b"x"), ["returncode", "cmd", "output"]),
    (urllib.error.HTTPError("http://localhost/", 503, "busy", {}, None), ["code", "msg"]),
    (Frozen(4), ["cell"]),
    (Slotted(step=3), ["step"]),
    (OwnNew("table", "key"), ["args"]),
    (QuotesItsLock(), []),
    (ValueError("holding", threading.Lock()), []),
    (RuntimeError(Slotted(step=1)), []),
    (Batch([KeyError(1)], 7), ["shard", "message"]),
]


@pytest.mark.parametrize(("error", "fields"), AWKWARD, ids=[type(error).__name__ for error, _ in AWKWARD])
def test_awkward_exception_keeps_its_class_message_and_fields(error, fields):
    rebuilt, refusal = travel(error)
    assert (type(rebuilt), str(rebuilt), refusal) == (type(error), str(error), None)
    assert [getattr(rebuilt, field) for field in fields] == [getattr(error, field) for field in fields]


def test_exception_without_a_message_to_compare_keeps_its_class():
    assert type(travel(BrokenStr())[0]) is BrokenStr


def test_exception_that_cannot_even_be_formatted_keeps_its_class_and_text():
    assert type(travel(Bottomless("deep"))[0]) is Bottomless
    assert "Bottomless: deep\n" in pack(Bottomless("deep")).text  # Python 3.13 adds a complaint of its own


def test_deep_traceback_long_chain_and_cycle_all_arrive():
    def dive():
        dive()

    error = first = caught(dive)
    for number in range(3000):
        newer = ValueError(number)
        newer.__cause__, error = error, newer
    first.__context__ = error
    link = top = travel(error)[0]
    for _ in range(3000):
        link = link.__cause__
    assert (type(link), link.__context__) == (RecursionError, top)
    assert "in dive" in link.__notes__[-1]


def test_link_that_cannot_be_rebuilt_does_not_cost_the_others():
    class Moody(Exception):
        def __str__(self):
            return str(id(self))

    group, refusal = travel(ExceptionGroup("two", [Moody(), KeyError("k")]))
    assert ([type(member) for member in group.exceptions], refusal) == ([RemoteError, KeyError], None)
    assert str(group.exceptions[0]).startswith("Moody: ")


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.binary() | st.text() | st.builds(threading.Lock),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@st.composite
def errors(draw, depth=2):
    if depth and draw(st.booleans()):
        error = ExceptionGroup(draw(st.text()), draw(st.lists(errors(depth - 1), min_size=1, max_size=2)))
    else:
        error = draw(st.sampled_from([ValueError, KeyError, OSError, Exception]))(
            *draw(st.lists(VALUES, max_size=3))
        )
    error.detail = draw(VALUES)
    if depth:
        error.__context__ = draw(st.none() | errors(depth - 1))
        error.__cause__ = draw(st.none() | errors(depth - 1))
    return error


def shape(error):
    if error is None:
        return None
    members = [shape(member) for member in getattr(error, "exceptions", ())]
    return type(error), str(error), members, shape(error.__cause__), shape(error.__context__)


@pytest.mark.parametrize("args", [(None, "no device"), (5, None), (None, None), (None, "gone", "a.txt")])
def test_os_error_without_a_number_or_a_reason_keeps_its_class(args):
    arrived, refusal = travel(OSError(*args))
    assert (type(arrived), str(arrived), refusal) == (OSError, str(OSError(*args)), None)


@given(errors())
def test_any_tree_of_exceptions_keeps_its_shape(error):
    assert shape(travel(error)[0]) == shape(error)


@given(st.binary())
def test_damaged_class_gives_a_stand_in_with_the_text(junk):
    packed = pack(KeyError("label"))
    damaged = packed._replace(links=(packed.links[0]._replace(cls=b"\x80\x05\xff" + junk),))
    error, refusal = unpack(damaged)
    assert traceback.format_exception_only(error) == ["callsheet.RemoteError: KeyError: 'label'\n"]
    assert "UnpicklingError" in refusal
