"""What a task can know about itself.

A function finds it in this module, which its worker fills in before each call. A command is another
process, and finds it in a variable.
"""

import os
import sys
import time
from dataclasses import dataclass, field, replace
from typing import Any

from callsheet.backends.node.probe import _callsheet_probe
from callsheet.backends.wire.messages import Setup

VARIABLE = "CALLSHEET_CONTEXT"
_BEATS_PER_STALL = 20  # heartbeats that come closer together than this share of the timeout are not sent

running: tuple[Setup, int, int] | None = None
"""In a worker, the current rank's setup, task id and attempt number."""
_last_beat: tuple[object, float] = (None, 0.0)


@dataclass(frozen=True, slots=True)
class Context:
    """Where and as what the calling task runs."""

    rank: int
    size: int
    host: str
    gpus: tuple[str, ...]
    """This rank's own, as the allocation names them."""
    attempt: int
    """From 1."""
    task_id: int
    _stall_timeout: float | None = field(repr=False)

    def heartbeat(self) -> None:
        """Show that the task is making progress, for `stall_timeout`. Cheap enough for an inner loop."""
        global _last_beat
        if self._stall_timeout is None:
            return
        now = time.monotonic()
        beater, when = _last_beat
        if beater != self or now - when > self._stall_timeout / _BEATS_PER_STALL:
            _last_beat = (self, now)
            # A command's probe was imported under its own name, before callsheet could be.
            probe = sys.modules.get("_callsheet_probe", _callsheet_probe).current
            if probe is not None:
                probe.beat()


def describe(setup: Setup, task_id: int, number: int) -> tuple[Any, ...]:
    """Return the fields of a rank's `Context`, in order."""
    slot = setup.slot
    return slot.rank, setup.size or 1, slot.host, slot.gpus, number, task_id, setup.stall_timeout


def context() -> Context:
    """Return the calling task's rank, size, host, GPUs, attempt and id."""
    if running is not None:
        return Context(*describe(*running))
    if VARIABLE not in os.environ:
        raise RuntimeError(
            "context() works only inside a task. Run this function with Runtime().spawn(Task(...))."
        )
    import json  # which a worker of functions never needs

    loaded = Context(*json.loads(os.environ[VARIABLE]))
    return replace(loaded, gpus=tuple(loaded.gpus))  # JSON has only lists
