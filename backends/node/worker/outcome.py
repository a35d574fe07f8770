"""How a run ended, in its worker's words."""

import time
from typing import TypeAlias

from callsheet._model.facts import Problem
from callsheet._model.failures import FailureKind
from callsheet._model.packing import PackedError
from callsheet._model.settings import Settings
from callsheet._pickling.picklers import HomewardPickler
from callsheet.backends.wire import payloads

Outcome: TypeAlias = tuple[float, int | None, payloads.Payload | None, bool]
"""When it ended, its exit code, its payload, and whether that is a `Problem`."""


def failed(
    settings: Settings,
    kind: FailureKind,
    message: str,
    error: PackedError | None = None,
    code: int | None = None,
) -> Outcome:
    ended = time.monotonic()
    try:
        payload = payloads.dumps(Problem(kind, message, error), settings, HomewardPickler)
    except (ValueError, OSError, MemoryError):  # too large to send whole, so its text must do
        assert error is not None
        most = settings.line_bytes
        brief = PackedError.of_text(
            error.links[0].type_name, error.links[0].message[:most], error.text[:most]
        )
        payload = payloads.dumps(Problem(kind, message, brief), Settings(), HomewardPickler)
    return ended, code, payload, True


def cannot_enter(directory: str, error: OSError) -> str:
    return f"Its working directory {directory!r} cannot be entered: {error.strerror}"
