"""A simulated rank, and the things that ranks and hosts can do.

What they do is named by a verb, so that a story reads as plain text and can be parsed again.
"""

from dataclasses import dataclass, field
from signal import SIGKILL
from typing import NamedTuple

from callsheet._model import facts
from callsheet._model.requests import Launch
from callsheet._model.resources import Slot

VERBS = (
    "starts|is seen to run|writes|beats|returns|raises|segfaults|dies of the signal|cannot start|turns slow"
    "|turns deaf|turns unkillable|is lost track of|is reported again|is reported as crashed"
    "|is withdrawn again|gets its blocked launch|restarts|is lost for good|falls silent|comes back"
    "|reports on an unknown task|reports nonsense|blocks in its next call"
)


class Act(NamedTuple):
    """Something that a process does. The verb is one of `VERBS`, and reads in a story."""

    verb: str
    attempt: int
    rank: int


class HostAct(NamedTuple):
    verb: str
    host: str


class Elapsed(NamedTuple):
    """A deadline has passed: an attempt's own, or with None one that the backend was too slow for."""

    attempt: int | None


@dataclass(slots=True)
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
    end: facts.Exited | facts.LaunchFailed | None = None
    """As it was reported."""
    troubled: bool = False
    """Whether the runtime has a reason to count it as lost."""

    def __str__(self) -> str:
        return label(self.launch, self.slot.rank)

    @property
    def value(self) -> str:
        return f"value of {self}"

    @property
    def doomed(self) -> bool:
        return bool(self.signal) and ("unkillable" if self.signal == SIGKILL else "deaf") not in self.traits


def label(launch: Launch, rank: int | None = None) -> str:
    """Return "train", "train#2" for its second attempt, or "train#2[1]" for a rank of that."""
    job = launch.job
    name = job.name if job.attempt == 1 else f"{job.name}#{job.attempt}"
    return name if rank is None or launch.size is None else f"{name}[{rank}]"
