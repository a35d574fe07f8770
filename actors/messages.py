"""What the core actors say to each other. Facts are in the past tense, and requests in the imperative.

A message holds values only, never a callback: an answer is another message. That keeps every exchange where
the simulator can reorder it. The messages are private, but users' stored stories quote their names, so
renaming one needs a line in `testing/_simulator/story.py`.

`task` is a task's id. `launch_id` identifies one attempt in the runtime; it is `Launch.attempt`.
"""

from typing import NamedTuple

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.diagnosis.hints import Hint
from callsheet._model.facts import StreamName, Usage
from callsheet._model.files import After
from callsheet._model.requests import Launch
from callsheet._model.transcript import Transcript

# To a task


class Cancel(NamedTuple):
    """The task passes it on to the submitter, which knows where the task is."""

    task: int
    grace: float | None = None


class AskStacks(NamedTuple):
    """Find out where each rank is. The answer is `StacksArrived`, unless the task ends first."""

    task: int


class StacksArrived(NamedTuple):
    """It answers everyone who is asking about the task."""

    task: int
    stacks: dict[int, str]


class Began(NamedTuple):
    """An attempt's first rank has started."""

    task: int
    launch: Launch


class OutputGrew(NamedTuple):
    task: int
    launch: Launch
    transcript: Transcript


class Ended(NamedTuple):
    """An attempt is over and its output is complete. It succeeded unless there is a verdict."""

    task: int
    launch: Launch
    seconds: float | None
    """None if no rank started."""
    value: object = None
    verdict: Verdict | None = None
    transcript: Transcript | None = None
    usage: Usage | None = None


class Dropped(NamedTuple):
    """The task left the queue without running: cancelled, or with a verdict on why it cannot run."""

    task: int
    verdict: Verdict | None = None


class UpstreamEnded(NamedTuple):
    task: int
    position: int
    """Which of the task's dependencies it was."""


class CacheAnswered(NamedTuple):
    """The result cache has been consulted. Unless it found the task's value, the task is to run."""

    task: int
    entry: object
    """It comes with the answer, so that a task that is cancelled first is not recorded as reused."""
    found: bool
    value: object = None


class FilesChecked(NamedTuple):
    """The files of an attempt that ended well have been looked at, or `after` says why they could not be."""

    task: int
    value: object
    after: After | str


class DelayExpired(NamedTuple):
    """It is time for the next attempt."""

    task: int


# To the submitter, beside `Job`, `Cancel` and the facts that the monitor passes on


class Schedule(NamedTuple):
    """Start whatever can start."""


class ReviewCoreQueues(NamedTuple):
    """Take back the tasks that wait behind a slow one."""


class Released(NamedTuple):
    """Nothing of the attempt runs any more, so its cores are free."""

    launch_id: int
    seconds: float = 0.0


class Quarantined(NamedTuple):
    """The attempt is over for its task, but may still be running."""

    launch_id: int


# To the monitor, beside facts and the requests that it passes on


class Halt(NamedTuple):
    """Stop the attempt of a cancelled task."""

    launch_id: int
    grace: float | None


class Forward(NamedTuple):
    """Pass the application's signal on to every attempt that is running."""

    number: int


class Survey(NamedTuple):
    """Ask an attempt's ranks for their stacks, and tell the task `StacksArrived`."""

    launch_id: int
    task: int


class SurveyExpired(NamedTuple):
    launch_id: int


class TimeoutExpired(NamedTuple):
    launch_id: int


class StallExpired(NamedTuple):
    launch_id: int
    signs_of_life: int
    """How many there had been when the timer was set. Any more since then make it stale."""


class BackendBroke(NamedTuple):
    """The backend said something malformed, which could be about any of its attempts."""

    error: Exception


class Sweep(NamedTuple):
    """Look for silent hosts, and for attempts that never started."""


class KillUnconfirmed(NamedTuple):
    launch_id: int


class Sealed(NamedTuple):
    """The collector has all of an attempt's output. `hints` are by rank."""

    launch_id: int
    transcript: Transcript | None
    hints: dict[int, Hint]


# To the reaper


class Stop(NamedTuple):
    launch: Launch
    grace: float
    inspect: bool = False
    """Whether to ask the ranks for their stacks before they are signalled."""
    linger: bool = False
    """Whether to give the ranks a moment to end by themselves first."""


class Answered(NamedTuple):
    """Every rank has said where it is."""

    launch_id: int


class Gone(NamedTuple):
    """The attempt needs no more stopping."""

    launch_id: int


class LingerExpired(NamedTuple):
    launch_id: int


class InspectionExpired(NamedTuple):
    launch_id: int


class GraceExpired(NamedTuple):
    launch_id: int


class KillExpired(NamedTuple):
    launch_id: int


# To the collector


class Collect(NamedTuple):
    launch: Launch
    rank: int
    stream: StreamName
    data: bytes


class Seal(NamedTuple):
    """No more output follows. The answer is `Sealed`."""

    launch_id: int
    wants_hints: bool = True
