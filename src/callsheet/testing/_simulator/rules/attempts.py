"""What an ended task says of its attempts: where and when each ran, why it failed, and what followed."""

from itertools import pairwise

from callsheet._model.attempt import Attempt
from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.diagnosis.wording import deserves_retry
from callsheet._model.facts import Exited, Usage
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.memory import Size
from callsheet._model.options import Options
from callsheet._model.resources import demand_of
from callsheet.actors.call import CallActor
from callsheet.actors.task import TaskActor
from callsheet.statemachine.lifecycle import State
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.clusters.base import LONG, Cluster
from callsheet.testing._simulator.clusters.ranks import Rank
from callsheet.testing._simulator.rules.reasons import check_reason
from callsheet.testing._simulator.rules.room import Room
from callsheet.testing._simulator.stage import Broken

_TRUE_ACCOUNT = "An attempt's account is true"
_MOST_BYTES_KEPT = 1024


def check_attempts(task: TaskActor, ranks: list[Rank], app: Application, cluster: Cluster) -> None:
    attempts = (*task.earlier, task.current_attempt)
    by_number = {each.number: [r for r in ranks if r.launch.job.attempt == each.number] for each in attempts}
    times = [time for _, time in task.history]
    if list(by_number) != list(range(1, len(attempts) + 1)) or times != sorted(times):
        raise Broken(_TRUE_ACCOUNT, f"{task.name} has the attempts {list(by_number)}, and {task.history}")
    if task.attempts != tuple(each for each in attempts if each.hosts):
        raise Broken(_TRUE_ACCOUNT, f"{task.name} does not list just those that had a place")
    for attempt in attempts:
        own = by_number[attempt.number]
        _check_place_and_time(task, attempt, own, times)
        for failure in attempt.failures:
            _check_failure(task, failure, own, app)
        _check_every_failure_is_listed(task, attempt, own)
    for earlier, later in pairwise(attempts):
        _check_retry(task, earlier, by_number[earlier.number], by_number[later.number], app)
    last = by_number[task.job.attempt]
    if task.state is State.FAILED:
        _check_no_retry_is_owed(task, last, app)
        _check_origin(task, app)
    elif task.failures or (task.state is State.DONE and task.verdict):
        raise Broken(_TRUE_ACCOUNT, f"{task.name} is {task.state}, with {task.failures}")
    measured = [r.end.usage for r in last if isinstance(r.end, Exited) and r.end.usage]
    total = Usage(sum(cpu for cpu, _ in measured), sum(peak for _, peak in measured)) if measured else None
    if task.state is State.DONE and task.usage != total:
        raise Broken(_TRUE_ACCOUNT, f"{task.name} used {total}, and says {task.usage}")
    job = task.job
    holds = (task.owner, task.dependencies, task.family, task._dependents, job.files, job.plan.program)
    if any(each is not None for each in holds) or len(job.arguments) + len(job.inputs) > _MOST_BYTES_KEPT:
        raise Broken("An ended task keeps nothing else alive", f"{task.name} does")


def _check_place_and_time(task: TaskActor, attempt: Attempt, ranks: list[Rank], times: list[float]) -> None:
    if any(failure.kind is FailureKind.LOST for failure in attempt.failures) or any(
        r.troubled for r in ranks
    ):
        return
    ran = any(rank.started for rank in ranks)
    if ran and attempt.hosts != tuple(slot.host for slot in ranks[0].launch.slots):
        raise Broken(_TRUE_ACCOUNT, f"{ranks[0]} is said to have run on {attempt.hosts}")
    if ran != (attempt.started is not None) and not any(rank.lost_worker for rank in ranks):
        raise Broken(
            _TRUE_ACCOUNT, f"attempt {attempt.number} of {task.name} has the start {attempt.started}"
        )
    if attempt.started is not None:
        longest = LONG + (task.options.timeout or 0) + 1  # a start may be worked out from a duration
        if attempt.ended is None or not times[0] - longest <= attempt.started <= attempt.ended <= times[-1]:
            raise Broken(_TRUE_ACCOUNT, f"{task.name} has {attempt}, and {task.history}")


def _check_failure(task: TaskActor, failure: Failure, ranks: list[Rank], app: Application) -> None:
    text = str(failure)
    if (
        not (isinstance(failure.kind, FailureKind) and isinstance(failure.message, str) and text)
        or "None" in text
    ):
        raise Broken("A failure says why", f"that of {task.name} says {failure.kind}: {text!r}")
    if not (isinstance(failure.traceback, str) and isinstance(failure.stderr_tail, str)):
        raise Broken("A failure says why", f"that of {task.name} is {failure!r}")
    if isinstance(task, CallActor) and any(failure in each.failures for each in task.service.attempts):
        return  # which is checked as the service's own
    check_reason(task, failure, ranks, app)
    rank = next((each for each in ranks if each.slot.rank == failure.rank), None)
    is_of_a_rank = failure.kind not in (FailureKind.DEPENDENCY, FailureKind.LAUNCH, FailureKind.LOST)
    if rank is None:
        if is_of_a_rank and ranks:
            raise Broken(
                "A failure names its rank and host", f"that of {task.name} names rank {failure.rank}"
            )
        return
    if failure.host != rank.slot.host and rank.started:
        raise Broken("A failure names its rank and host", f"that of {rank} names {failure.host}")
    if not (isinstance(rank.end, Exited) and app._stage.keeps_output_as_written) or rank.troubled:
        return
    is_own = failure.kind in (FailureKind.RAISED, FailureKind.CRASHED, FailureKind.EXITED) and rank.exit_code
    has_tail = (is_own and "out of step" not in text) or failure.kind is FailureKind.OUTPUT
    in_file = rank.in_files.get("stderr", "") if rank.exit_code else ""
    if has_tail and failure.stderr_tail != rank.complained + in_file:
        raise Broken("A failure brings the end of stderr", f"that of {rank} has {failure.stderr_tail!r}")
    line = rank.error_lines.get("stderr") or rank.error_lines.get("stdout") or ""
    if failure.kind is FailureKind.EXITED and rank.exit_code == 1 and line not in failure.message:
        raise Broken("A program's failure leads with its error line", f"that of {rank} says {text!r}")
    if failure.traceback.startswith("  File") and f'"{rank}"' not in failure.traceback:
        raise Broken("A failure has its own rank's stack", f"that of {rank} has {failure.traceback!r}")


