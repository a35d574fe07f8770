"""What the core actors say to each other. Facts are in the past tense, and requests in the imperative.

A message holds values only, never a callback: an answer is another message. That keeps every exchange where
the simulator can reorder it. The messages are private, but users' stored stories quote their names, so
renaming one needs a line in `testing/_simulator/story.py`.

`task` is a task's id. `launch_id` identifies one attempt in the runtime; it is `Launch.attempt`.
"""

from enum import IntEnum
from typing import NamedTuple

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.diagnosis.hints import Hint
from callsheet._model.facts import StreamName, Usage, Yielded
from callsheet._model.files import After
from callsheet._model.inside import JoinedWorld, Request
from callsheet._model.requests import Launch
from callsheet._model.resources import Demand
from callsheet._model.serving import Address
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


# To a service


class BecameReady(NamedTuple):
    task: int
    launch: Launch
    address: Address | None
    transcript: Transcript | None = None
    """If its output said so. The collector's own word of that output may still be on its way."""


class StopService(NamedTuple):
    """Take no new calls, and end once the others have."""

    task: int


class ReviewCalls(NamedTuple):
    """Take back the calls that wait behind a slow one."""

    task: int


class CallsReturned(NamedTuple):
    """These were sent to the service's launch `service`, and have not started."""

    task: int
    service: int
    launch_ids: tuple[int, ...]


# To a generator


class OpenStream(NamedTuple):
    task: int


class ItemArrived(NamedTuple):
    task: int
    launch: Launch
    fact: Yielded


class ItemsRead(NamedTuple):
    """The reader has taken the last item that was there."""

    task: int


class ReaderIdle(NamedTuple):
    """Has the reader taken any of `unread` items? Before this timer it had taken none for `seconds`."""

    task: int
    watch: int
    unread: int
    seconds: float


# To a task that spawns or calls


class RequestArrived(NamedTuple):
    task: int
    launch: Launch
    rank: int
    request: Request | JoinedWorld


class Waits(NamedTuple):
    task: int
    child: int


class StopsWaiting(NamedTuple):
    task: int
    child: int


# To the task table itself. No task has the id 0.


class HeldUp(NamedTuple):
    """These are all the demands that only services keep from starting, each with the services' names."""

    demands: tuple[tuple[Demand, str], ...]
    holders: frozenset[int]
    """The services that have their places, whatever they demand."""
    task: int = 0


class HeldByStreams(NamedTuple):
    """These demands cannot be met while those generators wait for their readers. Each has their names."""

    demands: tuple[tuple[Demand, str], ...] = ()
    generators: tuple[int, ...] = ()
    task: int = 0


class HeldByWaiters(NamedTuple):
    """All the tasks that run are waiting, and hold what these demands need. With no demands, that is over."""

    demands: tuple[Demand, ...] = ()
    holders: tuple[int, ...] = ()
    """Those tasks, and the services that have a place."""
    task: int = 0


class BeginClosing(NamedTuple):
    """The application will spawn nothing more, and stop no service until the other tasks have ended."""

    task: int = 0


class ReleasedChild(NamedTuple):
    """Tell the submitter `Released`. It goes this way so that a waiting parent has its cores back first."""

    launch_id: int
    task: int = 0


# To the submitter, beside `Job`, `Cancel` and the facts that the monitor passes on


class Schedule(NamedTuple):
    """Start whatever can start."""


class ReviewCoreQueues(NamedTuple):
    """Take back the tasks that wait behind a slow one."""


class ReviewWorkload(NamedTuple):
    """Tell an elastic backend what waits and what is busy."""


class Released(NamedTuple):
    """Nothing of the attempt runs any more, so its cores are free."""

    launch_id: int
    seconds: float = 0.0


class Quarantined(NamedTuple):
    """The attempt is over for its task, but may still be running."""

    launch_id: int


class Loan(IntEnum):
    """Why a task lends its cores, which decides who may use them when many tasks are waiting."""

    FOR_CALLS = 1
    FOR_SUB_TASKS = 2
    TO_ALL = 3


class Lend(NamedTuple):
    """The task waits, so others may use its cores. With None, it takes them back."""

    task: int
    loan: Loan | None


class BreakDeadlock(NamedTuple):
    """Fail this task, since no waiter has a way out, unless the situation has changed meanwhile."""

    task: int
    situation: HeldByWaiters


class Hold(NamedTuple):
    """Start no more jobs, since their results would have nowhere to go. With False, go on."""

    holds: bool


class FailHeldUp(NamedTuple):
    """From now on, fail the jobs that only services keep from starting."""


# To the monitor, beside facts and the requests that it passes on


class Halt(NamedTuple):
    """Stop the attempt of a cancelled task."""

    launch_id: int
    grace: float | None


class EndService(NamedTuple):
    """End a service's attempt in good order."""

    launch_id: int


class ReadyExpired(NamedTuple):
    launch_id: int


class StopExpired(NamedTuple):
    launch_id: int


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
