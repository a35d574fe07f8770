"""Turning the payload that a worker sent into the value, or the problem, that it holds."""

import pickle

from callsheet._model.facts import Exited, Problem, Usage
from callsheet._model.failures import FailureKind
from callsheet._model.packing import text_of
from callsheet._model.requests import make
from callsheet.backends.wire import payloads


def returned(attempt: int, seconds: float, payload: bytes, usage: Usage | None) -> Exited:
    """Like `opened`, but quicker, for a task without ranks that gave a small value."""
    try:
        value = pickle.loads(payload)
    except BaseException as error:
        return _unloadable(Exited(attempt, seconds=seconds, stopped=False, usage=usage), error)
    return make(Exited, (attempt, 0, 0, value, seconds, None, True, False, "", None, usage))


def opened(exited: Exited) -> Exited:
    """Replace the payload with the value, or the problem, that it holds."""
    if not isinstance(exited.value, bytes | payloads.Blob):
        return exited
    try:
        value = payloads.loads(exited.value)
    except BaseException as error:
        return _unloadable(exited, error)
    return exited._replace(value=None, problem=value) if exited.problem else exited._replace(value=value)


def _unloadable(exited: Exited, error: BaseException) -> Exited:
    """Loading runs the task's code in the application, so even a SystemExit is the task's failure."""
    if isinstance(error, KeyboardInterrupt):
        raise error
    problem = Problem(FailureKind.SERIALIZATION, "Its result could not be unpickled", text_of(error))
    return exited._replace(value=None, problem=problem)
