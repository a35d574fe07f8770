"""What the application was told of each task, held against what happened in the cluster."""

from callsheet._model.facts import Exited
from callsheet._model.failures import FailureKind
from callsheet._model.tasks import CommandResult
from callsheet.actors.call import CallActor
from callsheet.actors.task import TaskActor
from callsheet.statemachine.lifecycle import State
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.application.executing import Executing
from callsheet.testing._simulator.application.readers import Reader
from callsheet.testing._simulator.application.record import stored_value
from callsheet.testing._simulator.clusters.base import Cluster
from callsheet.testing._simulator.clusters.ranks import Rank
from callsheet.testing._simulator.clusters.scripts import WINDOW, item
from callsheet.testing._simulator.rules.attempts import check_attempts
from callsheet.testing._simulator.rules.causes import check_cause
from callsheet.testing._simulator.rules.services import check_server
from callsheet.testing._simulator.stage import Broken


def check_task(task: TaskActor, app: Application, cluster: Cluster) -> None:
    if app.was_torn_down:
        return  # the application has checked how that ended its tasks
    name = task.job.name
    ranks = [r for r in cluster.ranks.values() if r.launch.job.id == task.job.id and not r.withdrawn]
    if ranks and not all(_has_served(each, cluster) for each in app.upstream.get(task.id, ())):
        raise Broken(
            "A task waits for its dependencies", f"{name} was launched before they were DONE or ready"
        )
    if task.id in app.last_sent and any(rank.launch.attempt > app.last_sent[task.id] for rank in ranks):
        raise Broken("A cancelled call is not sent", f"{name} was")
    if isinstance(task, CallActor):  # one that did not start may have been sent again
        latest = {rank.launch.job.attempt: rank.launch.attempt for rank in ranks}
        ranks = [rank for rank in ranks if rank.started or rank.launch.attempt in latest.values()]
    is_reused = task.state is State.DONE and not ranks and app.record is not None
    is_withdrawn = isinstance(app.submitting, Executing) and task.id in app.submitting.never_to_run
    if is_withdrawn and any(rank.started for rank in ranks):
        raise Broken("A call whose future is cancelled never runs", f"{name} does")
    if task.id in app.readers and not is_reused:
        _check_stream(task, app.readers[task.id], ranks)
    if task.state is State.RUNNING and not any(rank.started or rank.lost_worker for rank in ranks):
        raise Broken("RUNNING means that it started", f"{name} has not")
    ended = task.job.id in app.woken
    for attempt in (*task.earlier, task.current_attempt) if ended else task.earlier:
        own = [rank for rank in ranks if rank.launch.job.attempt == attempt.number]
        lost = {failure.rank for failure in attempt.failures if failure.kind is FailureKind.LOST}
        for rank in own:
            if rank.slot.rank not in lost and None not in lost:
                _check_finished(task, rank)
                if app._stage.keeps_output_as_written:
                    _check_output(rank, rank.written, attempt.output(rank.slot.rank))
                    _check_output(rank, rank.complained, attempt.output(rank.slot.rank, "stderr"))
        if attempt.failure and (task.state is not State.CANCELED or attempt.number < task.job.attempt):
            check_cause(task, attempt.failure, own, app, cluster)
    if not ended:
        return
    if app.woken[task.job.id].stdout != task.current_attempt.stdout:
        raise Broken("Output is complete before the terminal state", f"{name} got more after its end")
    # A service that others keep from starting is not waited for, once it is to stop.
    is_unwanted = task.id in app.canceled or task.id in app.stopped or task.id in app.submitting.unwanted
    if task.state is State.CANCELED and not is_unwanted:
        raise Broken("Only a cancelled task is CANCELED", f"nobody cancelled {name}")
    if task.state is State.CANCELED and task._delay is None:
        for rank in (each for each in ranks if each.launch.job.attempt == task.job.attempt):
            if rank.alive or rank.remains:
                raise Broken("CANCELED means that nothing of it runs", f"{rank} does")
    # A call may have failed with its service meanwhile.
    may_fail = isinstance(task, CallActor) or any(each.kind is FailureKind.LOST for each in task.failures)
    if task.id in app.canceled and task.state is not State.CANCELED and not may_fail:
        raise Broken("A task that is cancelled in time is CANCELED", f"{name} is {task.state}")
    check_attempts(task, ranks, app, cluster)
    if task.job.plan.service is not None:
        check_server(task, [rank for rank in ranks if rank.launch.job.attempt == task.job.attempt], app)
    if app.record is not None:
        _check_reuse(task, is_reused, ranks, app, cluster)
    if task.state is State.DONE and not is_reused:
        last = [rank for rank in ranks if rank.launch.job.attempt == task.job.attempt]
        if task.job.plan.service is None:
            _check_value(task, last, app, cluster)
        else:
            _check_end_of_service(last, task.id in app.stopped)


