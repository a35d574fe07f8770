"""What a person reads when a task fails, and the exception that carries it."""

import builtins
import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby

from callsheet._model.diagnosis.blame import Verdict, timed_out_waiting
from callsheet._model.failures import Failure, FailureKind, TaskFailed, TaskTimeout
from callsheet._model.options import Retry
from callsheet._model.packing import add_note, unpack

_TIMEOUTS = (FailureKind.TIMEOUT, FailureKind.STALLED)
_DEATHS = (FailureKind.EXITED, FailureKind.CRASHED)
_STDERR_LINES = 10
_PLACE = re.compile(r'File ".*", line \d+')
_NUMBER = re.compile(r"\d+")


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(spans)}"


def cause_key(failure: Failure) -> Hashable:
    """Return what failures of different tasks share when they have one cause: the kind and the place."""
    places = _PLACE.findall(failure.traceback.split("\nThread ")[0])
    what = (
        places[-1]
        if places and failure.kind is not FailureKind.DEPENDENCY
        else _NUMBER.sub("", failure.message)
    )
    return failure.kind, failure.type_name, failure.signal, what


def _alike(failures: Sequence[Failure]) -> list[list[Failure]]:
    groups: dict[object, list[Failure]] = {}
    for failure in failures:
        stack = "" if failure.kind is FailureKind.STOPPED else failure.traceback
        groups.setdefault((failure.kind, str(failure), stack), []).append(failure)
    return list(groups.values())


def _ranks(group: list[Failure]) -> str:
    return name_ranks(failure.rank or 0 for failure in group)


def _heading(name: str, group: list[Failure], size: int | None, seconds: float | None, attempt: int) -> str:
    cause = group[0]
    details = []
    if cause.host is not None:
        hosts = list(dict.fromkeys(str(failure.host) for failure in group))
        where = f"host{'s' if len(hosts) > 1 else ''} {', '.join(hosts)}"
        details.append(f"on {_ranks(group)} of {size or 1}, {where}")
    if attempt > 1:
        details.append(f"in attempt {attempt}")
    if seconds is not None:
        details.append(f"after {seconds:.1f} s")
    if cause.kind is FailureKind.EXITED:
        details.append(f"with exit code {cause.exit_code}")
    elif cause.signal:
        details.append(f"by {cause.signal}")
    return f'Task "{name}" failed {", ".join(details)}'.rstrip()


def story(
    name: str,
    failures: Sequence[Failure],
    size: int | None = None,
    seconds: float | None = None,
    attempt: int = 1,
    frames: str | None = None,
) -> str:
    """Tell where the root cause happened and what became of the other ranks. Alike ones are told once."""
    causes, *others = _alike(failures)
    cause = causes[0]
    trace = (cause.traceback if frames is None else frames).rstrip()
    lines = [_heading(name, causes, size, seconds, attempt) + (f":\n{trace}" if trace else ".")]
    if cause.kind in _DEATHS and not cause.type_name and cause.stderr_tail.strip() not in cause.message:
        lines.append("Its stderr ended with:")
        lines += [f"  {line}" for line in cause.stderr_tail.strip().splitlines()[-_STDERR_LINES:]]
    if cause.suspect:
        lines.append(f"Rank {cause.rank} is a suspect: {_grounds(cause)}")
    for group in others:
        who, other = _ranks(group).capitalize(), group[0]
        if other.kind is FailureKind.STOPPED:
            _, found, error = other.message.partition(" while handling ")
            lines.append(
                f"{who} {'were' if len(group) > 1 else 'was'} stopped{found}{error}.".splitlines()[0]
            )
        elif other.kind in _TIMEOUTS:
            stack = f":\n{other.traceback.rstrip()}" if other.traceback else "."
            lines.append(f"{who} {'were' if len(group) > 1 else 'was'} also still running{stack}")
        else:
            lines.append(f"{who} also failed: {other}".splitlines()[0])
    return "\n".join(lines)


def _grounds(cause: Failure) -> str:
    if cause.kind in _TIMEOUTS:
        return "it is the likeliest to have held up the others."
    if cause.kind is FailureKind.RAISED and cause.exit_code is None:
        return "it was handling this error when the others lost contact with it."
    return "its failure was heard of first, and nothing else shows where the trouble began."


def exception_for(
    name: str, verdict: Verdict, size: int | None, seconds: float | None, attempt: int
) -> Exception:
    """Build what `await handle` raises: the task's own exception if it can be had."""
    cause = verdict.failures[0]
    packed = verdict.errors.get(cause.rank)
    remark = ""
    if cause.kind is FailureKind.RAISED and packed is not None and packed.links[0].cls is not None:
        own, refusal = unpack(packed)
        if refusal is not None:
            remark = f"\nThe {cause.type_name} itself could not be rebuilt here ({refusal})."
        elif isinstance(own, Exception) and not isinstance(own, StopIteration | StopAsyncIteration):
            add_note(own, story(name, verdict.failures, size, seconds, attempt, packed.links[0].frames))
            return own
    lead = cause.message if cause.kind not in (FailureKind.RAISED, *_DEATHS) else str(cause)
    text = f"{lead}\n{story(name, verdict.failures, size, seconds, attempt)}{remark}"
    error = (TaskTimeout if cause.kind in _TIMEOUTS else TaskFailed)(text, verdict.failures)
    if cause.kind is FailureKind.STALLED:
        for victim in filter(timed_out_waiting, verdict.failures[1:]):
            error.__cause__ = exception_for(name, Verdict((victim,), verdict.errors), size, None, 1)
            break
    return error


def deserves_retry(retry: Retry, verdict: Verdict) -> bool:
    """Whether the root cause is one that `retry` names."""
    # A lost rank may still be running, so running it again must be asked for by name.
    if FailureKind.LOST not in retry.on and any(f.kind is FailureKind.LOST for f in verdict.failures):
        return False
    cause = verdict.failures[0]
    if cause.kind in retry.on:
        return True
    classes = tuple(each for each in retry.on if isinstance(each, type))
    if not classes:
        return False
    error = exception_for("", verdict, None, None, 1)
    if isinstance(error, classes):
        return True
    # A command's exception, or one that could not be rebuilt, is known only by its name.
    named = isinstance(error, TaskFailed) and cause.kind in (FailureKind.RAISED, FailureKind.EXITED)
    built_in = getattr(builtins, cause.type_name or "", None)
    if isinstance(built_in, type):
        return named and issubclass(built_in, classes)
    return named and cause.type_name in {cls.__name__ for cls in classes}
