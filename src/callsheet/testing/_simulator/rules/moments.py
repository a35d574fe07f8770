"""What a user's own invariants see."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from callsheet._runtime.handle import Handle
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.clusters.base import Cluster
from callsheet.testing._simulator.stage import Broken


class Process(NamedTuple):
    """A simulated rank that has started."""

    task: str
    attempt: int
    rank: int
    host: str
    gpus: tuple[str, ...]
    alive: bool


class Moment(NamedTuple):
    """What an invariant sees."""

    handles: Mapping[str, Handle[Any]]
    """The tasks spawned so far, by name. They can be read, but not awaited."""
    processes: Sequence[Process]
    """In the order they started."""
    at_rest: bool
    """Whether nothing more will happen."""


class Replay(Moment):
    """The end of a story."""

    skipped: tuple[str, ...] = ()
    """The lines whose steps were not possible."""


Invariant: TypeAlias = Callable[[Moment], object]


def ending(handle: Handle[Any]) -> str:
    return str(handle.failure.kind if handle.failure else handle.state)


def moment_of(app: Application, cluster: Cluster, at_rest: bool) -> Moment:
    processes = [
        Process(r.launch.job.name, r.launch.job.attempt, r.slot.rank, r.slot.host, r.slot.gpus, r.alive)
        for r in map(cluster.ranks.__getitem__, cluster.in_start_order)
        if not r.is_own_job
    ]
    return Moment(app.handles, processes, at_rest)


def check_users(invariants: Sequence[Invariant], app: Application, cluster: Cluster, at_rest: bool) -> None:
    moment = moment_of(app, cluster, at_rest)
    for invariant in invariants:
        name = getattr(invariant, "__name__", repr(invariant))
        try:
            holds = invariant(moment)
        except AssertionError as error:
            raise Broken(name, str(error)) from error
        if holds is not None and not holds:
            raise Broken(name, f"it returned {holds!r}")