def _check_reuse(
    task: TaskActor, is_reused: bool, ranks: list[Rank], app: Application, cluster: Cluster
) -> None:
    assert app.record is not None and app._scenario.stored is not None
    part = app._scenario._part(task.name).job.name
    is_command = app._scenario._parts[part].job.plan.program is not None
    first = next(iter(app.upstream.get(task.id, ())), None)
    takes_service = first is not None and first.job.plan.service is not None and not is_command
    is_good = part in app._scenario.stored and not takes_service
    if is_reused and not (is_good and task.value == stored_value(task)):
        raise Broken("Only a good stored value is reused", f"{task.name} got {task.value!r}")
    looks = [rank for rank in cluster.ranks.values() if rank.is_own_job]
    has_files = app._scenario._parts[part].job.files is not None
    if is_reused and has_files and ((part in cluster.amiss and part == task.name) or not looks):
        raise Broken(
            "Only a good stored value is reused", f"the files of {task.name} are not known to be the same"
        )
    is_doubtful = has_files and (
        cluster.troubled or any(each.exit_code != 0 or each.found_file_amiss for each in looks)
    )
    if ranks and is_good and not is_doubtful:
        raise Broken("A good stored value is reused", f"{task.name} was launched")
    is_worth_storing = task.state is State.DONE and task.options.key and not (is_reused or takes_service)
    if task.id in app.record.stored:
        if not is_worth_storing or app.record.stored[task.id] != task.value or task.value is None:
            raise Broken("A record stores the values of DONE tasks", f"it has a wrong one of {task.name}")
    elif is_worth_storing and not is_doubtful:
        raise Broken("A record stores the values of DONE tasks", f"it lacks that of {task.name}")


def _has_served(upstream: TaskActor, cluster: Cluster) -> bool:
    if upstream.job.plan.service is None:
        return upstream.state is State.DONE
    launches = [rank.launch for rank in cluster.ranks.values() if rank.launch.job.id == upstream.id]
    return any(all(rank.ready for rank in cluster.of(launch)) for launch in launches)


def _items_of(rank: Rank) -> list[list[str]]:
    return [item(number + 1, rank) for number in range(rank.script.yielded if rank.script else 0)]


def _check_stream(task: TaskActor, reader: Reader, ranks: list[Rank]) -> None:
    if reader.read:
        by_rank = [_items_of(rank) for rank in ranks if rank.launch.job.attempt == task.job.attempt]
        has_ranks = task.options.ranks is not None
        rows = [list(row) if has_ranks else row[0] for row in zip(*by_rank, strict=False)]
        is_whole = reader.is_finished and task.state is State.DONE
        if reader.read != (rows if is_whole else rows[: len(reader.read)]):
            raise Broken(
                "A stream has one attempt's items, in order", f"that of {task.name} gave {reader.read}"
            )
    elif reader.is_finished and task.state is State.DONE:
        raise Broken("A stream has one attempt's items, in order", f"that of {task.name} gave none")
    items = task.items
    kept = {id(each) for each in items.gathered[0]} if items is not None and items.gathered else set()
    if items is not None and not kept.isdisjoint(map(id, items.unread or ())):
        raise Broken("A reader cannot change a task's value", f"it gets the very items of {task.name}")
    if items is not None and len(items.unread or ()) > reader.gathered + WINDOW:
        raise Broken("A slow reader holds its generator back", f"{task.name} runs ahead")


def _check_end_of_service(ranks: list[Rank], was_stopped: bool) -> None:
    """An object ends well only by closing, and a program only once it has been asked to stop."""
    for rank in ranks:
        returned = rank.ready and isinstance(rank.end, Exited) and rank.end.exit_code == 0
        if not (returned if rank.launch.program is None else was_stopped):
            raise Broken("DONE means that a service was stopped in good order", f"{rank} was not")


def _check_finished(task: TaskActor, rank: Rank) -> None:
    if rank.waiting or rank.alive or rank.remains:
        raise Broken("Terminal means finished", f"{rank} has been declared over, but is not dead")
    if rank.started and State.RUNNING not in task.timeline:
        raise Broken("A task that ran has RUNNING in its history", f"{rank} ran")


def _check_output(rank: Rank, written: str, output: str) -> None:
    if output != written:
        detail = f"{rank} wrote {written!r}, but the handle has {output!r}"
        raise Broken("Output is complete before the terminal state", detail)


def _check_value(task: TaskActor, ranks: list[Rank], app: Application, cluster: Cluster) -> None:
    returned = [r for r in ranks if isinstance(r.end, Exited) and r.end.exit_code == 0 == r.exit_code]
    if not returned or len(returned) != len(returned[0].launch.slots):
        raise Broken("DONE means that every rank succeeded", f"not all of {task.job.name} did")
    if any(rank.script and rank.script.yielded_nonsense for rank in returned):
        raise Broken("DONE means that every item arrived", f"one of {task.name} did not")
    if (
        task.options.outputs
        and returned[0].found_file_amiss
        and not (returned[0].traits or task.options.ranks)
    ):
        raise Broken("DONE means that its outputs are there", f"those of {task.name} are not")
    launch = returned[0].launch
    values: list[object] = [_items_of(rank) or rank.value for rank in returned]
    if launch.program is not None:
        values = [CommandResult(0, rank.written, rank.complained) for rank in returned]
    is_streamed = task.id in app.readers and app.readers[task.id].was_opened and task.value is None
    is_changed = launch.program is not None and not app._stage.keeps_output_as_written
    if not (is_streamed or is_changed) and task.value != (values if launch.size else values[0]):
        raise Broken("A task gets its own value", f"{task.job.name} got {task.value!r}")
