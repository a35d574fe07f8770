"""What the application, a node agent and its workers say to each other, beside facts.

The messages that every task needs are plain tuples, which pickle ten times faster than named ones.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

from callsheet._model.environment import Surroundings
from callsheet._model.requests import ModuleText
from callsheet._model.resources import Slot

Run: TypeAlias = tuple[int, Hashable, bytes, Any, Any, Any, int, int]
"""To an agent, and on to a worker: attempt, core queue, pickled `Setup`, a `PackedFunction`'s pieces or a
`Program`, arguments, inputs, task id and attempt number."""

Returned: TypeAlias = tuple[int, float, Any, tuple[float, int] | None]
"""From an agent, for a task without ranks that succeeded: attempt, seconds, pickled value, usage."""

Finished: TypeAlias = tuple[float, float, int | None, Any, bool, bool, tuple[float, int, float] | None]
"""From a worker: seconds, clock, exit code, payload, whether the payload is a `Problem`, whether
the worker will now exit, and its meter's reading."""

# From a worker
CLAIMED = 1
"""It is about to start its next run's program."""
STARTED = 2
"""Its next run is running."""
DRAIN = 3
"""Its pipes hold something of the run that is ending. It waits for DRAINED."""
# To a worker
DRAINED = 4


class Setup(NamedTuple):
    """All that decides which worker can take a run, and what it sees."""

    surroundings: Surroundings
    slot: Slot
    size: int | None
    is_program: bool
    fresh: bool
    mpi: bool = False
    measure: bool = False
    stall_timeout: float | None = None
    rendezvous: tuple[tuple[str, str], ...] = ()
    """Variables that introduce the ranks of one attempt to each other."""
    edition: int = 0
    """Of the user's modules."""


class ModuleTexts(NamedTuple):
    """More of an edition's modules: to an agent, and on to each worker of that edition."""

    edition: int
    texts: tuple[ModuleText, ...]


class SignalRank(NamedTuple):
    attempt: int
    core_queue: Hashable
    number: int
    stopping: bool


class InspectRank(NamedTuple):
    attempt: int
    core_queue: Hashable
    rank: int


class ReservePort(NamedTuple):
    attempt: int


class PortReserved(NamedTuple):
    attempt: int
    port: int


class ReleasePort(NamedTuple):
    attempt: int


class Greeting(NamedTuple):
    """An agent's first message."""
