"""A task as the actors and backends see it, and the requests that a backend gets."""

from collections.abc import Hashable, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

from callsheet._model.environment import Surroundings, rank_directory, rank_environment
from callsheet._model.files import Files
from callsheet._model.options import Options
from callsheet._model.resources import Demand, Slot
from callsheet._model.serving import CallsOf, ServiceSpec
from callsheet._model.torchrun import TorchrunVariables

make = tuple.__new__
"""`make(Message, (every, field))` is three times faster than `Message(...)`. Only for every task's path."""


class Program(NamedTuple):
    """What a `Command` runs. Standard input is `stdin`, or the file at `stdin_path`, or empty."""

    argv: tuple[str, ...]
    stdin: bytes | None = None
    stdin_path: str | None = None


class ShellLine(Program):
    """Its `argv` is a shell, `-c` and a line. A worker may leave out a shell that would add nothing."""

    __slots__ = ()


class ModuleText(NamedTuple):
    """One of the user's modules, as the application has it."""

    name: str
    path: str
    text: bytes | None
    contents: bytes | None
    """Its pickled members, if its file was edited before the text could be read."""
    loaded: bool
    """Whether the application has imported it."""


class PackedFunction:
    """A function, with all that a worker needs to see what the application sees."""

    __slots__ = ("edition", "pieces", "size", "texts")

    def __init__(self, pieces: tuple[Any, ...], size: int, edition: int, texts: Sequence[ModuleText]) -> None:
        self.pieces = pieces
        """What goes with each run. Only the worker looks inside."""
        self.size = size
        self.edition = edition
        """Tasks of different editions of the user's modules never share a worker."""
        self.texts = texts
        """The edition's, which only grow in number. Each host is sent them once."""

    def __len__(self) -> int:
        return self.size


@dataclass(slots=True)
class Plan:
    """What tasks that differ only in their arguments have in common.

    It is never changed. Every task reads it many times, and slots are quicker to read than a named tuple.
    """

    options: Options
    demand: Demand
    surroundings: Surroundings
    function: Sized | None
    """A `PackedFunction`; None for a command."""
    program: Program | None
    measure: bool = False
    """Whether `Exited.usage` is wanted."""
    service: ServiceSpec | None = None
    group: Hashable = None
    """As `Submitter.group_of` gave it."""


class Lineage(NamedTuple):
    """Where a task comes from that another task spawned."""

    parent: int
    ancestors: frozenset[int]
    """The tasks that hold their places while it runs: its parent, theirs, and their services."""
    depth: int
    """1 if the application spawned its parent."""
    for_service: bool
    """Whether a service is among its ancestors."""


class Job(NamedTuple):
    """One attempt at a task, ready to be placed."""

    id: int
    """The task's. It is negative for a job of the runtime's own, which belongs to no task."""
    name: str
    plan: Plan
    arguments: Sized = b""
    attempt: int = 1
    inputs: Sized = b""
    """The pickled values of the handles among the arguments."""
    files: Files | None = None
    lineage: Lineage | None = None

    @property
    def options(self) -> Options:
        return self.plan.options


class Launch(NamedTuple):
    """Start a process for each slot. `attempt` identifies them in every later request and fact."""

    attempt: int
    job: Job
    slots: tuple[Slot, ...]
    core_queue: int | None = None
    """Launches on one core queue share a core: each starts when the one before it has ended."""
    service: int | None = None
    """For a call, the id of the launch in whose processes it runs."""

    @property
    def program(self) -> Program | None:
        """What to execute; None for a function."""
        return self.job.plan.program

    @property
    def size(self) -> int | None:
        """The number of ranks; None for a task without `ranks`."""
        return None if self.job.plan.options.ranks is None else len(self.slots)

    @property
    def reports_by_output(self) -> bool:
        """Whether its errors may be only in its output. MPI functions print theirs, then call `Abort`."""
        return self.program is not None or self.job.options.mpi

    def env(self, rank: int) -> dict[str, str]:
        """Return a rank's whole environment, but for MASTER_ADDR and MASTER_PORT."""
        surroundings, slot = self.job.plan.surroundings, self.slots[rank]
        env = rank_environment(surroundings, slot, self.size)
        if self.size is not None:
            tasks_own = {**surroundings.overlay, **(slot.env or {})}
            added = torchrun_variables(self).of(rank)
            env |= {name: value for name, value in added.items() if name not in tasks_own}
        return env

    def cwd(self, rank: int) -> str:
        """Return a rank's working directory."""
        return rank_directory(self.job.plan.surroundings, self.slots[rank])


def torchrun_variables(launch: Launch) -> TorchrunVariables:
    job, hosts = launch.job, [slot.host for slot in launch.slots]
    retries = job.options.retry.times if job.options.retry else 0
    return TorchrunVariables(hosts, job.id, job.attempt, retries, job.plan.surroundings.inherited)


class Signal(NamedTuple):
    """Send a signal to every process of an attempt. One that has ended is left alone."""

    launch: Launch
    number: int
    stopping: bool = True
    """False for a signal that is only passed on from the application."""

    @property
    def attempt(self) -> int:
        return self.launch.attempt


class Inspect(NamedTuple):
    """Report `Inspected` for each rank that has not exited."""

    launch: Launch

    @property
    def attempt(self) -> int:
        return self.launch.attempt


class Withdraw(NamedTuple):
    """Report `Withdrawn` for the core queue's launches that have not started, even if there are none."""

    host: str
    core_queue: int | CallsOf


class Dismiss(NamedTuple):
    """Have a service's object close, and its ranks exit. No call is under way."""

    launch: Launch


class Answer(NamedTuple):
    """Pass one of the answers of `inside.py` to a rank, if it still runs."""

    launch: Launch
    rank: int
    answer: Any
    size: int = 0


class Ping(NamedTuple):
    """Report `Alive` if the host answers."""

    host: str


class Abandon(NamedTuple):
    """The host counts as lost: end what is left there, then report `HostUp` or a final `HostLost`."""

    host: str


class Workload(NamedTuple):
    """What an elastic backend goes by as it asks for hosts and gives them back."""

    hosts: frozenset[str] = frozenset()
    """Those that were in use for tasks when this was worked out."""
    busy: frozenset[str] = frozenset()
    waiting: tuple[tuple[Demand, int], ...] = ()
    """How many jobs of each demand would start if there were more hosts."""
    stranded: tuple[Demand, ...] = ()
    """Those of the demands that cannot be met until other hosts come."""
    unfit: frozenset[str] = frozenset()
    """Hosts that a stranded job needs fresh: they end before its timeout, or hold what may still run."""
