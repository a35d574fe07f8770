"""What the application, a node agent and its workers say to each other.

Requests are in the imperative and answers in the past tense. Agents also send facts (`_model/facts.py`),
and take `Ping` and `Withdraw`, as they are. A kind that is sent for every task, or many times in one,
belongs in `rows.FAST_KINDS` too.

`launch_id` is what facts and requests call `attempt`: the id of one try at a task, within its runtime.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from callsheet._model.environment import Surroundings
from callsheet._model.files import Files
from callsheet._model.memory import Size
from callsheet._model.requests import ModuleText
from callsheet._model.resources import Slot
from callsheet._model.serving import CallsOf, ServiceSpec
from callsheet._model.settings import Settings

# From the application to an agent


class AgentConfig(NamedTuple):
    """An agent's command line."""

    link: int
    """The descriptor of its socket to its parent, which is the application or a relay."""
    parent: int
    host: str
    settings: Settings
    remote: bool
    """Whether variables that describe a host come from the agent's environment, not the application's."""
    grace: float
    """The runtime's. The agent needs it only if the application goes while a job is being ended."""


class Setup(NamedTuple):
    """All that decides which worker can take a rank, and what the rank sees there."""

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
    service: ServiceSpec | None = None
    memory: Size | None = None
    memory_as_typed: str = ""
    """So that two limits of one size in different words make different setups."""
    depth: int = 0
    """More than that of any task which may be waiting for it. The deepest get workers first."""


class StartRank(NamedTuple):
    """Run one rank of a launch. The agent passes this on to a worker unchanged."""

    launch_id: int
    core_queue: Hashable
    setup: bytes
    """A pickled `Setup`. Many tasks share it, and bytes are compared and looked up without being loaded."""
    work: Any
    """A `Program`, or the fields of a `FunctionPieces`."""
    arguments: Any
    inputs: Any
    task_id: int
    number: int
    """Which attempt at the task this is, from 1."""
    files: Files | None = None


class StartCall(NamedTuple):
    """Run a call on one rank of a service. The agent passes this on to the worker unchanged."""

    launch_id: int
    calls: CallsOf
    work: Any
    arguments: Any
    inputs: Any
    task_id: int
    number: int
    name: str
    stall_timeout: float | None


class CloseService(NamedTuple):
    """Close the object and exit. The agent passes this on too."""

    calls: CallsOf


class ToRank(NamedTuple):
    """One of the answers of `_model/inside.py`. The agent passes it on by the worker's line."""

    launch_id: int
    core_queue: Hashable
    answer: Any


class FunctionPieces(NamedTuple):
    """The names of what is in `PackedFunction.pieces`."""

    function: Any
    """Its payload, which is empty if the function travels with its arguments."""
    state: Any
    """What the application has changed in the modules that the function reaches."""
    initializer: Any
    notices: Any


class ModuleTexts(NamedTuple):
    """More of an edition's modules. The agent passes them on to each worker of that edition."""

    edition: int
    texts: tuple[ModuleText, ...]


class SignalRank(NamedTuple):
    """Signal a rank's processes. With `stopping`, a rank that has not started never will."""

    launch_id: int
    core_queue: Hashable
    number: int
    stopping: bool


class InspectRank(NamedTuple):
    """Answer with `Inspected`, even if the rank is not running."""

    launch_id: int
    core_queue: Hashable
    rank: int


class ReservePort(NamedTuple):
    """Answer with `PortReserved` or `LaunchFailed`, and hold the port until `ReleasePort`."""

    launch_id: int


class ReleasePort(NamedTuple):
    launch_id: int


class OpenDirect(NamedTuple):
    """Lend an idle worker or service to the application: see `direct.py`. The agent passes this on to it."""

    socket: Any
    """A `Blob`."""
    like: StartRank | StartCall
    """All the calls are like this one, but for their ids, arguments and inputs, and a service's methods."""


class EndDirect(NamedTuple):
    """The application has shut the socket, and the worker is the agent's again."""

    answered: int
    """How many calls it has answered there."""
    unanswered: StartRank | StartCall | None


