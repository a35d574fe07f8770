"""What a batch prints: each task's output in one piece as the task ends, and at the end its failures."""

import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import IO

from callsheet._model.diagnosis.wording import cause_key
from callsheet._model.facts import StreamName
from callsheet._model.failures import Failure
from callsheet._model.lines import decode
from callsheet._model.settings import MIB
from callsheet.actors.observer import Observer
from callsheet.actors.view import TaskView
from callsheet.statemachine.lifecycle import TERMINAL, State

_HELD_IN_MEMORY = MIB  # of one stream; the rest waits in a temporary file
_CAUSES_KEPT = 1000
_CAUSES_SHOWN = 10
_NAMES_SHOWN = 3
_MESSAGE_CHARACTERS = 1000


class Printer(Observer):
    def __init__(self, on_unwritable: Callable[[str, OSError], None]) -> None:
        self._on_unwritable = on_unwritable
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._held: dict[int, dict[StreamName, IO[bytes]]] = {}

    def wrote(self, task: TaskView, rank: int, stream: StreamName, data: bytes) -> None:
        if not data:
            return
        held = self._held.setdefault(task.id, {})
        if stream not in held:
            held[stream] = tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY)  # noqa: SIM115
        try:
            held[stream].write(data)
        except OSError as error:
            self._on_unwritable(f"A temporary file in {tempfile.gettempdir()}", error)

    def changed(self, task: TaskView) -> None:
        state = task.state
        # The state stays as it is when a failed attempt is going to be retried.
        if task.id not in self._held or not (state in TERMINAL or state is task.previous_state):
            return
        for stream, file in sorted(self._held.pop(task.id).items(), reverse=True):
            with file:
                # Half an attempt's results must not get among the others, but its complaints are of use.
                if state in TERMINAL or stream == "stderr":
                    self._print(stream, file)

    def _print(self, stream: StreamName, file: IO[bytes]) -> None:
        real, current = self._streams[stream], getattr(sys, stream)
        file.seek(0)
        try:
            if current is real:
                shutil.copyfileobj(file, real.buffer)
            else:  # the progress bar has put itself in between, to stay at the bottom of the terminal
                while lines := file.readlines(_HELD_IN_MEMORY):
                    current.write(decode(b"".join(lines)))
            current.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), real.fileno())  # or Python complains as it exits
            self._on_unwritable(stream, error)


@dataclass(slots=True)
class _Cause:
    message: str
    count: int = 0
    names: list[str] = field(default_factory=list)


class Tally(Observer):
    """It keeps a few examples of each cause, and no task."""

    def __init__(self) -> None:
        self.ended: Counter[State] = Counter()
        self._causes: dict[Hashable, _Cause] = {}

    def changed(self, task: TaskView) -> None:
        if task.state in TERMINAL:
            self.ended[task.state] += 1
            if (failure := task.failure) is not None:
                self._note(task.name, failure)

    def failures(self) -> Iterator[str]:
        """Yield the lines of the summary, the commonest cause first."""
        failed = self.ended[State.FAILED]
        if not failed:
            return
        yield f"callsheet: {failed:,} command{'s' * (failed != 1)} failed"
        shown = sorted(self._causes.values(), key=lambda cause: -cause.count)[:_CAUSES_SHOWN]
        for cause in shown:
            yield f"{cause.count:,} x {cause.message}"
            yield from (f"    {name}" for name in cause.names)
            if cause.count > len(cause.names):
                yield f"    ... and {cause.count - len(cause.names):,} more"
        if others := failed - sum(cause.count for cause in shown):
            yield f"... and {others:,} with other causes"

    def _note(self, name: str, failure: Failure) -> None:
        key = cause_key(failure), failure.exit_code
        if key not in self._causes:
            if len(self._causes) >= _CAUSES_KEPT:
                return
            self._causes[key] = _Cause(str(failure)[:_MESSAGE_CHARACTERS])
        cause = self._causes[key]
        cause.count += 1
        if len(cause.names) < _NAMES_SHOWN:
            cause.names.append(name)
