"""The invariants that compare what the application was told with what happened in the cluster.

Each raises `Broken` with the rule's name. Shrinking keeps to that name, so that it stays with one bug.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from callsheet._model.facts import Exited, LaunchFailed
from callsheet._model.failures import Failure, FailureKind
from callsheet._runtime.handle import Handle
from callsheet.actors.task import TaskActor
from callsheet.statemachine.lifecycle import State
from callsheet.testing._simulator.application import Application
from callsheet.testing._simulator.cluster import Cluster
from callsheet.testing._simulator.processes import Rank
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


Invariant: TypeAlias = Callable[[Moment], object]


def ending(handle: Handle[Any]) -> str:
    return str(handle.failure.kind if handle.failure else handle.state)


def moment_of(app: Application, cluster: Cluster, at_rest: bool) -> Moment:
    processes = [
        Process(r.launch.job.name, r.launch.job.attempt, r.slot.rank, r.slot.host, r.slot.gpus, r.alive)
        for r in map(cluster.ranks.__getitem__, cluster.in_start_order)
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


def check_task(task: TaskActor, app: Application, cluster: Cluster) -> None:
    name = task.job.name
    ranks = [r for r in cluster.ranks.values() if r.launch.job.id == task.job.id and not r.withdrawn]
    if ranks and any(upstream.state is not State.DONE for upstream in app.upstream_of(task)):
        raise Broken("A task waits for its dependencies", f"{name} was launched before they were DONE")
    if task.state is State.RUNNING and not any(rank.started for rank in ranks):
        raise Broken("RUNNING means that it started", f"{name} has not")
    ended = task.job.id in app.woken
    for attempt in (*task.earlier, task.current_attempt) if ended else task.earlier:
        own = [rank for rank in ranks if rank.launch.job.attempt == attempt.number]
        lost = {failure.rank for failure in attempt.failures if failure.kind is FailureKind.LOST}
        for rank in own:
            if rank.slot.rank not in lost and None not in lost:
                _check_finished(task, rank)
                if app._stage.keeps_output_as_written:
                    _check_output(rank, attempt.output(rank.slot.rank))
        if attempt.failure and (task.state is not State.CANCELED or attempt.number < task.job.attempt):
            _check_cause(task, attempt.failure, own, app, cluster)
    if not ended:
        return
    if app.woken[task.job.id].stdout != task.current_attempt.stdout:
        raise Broken("Output is complete before the terminal state", f"{name} got more after its end")
    if task.state is State.CANCELED and task.job.id not in app.canceled:
        raise Broken("Only a cancelled task is CANCELED", f"nobody cancelled {name}")
    if task.state is State.DONE:
        _check_value(task, [rank for rank in ranks if rank.launch.job.attempt == task.job.attempt])


def _check_finished(task: TaskActor, rank: Rank) -> None:
    if rank.waiting or rank.alive:
        raise Broken("Terminal means finished", f"{rank} has been declared over, but is not dead")
    if rank.started and State.RUNNING not in task.timeline:
        raise Broken("A task that ran has RUNNING in its history", f"{rank} ran")


def _check_output(rank: Rank, output: str) -> None:
    if output != rank.written:
        detail = f"{rank} wrote {rank.written!r}, but the handle has {output!r}"
        raise Broken("Output is complete before the terminal state", detail)


def _check_value(task: TaskActor, ranks: list[Rank]) -> None:
    returned = [r for r in ranks if isinstance(r.end, Exited) and r.end.exit_code == 0]
    if not returned or len(returned) != len(returned[0].launch.slots):
        raise Broken("DONE means that every rank succeeded", f"not all of {task.job.name} did")
    launch, values = returned[0].launch, [rank.value for rank in returned]
    if launch.program is None and task.value != (values if launch.size else values[0]):
        raise Broken("A task gets its own value", f"{task.job.name} got {task.value!r}")


def _check_cause(
    task: TaskActor, cause: Failure, ranks: list[Rank], app: Application, cluster: Cluster
) -> None:
    rank = next((rank for rank in ranks if rank.slot.rank == cause.rank), None)
    end = rank.end if rank else None
    match cause.kind:
        case FailureKind.DEPENDENCY:
            true = any(each.state in (State.FAILED, State.CANCELED) for each in app.upstream_of(task))
        case FailureKind.LOST:
            true = cluster.hurried or (rank.troubled if rank else cluster.troubled)
        case FailureKind.TIMEOUT | FailureKind.STALLED:
            true = rank is not None and rank.launch.attempt in cluster.overdue
        case FailureKind.LAUNCH:
            true = isinstance(end, LaunchFailed)
        case FailureKind.STOPPED:
            true = False  # being stopped never makes a rank the cause
        case _:
            true = (
                rank is not None and isinstance(end, Exited) and end.exit_code not in (0, None, -rank.signal)
            )
    if not true:
        detail = f"{task.job.name} failed as {cause.kind} ({cause}), but no such thing happened to it"
        raise Broken("A task fails only for its own, real cause", detail)


def check_stops_are_enforced(app: Application, cluster: Cluster) -> None:
    """Called when every deadline has passed. What should have been stopped may not end in its own time."""
    for rank in cluster.ranks.values():
        job = rank.launch.job
        if rank.alive and not rank.troubled and not rank.signal:
            ends = [each.end for each in cluster.of(rank.launch) if each.end]
            reasons = {
                "was cancelled": job.id in app.canceled,
                "ran out of time": job.options.timeout or job.options.stall_timeout,
                "lost a peer": any(not isinstance(end, Exited) or end.exit_code for end in ends),
            }
            for reason in filter(reasons.get, reasons):
                raise Broken("What should stop is stopped", f"{rank} {reason}, and still runs")


def check_nothing_stranded(app: Application, cluster: Cluster) -> None:
    """Called when only slow tasks are left to move. A larger job may rightly keep cores free for itself."""
    if "silent" in cluster.health.values():
        return  # a task may be waiting there, until the silence is noticed
    # By attempt, since a lost one may still be running beside its task's retry.
    launches = {r.launch.attempt: r.launch for host in cluster.health for r in cluster.tenants(host)}
    running = {launch.job.id for launch in launches.values()}
    booked = [slot for launch in launches.values() for slot in launch.slots]
    waiting = [t for t in app.table.live.values() if t.job.id not in running and t.dependencies is None]
    needs = [need for task in waiting for need in task.job.plan.demand]
    if len(needs) > len(waiting) or any(n.ranks * n.cores > 1 or n.gpus or n.cpus for n in needs):
        return
    for host in app.table.stage.hosts:
        used = sum(slot.cores for slot in booked if slot.host == host.name)
        if used < host.cores and cluster.health[host.name] == "up":
            for task, need in zip(waiting, needs, strict=True):
                if need.host in (None, host.name):
                    raise Broken(
                        "No task waits while a core is free", f"{task.job.name} could run on {host.name}"
                    )


def check_rest(app: Application, leftovers: Mapping[str, list[object]]) -> None:
    for task in app.tasks:
        if task.job.id not in app.woken:
            raise Broken("Every task ends", f"{task.job.name} stays {task.state} for ever")
    if app.asking:
        raise Broken(
            "Every waiter wakes", f"stacks() of {app.tasks[min(app.asking) - 1].job.name} is never answered"
        )
    for name, left in leftovers.items():
        if left:
            raise Broken("Nothing is left in any actor's tables", f"the {name} still holds {left}")
