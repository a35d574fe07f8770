"""How a rank ended, as the runners of functions and of programs both say it."""

import time
from typing import NamedTuple

from callsheet._model.facts import Problem
from callsheet._model.failures import FailureKind
from callsheet._model.packing import PackedError
from callsheet._model.settings import Settings
from callsheet._pickling.picklers import HomewardPickler
from callsheet.backends.wire import payloads


class Outcome(NamedTuple):
    ended: float
    """By `time.monotonic`, taken before any pickling, since blame goes by which rank failed first."""
    exit_code: int | None
    payload: payloads.Payload | None
    failed: bool
    """Whether the payload is a `Problem`."""


class CannotStart(Exception):
    """Its text tells the user why."""

    def __init__(self, message: str, kind: FailureKind = FailureKind.LAUNCH) -> None:
        super().__init__(message)
        self.kind = kind


def failed(
    settings: Settings,
    kind: FailureKind,
    message: str,
    error: PackedError | None = None,
    exit_code: int | None = None,
) -> Outcome:
    ended = time.monotonic()
    try:
        payload = payloads.dumps(Problem(kind, message, error), settings, HomewardPickler)
    except (ValueError, OSError, MemoryError):  # too large to send whole, so its text must do
        assert error is not None
        raised, most = error.links[0], settings.line_bytes
        brief = PackedError.of_text(raised.type_name, raised.message[:most], error.text[:most])
        # The default settings, since the user's limit on values may be too low even for this.
        payload = payloads.dumps(Problem(kind, message, brief), Settings(), HomewardPickler)
    return Outcome(ended, exit_code, payload, failed=True)


def cannot_enter(directory: str, error: OSError) -> str:
    return f"Its working directory {directory!r} cannot be entered: {error.strerror}"
