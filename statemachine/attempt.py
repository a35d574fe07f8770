"""The one table of what may happen to an attempt, as the monitor sees it.

An attempt is one try at a task. It has more phases than the task has states, because two things end at
different times: the attempt is over for its task when every rank has exited or been given up, but its cores
are free only when nothing of it can still be running.

An event that the table does not list changes nothing, since facts arrive late, twice and out of order.
What is merely known about an attempt, such as whether it wrote any output, is data and not a phase.
"""

from enum import StrEnum


class Phase(StrEnum):
    LAUNCHED = "LAUNCHED"
    """The backend has been asked to start it."""
    RUNNING = "RUNNING"
    """A rank has started."""
    STOPPING = "STOPPING"
    """The reaper has been asked to stop it, and has sent no signal yet."""
    SIGNALLED = "SIGNALLED"
    """From now on a rank's stack, or its death, may be our own doing."""
    SEALING = "SEALING"
    """Every rank has exited or been given up, and the collector is finishing the output."""
    UNCONFIRMED = "UNCONFIRMED"
    """The task has been told, but a rank that was given up may still be running."""
    RELEASED = "RELEASED"
    """Nothing of it runs, and the submitter has its cores back."""


class Event(StrEnum):
    START = "start"
    STOP = "stop"
    SIGNAL = "signal"
    LAST_EXIT = "last exit"
    REPORT_LOST = "report lost"
    RELEASE = "release"
    WITHDRAW = "withdraw"


TABLE: dict[Phase, dict[Event, Phase]] = {
    Phase.LAUNCHED: {
        Event.START: Phase.RUNNING,
        Event.STOP: Phase.STOPPING,
        Event.LAST_EXIT: Phase.SEALING,  # it could not be started, or its exit overtook its start
        Event.WITHDRAW: Phase.RELEASED,
    },
    Phase.RUNNING: {
        Event.STOP: Phase.STOPPING,
        Event.LAST_EXIT: Phase.SEALING,
    },
    # A task can be cancelled while it waits in a core queue, so these two can still be withdrawn.
    Phase.STOPPING: {
        Event.SIGNAL: Phase.SIGNALLED,
        Event.LAST_EXIT: Phase.SEALING,
        Event.WITHDRAW: Phase.RELEASED,
    },
    Phase.SIGNALLED: {
        Event.LAST_EXIT: Phase.SEALING,
        Event.WITHDRAW: Phase.RELEASED,
    },
    Phase.SEALING: {
        Event.RELEASE: Phase.RELEASED,
        Event.REPORT_LOST: Phase.UNCONFIRMED,
    },
    Phase.UNCONFIRMED: {
        Event.RELEASE: Phase.RELEASED,
    },
    Phase.RELEASED: {},
}

BEING_STOPPED = frozenset({Phase.STOPPING, Phase.SIGNALLED})
"""The phases in which the reaper has the attempt, and must be told when it is gone."""
OVER = frozenset({Phase.SEALING, Phase.UNCONFIRMED, Phase.RELEASED})
"""The phases in which no fact can change the verdict any more."""
