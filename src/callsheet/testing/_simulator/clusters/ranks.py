"""A simulated rank, and the things that ranks and hosts can do.

What they do is named by a verb, so that a story reads as plain text and can be parsed again.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from signal import SIGKILL
from typing import NamedTuple

from callsheet._model import facts
from callsheet._model.requests import Launch
from callsheet._model.resources import Slot
from callsheet.testing._simulator.clusters.scripts import Script

VERBS = (
    "starts|is seen to run|writes|beats|returns|raises|segfaults|dies of the signal|cannot start|turns slow"
    "|turns deaf|turns unkillable|is lost track of|is reported again|is reported as crashed"
    "|is withdrawn again|gets its blocked launch|restarts|is lost for good|falls silent|comes back"
    "|reports on an unknown task|reports nonsense|blocks in its next call"
    "|gets ready|spawns a child|waits for a child|gives up waiting|cancels a child|returns early|yields"
    "|waits for all children|is taken away|joins again"
    "|complains|returns late|outgrows its memory|finds a file amiss|yields nonsense|joins a world|forks"
    "|changes its worker|gets a neighbour|nears its end|may get neighbours|gets no neighbours"
    "|runs short of processes|is short of descriptors|is misnumbered|takes a while|complains on stdout"
)


class Act(NamedTuple):
    """Something that a process does. The verb is one of `VERBS`, and reads in a story."""

    verb: str
    attempt: int
    rank: int


class HostAct(NamedTuple):
    verb: str
    host: str


class Turn(NamedTuple):
    """Real code goes on: an agent's, a worker's or a backend's. The first two fields read in a story."""

    who: str
    what: str
    kind: str
    """Turns of one kind share a drawn priority."""


class Elapsed(NamedTuple):
    """A deadline has passed: an attempt's own, or with None one that the backend was too slow for."""

    attempt: int | None


@dataclass(slots=True, eq=False)
class Rank:
    launch: Launch
    slot: Slot
    waiting: bool = True
    alive: bool = False
    started: bool = False
    announced: bool = False
    withdrawn: bool = False
    signal: int = 0
    traits: set[str] = field(default_factory=set)
    written: str = ""
    complained: str = ""
    """What it wrote to stderr."""
    error_lines: dict[facts.StreamName, str] = field(default_factory=dict)
    """Among what it wrote to each stream, or to the file that takes its place."""
    in_files: dict[facts.StreamName, str] = field(default_factory=dict)
    took_a_while: bool = False
    item: str = ""
    """In a run, the one that started last."""
    forwarded: bool = False
    """Whether a signal that the application passed on has reached it."""
    exit_code: int | None = None
    """As it really ended."""
    remains: int = 0
    """How many of its processes are alive after its own code has ended."""
    lost_worker: bool = False
    """Whether its worker died after its code had ended, and before that end was safe."""
    is_called_off: bool = False
    """Whether its agent knew of its stop in time to keep it from starting."""
    is_overdue: bool = False
    """Whether it returned only after its `timeout`."""
    is_out_of_memory: bool = False
    found_file_amiss: bool = False
    end: facts.Exited | facts.LaunchFailed | None = None
    """As it was reported."""
    troubled: bool = False
    """Whether the runtime has a reason to count it as lost."""
    was_abandoned: bool = False
    script: Script | None = None
    """None if all that it does is return."""

    # Of a service
    ready: bool = False
    in_a_world: bool = False
    dismissed: bool = False
    killed: bool = False
    """Whether its agent has sent it SIGKILL, to end one of its calls."""
    calls: list[Rank] = field(default_factory=list)
    """Those that wait or run, in the order in which they came."""

    home: Rank | None = None
    """For a call, the rank of its service in which it runs."""
    has_lent: bool = False
    """Whether it, or one of its calls, has ever waited for a child or a reader."""

    def __str__(self) -> str:
        return label(self.launch, self.slot.rank)

    @property
    def value(self) -> list[str]:
        """It can be changed, as the application's values can."""
        return value_of(self.item or str(self))

    @property
    def stack(self) -> str:
        return f'  File "{self}", line 1, in {"handler" if self.signal else "work"}\n'

    @property
    def usage(self) -> facts.Usage:
        return facts.Usage(1.0 + self.slot.rank, 100 + self.slot.rank)

    @property
    def is_own_job(self) -> bool:
        return self.launch.job.id < 0

    @property
    def doomed(self) -> bool:
        if self.killed or self.signal == SIGKILL:
            return self.home is None and "unkillable" not in self.traits  # a call dies only with its service
        return bool(self.signal) and "deaf" not in self.traits

    @property
    def is_service(self) -> bool:
        return self.launch.job.plan.service is not None

    @property
    def has_room(self) -> bool:
        """Whether a service would start another call."""
        spec = self.launch.job.plan.service
        is_serving = self.alive and self.ready and not (self.signal or self.killed)
        return spec is not None and is_serving and sum(call.alive for call in self.calls) < spec.concurrency

    @property
    def is_next_call(self) -> bool:
        home = self.home
        return (
            home is not None and home.has_room and self is next(each for each in home.calls if each.waiting)
        )

    def next_verbs(self) -> tuple[str, ...]:
        """Return what its own code may do next, which is nothing while it waits for something."""
        if self.signal == SIGKILL or self.killed or (self.home is not None and self.home.killed):
            return ()
        if self.script is not None and not self.script.is_over:
            return self.script.next_verbs()
        if not self.is_service or self.dismissed:
            return ("returns",)
        return () if self.ready else ("gets ready",)


def label(launch: Launch, rank: int | None = None) -> str:
    """Return "train", "train#2" for its second attempt, or "train#2[1]" for a rank of that."""
    job = launch.job
    if job.id < 0:
        return f"look at files {-job.id}"
    name = job.name if job.attempt == 1 else f"{job.name}#{job.attempt}"
    return name if rank is None or launch.size is None else f"{name}[{rank}]"


def value_of(name: str) -> list[str]:
    return [f"value of {name}"]
