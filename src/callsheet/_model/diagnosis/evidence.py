"""Turning what is known about one rank into its `Failure`."""

import signal
from dataclasses import replace
from typing import NamedTuple

from callsheet._model.diagnosis.hints import Hint
from callsheet._model.facts import Exited, Inspected
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.packing import PackedError

_OUR_SIGNALS = (-signal.SIGTERM, -signal.SIGKILL)


class Evidence(NamedTuple):
    """All that is known about how one rank ended."""

    host: str
    exited: Exited
    """With `stopped` decided."""
    inspected: Inspected | None = None
    hint: Hint | None = None
    stderr_tail: str = ""
    is_program: bool = False

    @property
    def rank(self) -> int:
        return self.exited.rank

    @property
    def stack(self) -> str:
        return self.inspected.stack if self.inspected else ""

    @property
    def error(self) -> PackedError | None:
        return self.exited.problem.error if self.exited.problem else None

    @property
    def handling(self) -> PackedError | None:
        return self.inspected.handling if self.inspected else None


def succeeded(exited: Exited) -> bool:
    return exited.exit_code == 0 and exited.problem is None and exited.started and not exited.stopped


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _blank(evidence: Evidence, kind: FailureKind, message: str) -> Failure:
    code = evidence.exited.exit_code
    killed = code is not None and code < 0
    return Failure(
        kind,
        message,
        rank=evidence.rank,
        host=evidence.host,
        exit_code=None if killed else code,
        signal=signal_name(-code) if code and killed else None,
        stderr_tail=evidence.stderr_tail,
    )


def with_error(failure: Failure, error: PackedError, lead: str = "") -> Failure:
    type_name, message = error.links[0][:2]
    if lead:
        return replace(failure, message=f"{lead}: {type_name}: {message}", traceback=error.text)
    return replace(failure, type_name=type_name, message=message, traceback=error.text)


def failure_of(evidence: Evidence) -> Failure | None:
    exited, problem = evidence.exited, evidence.exited.problem
    if succeeded(exited):
        return None
    if _was_stopped(exited):
        message = "stopped by the runtime" if exited.started else "stopped before it started"
        if evidence.handling is not None:
            message += " while handling {}: {}".format(*evidence.handling.links[0][:2])
        return replace(_blank(evidence, FailureKind.STOPPED, message), traceback=evidence.stack)
    if problem is None or problem.kind in (FailureKind.EXITED, FailureKind.CRASHED):
        return _death(evidence)
    failure = _blank(evidence, problem.kind, problem.message)
    if problem.error is None:
        return failure
    return replace(with_error(failure, problem.error, problem.message), type_name=problem.error.links[0][0])


def _was_stopped(exited: Exited) -> bool:
    if exited.problem and exited.problem.kind in (FailureKind.LOST, FailureKind.LAUNCH):
        return False
    return bool(exited.stopped) or not exited.started


def _death(evidence: Evidence) -> Failure:
    """Explain a process that exited or was killed, with the best that there is beyond its status."""
    exited, hint = evidence.exited, evidence.hint
    code = exited.exit_code or 0
    if code < 0:
        known = -code in signal.valid_signals()
        status = f"killed by {signal_name(-code)}" + (f" ({signal.strsignal(-code)})" if known else "")
    else:
        status = f"exited with code {code}" + ("" if evidence.is_program else " instead of returning")
    if exited.problem and exited.problem.message:
        status = f"{status}: {exited.problem.message}"
    failure = _blank(evidence, FailureKind.CRASHED if code < 0 else FailureKind.EXITED, status)
    failure = replace(failure, traceback=exited.stack)
    incidental = exited.problem is not None and exited.problem.incidental
    if evidence.error is not None and not (incidental and (hint or evidence.stderr_tail.strip())):
        return with_error(failure, evidence.error)
    if not evidence.is_program or code in _OUR_SIGNALS or (exited.problem and exited.problem.message):
        return failure
    if code < 0:
        return replace(failure, message=f"{status}, after: {_told(hint)}") if hint else failure
    if hint is not None:
        trace = hint.traceback or exited.stack
        return replace(failure, type_name=hint.type_name, message=hint.message, traceback=trace)
    last_lines = evidence.stderr_tail.strip().splitlines()
    return replace(failure, message=last_lines[-1].strip()) if last_lines else failure


def _told(hint: Hint) -> str:
    return f"{hint.type_name}: {hint.message}" if hint.type_name else hint.message
