"""What a task can know about itself."""

import os
import sys
import time
from dataclasses import dataclass, field

from callsheet.backends.node.probe import _callsheet_probe as witness
from callsheet.backends.wire.messages import Setup

VARIABLE = "CALLSHEET_CONTEXT"
_BEATS_PER_STALL = 20

running: tuple[Setup, int, int] | None = None
"""In a worker, the current run's setup, task id and attempt number."""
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
            # A command's witness was imported under its own name, before callsheet could be.
            attending = sys.modules.get("_callsheet_probe", witness).attending
            if attending is not None:
                attending.beat()


def describe(setup: Setup, task: int, attempt: int) -> tuple[object, ...]:
    slot = setup.slot
    return slot.rank, setup.size or 1, slot.host, slot.gpus, attempt, task, setup.stall_timeout


def context() -> Context:
    """Return the calling task's rank, size, host, GPUs, attempt and id."""
    if running is not None:
        fields = list(describe(*running))
    elif VARIABLE in os.environ:
        import json

        fields = json.loads(os.environ[VARIABLE])
        fields[3] = tuple(fields[3])
    else:
        raise RuntimeError(
            "context() works only inside a task. Run this function with Runtime().spawn(Task(...))."
        )
    return Context(*fields)  # type: ignore[arg-type]
