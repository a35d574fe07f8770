"""What may happen to a worker, as its agent sees it.

There are two tables, because an agent learns two things by separate ways and in either order. The kernel
tells it whether the process lives (`Life`). The worker tells it how far the current rank has come
(`Activity`), and the last of that is often read after the death, from the worker's journal. One table
would need a state for each pair.

An event that a table does not list changes nothing, and is no error: a worker may be told to retire for
two reasons at once, or after it has died.

These are plain dictionaries, since every agent loads this module and `transitions` is slow to import.
"""

from enum import StrEnum


class Life(StrEnum):
    """Whether a worker can be used."""

    SERVING = "SERVING"
    """It may be given ranks."""
    RETIRING = "RETIRING"
    """It is given no more, and keeps its core until it is released."""
    DEAD = "DEAD"
    """Its process has been reaped, but descendants may still run."""
    RELEASED = "RELEASED"
    """Nothing of it is left, so the end of its rank can be reported."""


class LifeEvent(StrEnum):
    RETIRE = "retire"
    DIE = "die"
    RELEASE = "release"


LIFE: dict[Life, dict[LifeEvent, Life]] = {
    Life.SERVING: {LifeEvent.RETIRE: Life.RETIRING, LifeEvent.DIE: Life.DEAD},
    # There is no way back: a worker that was signalled or left unclean could harm the next task.
    Life.RETIRING: {LifeEvent.DIE: Life.DEAD},
    Life.DEAD: {LifeEvent.RELEASE: Life.RELEASED},
    Life.RELEASED: {},
}


class Activity(StrEnum):
    """How far a worker has come with the first of the ranks that it was given."""

    STARTING = "STARTING"
    """It has said nothing yet. If it dies now, it failed to start, and its ranks go to another worker."""
    IDLE = "IDLE"
    """No rank is under way. If it dies now, its ranks go to another worker."""
    CLAIMED = "CLAIMED"
    """It is about to start a program. From here on its death is the rank's, which must not run twice."""
    RUNNING = "RUNNING"
    """The rank runs, and can take a signal."""
    FINISHED = "FINISHED"
    """Its last rank has a result, which is held back until the worker and its descendants are gone."""


class ActivityEvent(StrEnum):
    CLAIM = "claim"
    START = "start"
    HOLD_RESULT = "hold result"
    REPORT_END = "report end"


# A worker does not send the start of a rank that has ended meanwhile, so an end can come in any state.
_ENDS = {ActivityEvent.HOLD_RESULT: Activity.FINISHED, ActivityEvent.REPORT_END: Activity.IDLE}
_BEGINNINGS = {ActivityEvent.CLAIM: Activity.CLAIMED, ActivityEvent.START: Activity.RUNNING}

ACTIVITY: dict[Activity, dict[ActivityEvent, Activity]] = {
    Activity.STARTING: {**_BEGINNINGS, **_ENDS},
    Activity.IDLE: {**_BEGINNINGS, **_ENDS},
    Activity.CLAIMED: {ActivityEvent.START: Activity.RUNNING, **_ENDS},
    Activity.RUNNING: {**_ENDS},
    Activity.FINISHED: {ActivityEvent.REPORT_END: Activity.IDLE},
}

UNDER_WAY = frozenset({Activity.CLAIMED, Activity.RUNNING, Activity.FINISHED})
"""The activities in which the worker's output, and its death, belong to a rank."""
