"""The reasons that the actors word themselves are whole sentences, with the task's own names and limits."""

import re

from callsheet._model.failures import Failure, FailureKind
from callsheet.actors.call import CallActor
from callsheet.actors.task import TaskActor
from callsheet.testing._simulator.application.application import BREAKDOWN, Application
from callsheet.testing._simulator.clusters.base import NO_HOST_COMES
from callsheet.testing._simulator.clusters.ranks import Rank
from callsheet.testing._simulator.parts import READY_TEXT
from callsheet.testing._simulator.stage import Broken

NAME = r'"[^"]+"'
HOLDERS = r'the [^.]+" holds? what it needs( of what has not been lost)?'
_ANY = r"(?s:.+)"  # what a backend or a hook has said
_IN_A_CIRCLE = rf"({NAME}|the call {NAME} on {NAME})"
_NO_DAEMON = "A server must stay in the foreground, and not become a daemon"
_LAST_OUTPUT = r"\.( It wrote nothing\.|(\nIts std(out|err) ended with:(\n  .*)+)+)"


def check_reason(task: TaskActor, failure: Failure, ranks: list[Rank], app: Application) -> None:
    """`ranks` are those of the attempt that failed."""
    forms = _forms(task, failure, ranks, app)
    if forms and failure != BREAKDOWN.failures[0] and not re.fullmatch("|".join(forms), failure.message):
        raise Broken("A failure says why", f"that of {task.name} says {failure.kind}: {failure.message!r}")


def _forms(task: TaskActor, failure: Failure, ranks: list[Rank], app: Application) -> list[str]:
    """Return none where the words are a rank's own."""
    settings, host = app.table.settings, re.escape(failure.host or "")
    match failure.kind:
        case FailureKind.TIMEOUT | FailureKind.STALLED:
            return [f"{limit}({_LAST_OUTPUT})?" for limit in _limits(task, ranks, app)]
        case FailureKind.PREEMPTED:
            return [f"Host {host} was taken away: simulated"]
        case FailureKind.LOST:
            return _losses(host, [*_limits(task, ranks, app), r"Host \S+ was taken away: simulated"], app)
        case FailureKind.LAUNCH:
            return [
                f"(It could not be started: {_ANY}|simulated)",
                rf"It can never start, since {HOLDERS}\. Only cores are lent to sub-tasks",
                f"It cannot start, since the runtime is closing and {HOLDERS}",
                rf"\w+\.\w+\(\) failed, not the task: {_ANY}",
                NO_HOST_COMES,
            ]
        case FailureKind.DEPENDENCY:
            return _dependencies(task, app)
        case FailureKind.SERIALIZATION:
            too_much = f"Its items take more than {settings.value_bytes:,} bytes"
            cure = "Read them with stream(), or raise Settings.value_bytes."
            return [re.escape(f"{too_much}. {cure}"), f"Its item could not be unpickled: {_ANY}"]
        case FailureKind.EXITED if failure.exit_code == 0:
            return [
                rf"It exited before it was ready\. {_NO_DAEMON}{_LAST_OUTPUT}",
                rf"It exited without being asked to stop\. {_NO_DAEMON}",
            ]
        case FailureKind.CRASHED if failure.exit_code is None and failure.signal is None:
            fate = rf"(was canceled|failed on rank {failure.rank} \(.+\))"
            return [f"Its call {NAME} {fate}, which may have left its ranks out of step, so it was ended"]
    return []


def _limits(task: TaskActor, ranks: list[Rank], app: Application) -> list[str]:
    settings, spec = app.table.settings, task.job.plan.service
    options = ranks[0].launch.job.options if ranks else task.options
    forms = []
    if options.timeout:
        forms.append(f"Timed out after {options.timeout:g} s" if ranks else r"Timed out after \S+ s")
    if options.stall_timeout:
        forms.append(f"Stalled: no output or heartbeat for {options.stall_timeout:g} s")
    if spec is not None:
        is_program = app._scenario._part(task.name).job.plan.program is not None
        lacks = ["it did not listen on its PORT"] if spec.listens else ["not all its ranks had started"]
        lacks += [re.escape(f"no line of its output matched '^{READY_TEXT}$'")] * bool(spec.pattern)
        missing = f"({'|'.join(lacks)})" if is_program else "it was still being built"
        forms.append(f"Not ready within {spec.start_timeout or settings.start_timeout:g} s: {missing}")
        verb = "end after SIGTERM" if is_program else "close"
        forms.append(
            re.escape(f"It did not {verb} within {settings.stop_timeout:g} s (Settings.stop_timeout)")
        )
    return forms or ["(?!)"]


def _losses(host: str, limits: list[str], app: Application) -> list[str]:
    settings = app.table.settings
    why = "|".join(
        [
            f"it gave no sign of life for {settings.host_timeout:g} s",
            f"it did not come back within {settings.start_timeout:g} s",
            "[^;]*simulated",
        ]
    )
    unkilled = f"SIGKILL was not confirmed within {settings.kill_timeout:g} s; it may still be running"
    of_a_rank = [
        f"Host {host} was lost: ({why})",
        f"([Ii]ts call {NAME} did not end when it was interrupted, and then )?{unkilled}",
        f"The backend did not start it within {settings.start_timeout:g} s",
        f"The backend failed, not the task: {_ANY}",
    ]
    lack = rf"(host \S+ was lost: ({why})|what it needs is held by a task that was never confirmed dead)"
    return [
        f"(({'|'.join(limits)}), and then )?({'|'.join(of_a_rank)})",
        f"It cannot run: {lack}(; {lack})*",
        rf"It ended well, but its outputs could not be checked\. {_ANY}",
    ]


def _dependencies(task: TaskActor, app: Application) -> list[str]:
    forms = [
        f"Its dependency {NAME}( could not run, because {NAME})? (failed: {_ANY}|was stopped|was canceled)"
    ]
    if isinstance(task, CallActor):
        service = task.service
        fates = ["was canceled"] * service.cancel_requested + ["was stopped"] * (service.id in app.stopped)
        cure = "raise that, or call the object's own method directly"
        forms += [
            *(f'Its service "{re.escape(service.name)}" {fate}' for fate in fates),
            "Its service ended",
            f"It can never start, since these wait for each other in a circle: {_IN_A_CIRCLE} waits for "
            rf"{_IN_A_CIRCLE}(, which waits for {_IN_A_CIRCLE})+\. "
            f"A service takes only `concurrency` calls at a time: {cure}",
        ]
    return forms
