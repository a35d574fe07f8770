"""What the application and a relay say to each other, beside what they pass on for the agent."""

from typing import NamedTuple

from callsheet._model.resources import Host
from callsheet._model.settings import Settings


class Assignment(NamedTuple):
    """A relay's command line. Other users can read that, so it holds no variable's value."""

    station: int
    host: str
    application: int
    """Its Dragon process id."""
    address: str
    """Of the application's queue."""
    variables: tuple[str, ...]
    """The names in the application's environment."""
    beside_application: bool
    settings: Settings


# Outside the link, since starting and stopping go on without an event loop


class Hello(NamedTuple):
    """A relay's first message."""

    address: str
    host: Host
    door: bytes
    """Where stand-ins on this node call."""
    pmix_trouble: str | None
    agent_trouble: str | None


class Dismiss(NamedTuple):
    """The application's last message. A relay waits for it, so nothing is ever sent to a vanished queue."""

    kill: bool


class Farewell(NamedTuple):
    """A relay's last message: the agent and all that it started are dead."""


# On the link


class AgentDied(NamedTuple):
    reason: str


class Casting(NamedTuple):
    """Where one stand-in is to run."""

    rank: int
    node: str
    door: bytes


class StartStandIns(NamedTuple):
    attempt: int
    castings: tuple[Casting, ...]
    mpi: bool
    dragon: bool


class Identity(NamedTuple):
    attempt: int
    rank: int
    variables: dict[str, str]


class StandInsFailed(NamedTuple):
    attempt: int
    reason: str


class PmixStranded(NamedTuple):
    """Dragon waits for ever in an MPI job that has ended, and would crash in the next."""


class ReleaseStandIns(NamedTuple):
    attempt: int


class StandInsReleased(NamedTuple):
    """Any Dragon processes that the ranks on one host started are gone."""

    attempt: int
