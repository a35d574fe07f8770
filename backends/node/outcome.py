"""How a run ended, in its worker's words."""

import time
from typing import TypeAlias

from callsheet._pickling.picklers import HomewardPickler
from callsheet.backends import values
from callsheet.statemachine.envelope import Envelope
from callsheet.statemachine.facts import Problem
from callsheet.statemachine.failures import FailureKind
from callsheet.statemachine.settings import Settings

Outcome: TypeAlias = tuple[float, int | None, values.Payload | None, bool]
"""When it ended, its exit code, its payload, and whether that is a `Problem`."""


def failed(
    settings: Settings,
    kind: FailureKind,
    message: str,
    error: Envelope | None = None,
    code: int | None = None,
) -> Outcome:
    ended = time.monotonic()
    try:
        payload = values.dumps(Problem(kind, message, error), settings, HomewardPickler)
    except (ValueError, OSError, MemoryError):  # too large to send whole, so its text must do
        assert error is not None
        most = settings.line_bytes
        brief = Envelope.of_text(error.links[0].type_name, error.links[0].message[:most], error.text[:most])
        payload = values.dumps(Problem(kind, message, brief), Settings(), HomewardPickler)
    return ended, code, payload, True


def cannot_enter(directory: str, error: OSError) -> str:
    return f"Its working directory {directory!r} cannot be entered: {error.strerror}"