def _check_every_failure_is_listed(task: TaskActor, attempt: Attempt, ranks: list[Rank]) -> None:
    if (
        attempt.failure is None
        or isinstance(task, CallActor)
        or attempt.failure.kind is FailureKind.SERIALIZATION
    ):
        return
    listed = [failure.rank for failure in attempt.failures]
    crashed = {r.slot.rank for r in ranks if r.exit_code and not (r.signal or r.killed or r.troubled)}
    is_imposed = "out of step" in attempt.failure.message or attempt.failure.kind is FailureKind.LOST
    if len(set(listed)) < len(listed) or not (crashed <= set(listed) or is_imposed):
        raise Broken("Every rank's failure is listed once", f"{task.name} lists the ranks {listed}")


def _check_retry(
    task: TaskActor, failed: Attempt, its: list[Rank], next_ones: list[Rank], app: Application
) -> None:
    retry = task.options.retry
    goes_by_class = retry and any(isinstance(cause, type) for cause in retry.on)  # which an attempt forgets
    if not (retry and failed.failure and (goes_by_class or deserves_retry(retry, _verdict(failed)))):
        raise Broken("A task is retried only as it asked", f"{task.name} was, after {failed.failure}")
    if not (its and next_ones):
        return
    before, after = its[0].launch.job.options, next_ones[0].launch.job.options
    timeout = before.timeout and before.timeout * (
        retry.scale if failed.failure.kind is FailureKind.TIMEOUT else 1
    )
    is_right = after.timeout == timeout and next_ones[0].slot.memory == (after.memory or 0) * (
        its[0].home is None
    )
    if before.memory and failed.failure.kind is FailureKind.MEMORY:
        is_right = is_right and _is_scaled(before, after, retry.scale, app)
    elif after.memory != before.memory:
        is_right = False
    if not is_right:
        limits = f"timeout={after.timeout} and memory={after.memory}"
        raise Broken("A retry scales the limit that was met", f"{next_ones[0]} has {limits}")


def _is_scaled(before: Options, after: Options, scale: float, app: Application) -> bool:
    """It gets as much of what it wants as can fit. Beside services, which come and go, that may be less."""
    assert before.memory and after.memory
    wanted, room = int(before.memory * scale), Room(app.table.stage.hosts)
    is_most = after.memory == wanted or not room.fits(
        demand_of(after._replace(memory=Size(after.memory + 1)))
    )
    has_services = any(each.job.plan.service for each in app.tasks)
    return (
        before.memory <= after.memory <= wanted
        and room.may_fit(demand_of(after))
        and (is_most or has_services)
    )


def _check_no_retry_is_owed(task: TaskActor, ranks: list[Rank], app: Application) -> None:
    retry, attempt = task.options.retry, task.current_attempt
    if retry is None or attempt.number > retry.times or attempt.ended is None:
        return
    was_read = (
        task.id in app.readers
        and app.readers[task.id].was_opened
        and any(r.script and r.script.yielded for r in ranks)
    )
    has_no_service = isinstance(task, CallActor) and task.service.state.terminal
    if task.id in app.canceled or task.id in app.stopped or was_read or has_no_service:
        return
    if deserves_retry(retry, _verdict(attempt)):
        raise Broken("A task is retried as it asked", f"{task.name} was not, after {attempt.failure}")


def _check_origin(task: TaskActor, app: Application) -> None:
    """A chain of dependencies leads back to the task that failed first."""
    assert task.failure is not None
    message = task.failure.message
    if isinstance(task, CallActor) and task.verdict is task.service.verdict:
        is_right = task.origin is task.service or task.service.state is not State.FAILED
        is_right = is_right or any(task.failure == each.failure for each in task.service.earlier)
    elif message.startswith("Its dependency") and not isinstance(task, CallActor):
        upstream = next(
            (each for each in app.upstream[task.id] if f'dependency "{each.name}"' in message), None
        )
        first = upstream and (upstream.origin or upstream)
        if first is None:
            is_right = False
        elif first.state is State.DONE:
            is_right = task.origin is None and message.endswith("was stopped")
        else:
            fate = f"failed: {first.failure}" if first.failure else "was canceled"
            is_right = message.endswith(f'"{first.name}" {fate}')
            is_right = is_right and task.failure.traceback == (
                first.failure.traceback if first.failure else ""
            )
            is_right = is_right and ("could not run" in message.removesuffix(fate)) == (first is not upstream)
            is_right = is_right and task.origin is first
    else:
        return
    if not is_right:
        raise Broken(
            "A failure leads back to its origin", f"that of {task.name} says {message!r}, of {task.origin!r}"
        )


def _verdict(attempt: Attempt) -> Verdict:
    return Verdict(attempt.failures, {})
