"""Whether what a task is said to have failed for really happened.

A check may be made at any time after the failure, so each rests on what stays true once it has happened.
"""

from collections import Counter

from callsheet._model.facts import Exited, LaunchFailed
from callsheet._model.failures import Failure, FailureKind
from callsheet.actors.call import CallActor
from callsheet.actors.submitter.counted import counts_of, total_of
from callsheet.actors.submitter.placement import fits_beside
from callsheet.actors.task import TaskActor
from callsheet.statemachine.lifecycle import State
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.clusters.base import NO_HOST_COMES, Cluster
from callsheet.testing._simulator.clusters.ranks import Rank
from callsheet.testing._simulator.clusters.scripts import ITEM_BYTES
from callsheet.testing._simulator.failing_hooks import FailingSubmitter
from callsheet.testing._simulator.stage import Broken


def check_cause(
    task: TaskActor, cause: Failure, ranks: list[Rank], app: Application, cluster: Cluster
) -> None:
    if isinstance(task, CallActor) and _is_from_its_service(task, cause, app, cluster):
        return
    rank = next((rank for rank in ranks if rank.slot.rank == cause.rank), None)
    end = rank.end if rank else None
    may_go_again = isinstance(task, CallActor) or cluster.were_taken
    match cause.kind:
        case FailureKind.DEPENDENCY:
            true = any(map(_is_of_no_use, app.upstream.get(task.id, ())))
        case FailureKind.LOST if "outputs could not be checked" in cause.message:
            looks = [each for each in cluster.ranks.values() if each.is_own_job]
            true = bool(task.options.outputs) and (
                cluster.troubled or any(each.exit_code != 0 for each in looks)
            )
        case FailureKind.LOST if rank is None or (may_go_again and not rank.started):
            true = cluster.troubled  # the launch that was lost may never have come this far
        case FailureKind.LOST:
            true = cluster.hurried or any(each and each.troubled for each in (rank, rank and rank.home))
        case FailureKind.PREEMPTED:
            # What had not started has lost nothing, and goes elsewhere.
            was_called_off = all(isinstance(each.end, Exited) and not each.started for each in ranks)
            true = cause.host in cluster.were_taken and not (ranks and was_called_off and not cluster.hurried)
        case FailureKind.LAUNCH if cause.message == NO_HOST_COMES:
            true = cluster.troubled or (cluster.has_brief_hosts and bool(task.options.timeout))
        case FailureKind.LAUNCH if "() failed, not the task" in cause.message:
            if not (true := cause.message.startswith(FailingSubmitter.__name__)):  # which fails on purpose
                raise Broken("No hook raises", f'for the task "{task.name}", {cause.message}')
        case FailureKind.TIMEOUT | FailureKind.STALLED:
            true = rank is not None and rank.launch.attempt in cluster.overdue
            # A timer may fire just after the end, and then the work has been done in time.
            true = true and not all(map(_is_known_to_have_ended_in_time, ranks))
            # A server's time to stop is the reaper's grace, which may run out at any step.
            true = true or (task.id in app.stopped and "after SIGTERM" in cause.message)
        case FailureKind.LAUNCH:
            was_refused = isinstance(end, Exited) and end.problem is not None and not (rank and rank.started)
            true = isinstance(end, LaunchFailed) or was_refused or _has_no_room(task, cause, app, cluster)
        case FailureKind.CRASHED if "out of step" in cause.message:
            true = (task.options.mpi or any(each.in_a_world for each in ranks)) and any(
                each.home in ranks and each.started for each in cluster.ranks.values()
            )
        case FailureKind.MEMORY:
            true = rank is not None and rank.is_out_of_memory
        case FailureKind.OUTPUT:
            true = app._scenario._part(task.name).job.name in cluster.amiss
        case FailureKind.SERIALIZATION:
            scripts = [each.script for each in ranks if each.script]
            is_too_much = ITEM_BYTES * sum(each.yielded for each in scripts) > app.table.settings.value_bytes
            true = is_too_much or bool(rank and rank.script and rank.script.yielded_nonsense)
        case FailureKind.STOPPED:
            true = False  # being stopped never makes a rank the cause
        case _:
            true = (
                rank is not None and isinstance(end, Exited) and end.exit_code not in (0, None, -rank.signal)
            )
            true = true or bool(rank and rank.lost_worker)
            true = true or (task.job.plan.service is not None and _left_unasked(ranks))
    if not true:
        detail = f"{task.job.name} failed as {cause.kind} ({cause}), but no such thing happened to it"
        raise Broken("A task fails only for its own, real cause", detail)


def _is_known_to_have_ended_in_time(rank: Rank) -> bool:
    end, timeout = rank.end, rank.launch.job.options.timeout
    if rank.signal or rank.lost_worker or rank.troubled or rank.exit_code != 0 or not isinstance(end, Exited):
        return False
    # Some backends cannot tell whether a signal that was on its way has ended it.
    return end.stopped is not None and (timeout is None or end.seconds <= timeout)


def _is_of_no_use(upstream: TaskActor) -> bool:
    is_service = upstream.job.plan.service is not None
    return upstream.state.terminal and (is_service or upstream.state is not State.DONE)


def _left_unasked(ranks: list[Rank]) -> bool:
    """Whether a server exited with code 0, which is a failure unless it was asked to stop."""
    return all(isinstance(rank.end, Exited) and rank.end.exit_code == 0 for rank in ranks)


def _is_from_its_service(call: CallActor, cause: Failure, app: Application, cluster: Cluster) -> bool:
    service = call.service
    if any(cause == attempt.failure for attempt in (*service.earlier, service.current_attempt)):
        return True  # which is checked as the service's own
    if cause.kind is not FailureKind.DEPENDENCY:
        return False
    if "in a circle" in cause.message:
        return _some_service_was_full_of_waiters(cluster)
    came_after_stop = call.id > app.stopped.get(service.id, call.id)
    return service.cancel_requested or came_after_stop


def _some_service_was_full_of_waiters(cluster: Cluster) -> bool:
    waiters = Counter(rank.home for rank in cluster.ranks.values() if rank.has_lent and rank.home)
    return any(
        (spec := home.launch.job.plan.service) is not None and count >= spec.concurrency
        for home, count in waiters.items()
    )


def _has_no_room(task: TaskActor, cause: Failure, app: Application, cluster: Cluster) -> bool:
    """Whether it does not fit beside the tasks that its failure names, wherever they may have been put."""
    named = [each for each in app.tasks if f'"{each.name}"' in cause.message]
    ids = {each.id for each in named}
    slots = [rank.slot for rank in cluster.ranks.values() if rank.launch.job.id in ids]
    launched = {rank.launch.job.id for rank in cluster.ranks.values()}
    if named and cluster.troubled:
        return True  # it may need what has been lost too
    if any(each.id not in launched or each.job.attempt > 1 for each in named):
        return True  # the submitter knows of a launch before the cluster does
    demand, stage = task.job.plan.demand, app.table.stage
    taken = sum((Counter(dict(counts_of(each.job.plan.demand))) for each in named), Counter[str]())
    if any(taken[name] + count > total_of(name, stage.resources) for name, count in counts_of(demand)):
        return True
    return not fits_beside(demand, stage.hosts, slots)