class Leave(NamedTuple):
    """The host is being taken away. Answer with `JobSignalled`, ask each rank to stop, and start no other."""


class Gauge(NamedTuple):
    """Say what the running ranks use now, with `Gauged`."""

    question: int


class Reading(NamedTuple):
    launch_id: int
    cpu_seconds: float
    memory: int


class Gauged(NamedTuple):
    question: int
    readings: tuple[Reading, ...]
    """One for each rank."""
    clock: float
    """When it was, comparable only on its host."""
    cost: float
    """The CPU seconds that looking took."""


class KillAgent(NamedTuple):
    """For a relay on a stream: end the agent with all that it started, and then the stream."""


# From an agent to the application


class Greeting(NamedTuple):
    """An agent's first message."""


class JobSignalled(NamedTuple):
    """The batch job is being ended, which may be the true cause of any end that is reported after this."""


class RecallDirect(NamedTuple):
    """Answer with `EndDirect`, unless that is on its way. A service is sent it too, on its line."""


class Returned(NamedTuple):
    """A short form of `Exited`, for a function without ranks that gave a value."""

    launch_id: int
    seconds: float
    payload: Any
    cpu_seconds: float | None
    """None if it was not measured."""
    peak_memory: int


class PortReserved(NamedTuple):
    launch_id: int
    port: int


# From a relay to the application


class AgentDied(NamedTuple):
    """It follows the last of the agent's messages."""

    reason: str


class ResultKey(NamedTuple):
    """What a rank's result is known by while it crosses a `flow.Link`, perhaps in pieces."""

    launch_id: int
    rank: int


# Between a worker and its agent

# The phases of a rank, in order. They are plain numbers, since an enum is slow to pickle.
NOT_BEGUN = 0
CLAIMED = 1
"""The worker is about to start a program, or has found that it cannot start a function."""
STARTED = 2
SERVING = 3
"""A service is ready. The rows of its reports are then about its calls, each in one of two forms.

A start is `(launch_id,)`. An end is `(launch_id, seconds, clock, exit_code, payload, failed)`.
"""


class Report(NamedTuple):
    """A worker's news: some messages, and how far the rank after them has come.

    The agent may get the same news twice, from the socket and from the journal. So a worker's messages
    are numbered from 0, and `first` is the number of the first one here.
    """

    first: int
    rows: Any
    """The messages, each a `Finished` as a plain tuple."""
    phase: int


class Finished(NamedTuple):
    """In a `Report`: the first of the worker's ranks has ended."""

    seconds: float
    clock: float
    """When it ended, by `time.monotonic`."""
    exit_code: int | None
    payload: Any
    """A function's pickled value, or a pickled `Problem`. A program has one only if it has files."""
    failed: bool
    """Whether the payload is a `Problem`."""
    started: bool
    last: bool
    """Whether the worker is unfit for another rank, and will exit."""
    cpu_seconds: float | None = None
    """None if it was not measured, and then the next two mean nothing."""
    peak_memory: int = 0
    worker_cpu_seconds: float = 0.0
    """Since the worker started, so that the agent can work out the share of a later rank that crashes."""

    @property
    def lacked_process(self) -> bool:
        """Whether the host had no process to spare for its program, so that it can be tried again."""
        return self.exit_code is None and self.payload is None


class DrainPipes(NamedTuple):
    """The worker's pipes hold something of the rank that is ending. It waits for `PipesDrained`."""


class PipesDrained(NamedTuple):
    """The agent has read all that the rank wrote."""


class OpenLine(NamedTuple):
    """Here is a second socket, for what the worker must hear while a rank runs."""

    socket: Any
    """A `Blob`, which is how descriptors travel."""


class CatchUp(NamedTuple):
    """Like `DrainPipes`, from a service. The answer comes by the line, once the application has room."""


class LeftDirect(NamedTuple):
    """A service's answer to `RecallDirect`: it has answered all the calls that it took, and takes no more."""

    answered: int


class InterruptCall(NamedTuple):
    launch_id: int


class ShowCall(NamedTuple):
    """Answer with `Inspected`."""

    launch_id: int
