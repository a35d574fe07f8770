"""What the core actors say to each other. Private: facts are in the past tense, requests imperative."""

from collections.abc import Callable
from typing import NamedTuple

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.diagnosis.hints import Hint
from callsheet._model.facts import StreamName, Usage
from callsheet._model.requests import Launch
from callsheet._model.transcript import Transcript

# To a task


class Cancel(NamedTuple):
    """Passed on to the submitter, which knows where the task is."""

    task: int
    grace: float | None = None


class AskStacks(NamedTuple):
    task: int
    reply: Callable[[dict[int, str]], None]


class Began(NamedTuple):
    task: int
    launch: Launch


class OutputGrew(NamedTuple):
    task: int
    launch: Launch
    transcript: Transcript


class Ended(NamedTuple):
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
    upstream: int
    """Its position among the task's dependencies."""


class CacheAnswered(NamedTuple):
    """A record has been consulted. Unless it had the task's value, the task is to run."""

    task: int
    found: bool
    value: object = None


class DelayExpired(NamedTuple):
    task: int


# To the submitter, beside `Job`, `Cancel` and the facts that the monitor passes on


class Schedule(NamedTuple):
    pass


class ReviewCoreQueues(NamedTuple):
    pass


class Released(NamedTuple):
    """Nothing of the attempt runs any more."""

    attempt: int
    seconds: float = 0.0


class Quarantined(NamedTuple):
    """The attempt is over for its task, but may still be running."""

    attempt: int


# To the monitor, beside facts and the requests that it passes on


class Halt(NamedTuple):
    attempt: int
    grace: float | None


class Forward(NamedTuple):
    """Pass the application's signal on to every attempt that is running."""

    number: int


class Survey(NamedTuple):
    attempt: int
    reply: Callable[[dict[int, str]], None]


class SurveyExpired(NamedTuple):
    attempt: int


class TimeoutExpired(NamedTuple):
    attempt: int


class StallExpired(NamedTuple):
    attempt: int
    signs_of_life: int


class BackendBroke(NamedTuple):
    """It said something that could be about any of its attempts."""

    error: Exception


class Sweep(NamedTuple):
    pass


class KillUnconfirmed(NamedTuple):
    attempt: int


class Sealed(NamedTuple):
    attempt: int
    transcript: Transcript | None
    hints: dict[int, Hint]


# To the reaper


class Stop(NamedTuple):
    launch: Launch
    grace: float
    inspect: bool = False
    linger: bool = False


class Answered(NamedTuple):
    """Every rank has said where it is."""

    attempt: int


class Gone(NamedTuple):
    attempt: int


class LingerExpired(NamedTuple):
    attempt: int


class InspectionExpired(NamedTuple):
    attempt: int


class GraceExpired(NamedTuple):
    attempt: int


class KillExpired(NamedTuple):
    attempt: int


# To the collector


class Collect(NamedTuple):
    launch: Launch
    rank: int
    stream: StreamName
    data: bytes


class Seal(NamedTuple):
    """No more output follows."""

    attempt: int
