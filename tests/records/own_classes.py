"""A sweep whose values and arguments are callsheet's own classes: `python own_classes.py DIR`.

Records name classes by module, in stored values and in fingerprints, so moving one can silently rerun
tasks. This script wrote `format-1-classes` and `format-2`, each when its format was new, so what it spawns
must not change. It prints the keys that really ran, once it has checked every value.
"""

import asyncio
import collections
import dataclasses  # noqa: F401 - for the compiled code
import enum  # noqa: F401
import os
import socket
import sys
import tempfile

socket.gethostname = lambda: "node1"

import numpy  # noqa: E402

import callsheet  # noqa: E402
from callsheet import Command, Runtime, Task  # noqa: E402
from callsheet.backends import Host, Slot  # noqa: E402

FAILURE = callsheet.Failure(callsheet.FailureKind.RAISED, "boom", rank=1)
VALUES = {
    "result": callsheet.CommandResult(0, "out", "err"),
    "failure": FAILURE,
    "kind": callsheet.FailureKind.LOST,
    "state": callsheet.State.DONE,
    "retry": callsheet.Retry(2, on=[KeyError, "lost"]),
    "ranks": callsheet.Ranks(2, env={"A": "1"}),
    "task": Task(abs, (-1,), timeout=5, env={"A": "1"}),
    "command": Command(["ls"], ranks=[callsheet.Ranks(1)]),
    "line": callsheet.Line(0, "node1", "stdout", 1.0, "text"),
    "event": callsheet.Event(1, "name", callsheet.State.NEW, 1.0, 0),
    "attempt": callsheet.Attempt(1, ("node1",), 1.0, 2.0, (FAILURE,), None),
    "host": Host("node1", 2),
    "slot": Slot(0, "node1"),
    "class": callsheet.Failure,
    "containers": [{1: "a", "b": 2}, {3, 4}, collections.Counter("aab"), collections.OrderedDict(b=1, a=2)],
}

# Compiled under a name of its own, so that no stored code holds a path of the machine that made it.
exec(
    compile(
        """
@dataclasses.dataclass
class Point:
    x: int

Colour = enum.Enum("Colour", "red green")

def same(value):
    return value

def local():
    class Wrapper(callsheet.CommandResult):
        __slots__ = ()
    return Wrapper(3, "", "")

def scaled(factor):
    return lambda x: helper(x) * factor

def helper(x):
    return x + 1
""",
        "sweep.py",
        "exec",
    )
)
script = sys.modules[__name__]


async def sweep(folder):
    async with Runtime("local", cores=2, record=folder) as rt:
        handles = {}

        def spawn(key, fn, *args, **options):
            handles[key] = rt.spawn(Task(fn, args, key=key, **{"version": 1, **options}))
            return handles[key]

        for name, value in {**VALUES, "point": script.Point(1), "colour": script.Colour.red}.items():
            made = spawn(f"make/{name}", script.same, value)
            assert await made == value
            assert await spawn(f"take/{name}", script.same, made) == value

        echo = handles["echo"] = rt.spawn(Command(["echo", "hello"], key="echo"))
        ranks = handles["ranks"] = rt.spawn(Command("echo $RANK", shell=True, ranks=2, key="ranks"))
        assert await spawn("take/echo", getattr, echo, "stdout", version=None) == "hello\n"
        assert await spawn("take/outputs", len, ranks, version=None) == 2
        assert await spawn("after", int, after=[echo, ranks], version=None) == 0
        assert type(await spawn("context", callsheet.context)) is callsheet.Context
        assert await spawn("settings", callsheet.Settings) == callsheet.Settings()
        error = await spawn("error", callsheet.TaskTimeout, "late", [FAILURE])
        assert (type(error), error.failure) == (callsheet.TaskTimeout, FAILURE)
        assert await spawn("array", sum, numpy.arange(4), version=None) == 6

        # These hold bytecode, which belongs to one version of Python.
        if sys.version_info[:2] == (3, 11):
            assert isinstance(await spawn("3.11/local", script.local), callsheet.CommandResult)
            assert await spawn("3.11/closure", script.scaled(3), 1, version=None) == 6
            assert await spawn("3.11/function", callable, script.helper, version=None)
    print([key for key, handle in handles.items() if handle.attempts])


if __name__ == "__main__":
    folder = os.path.abspath(sys.argv[1])
    os.chdir(tempfile.gettempdir())
    sys.argv = ["sweep.py"]
    asyncio.run(sweep(folder))
