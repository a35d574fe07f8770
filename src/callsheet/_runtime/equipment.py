"""What a runtime can be fitted with. Each piece is given every new spawner, and costs nothing when absent."""

from __future__ import annotations

import contextvars
import os
import weakref
from collections.abc import Callable, Sized
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from callsheet._engine.memo import share_inputs
from callsheet._model import checks
from callsheet._model.settings import Settings
from callsheet._observers.echo import Echo
from callsheet._runtime.spawner import Spawner
from callsheet.actors.task import TaskActor
from callsheet.backends.system.threads import in_thread
from callsheet.statemachine.lifecycle import TERMINAL

if TYPE_CHECKING:
    from callsheet._record.store import Store

Equipment: TypeAlias = Callable[[Spawner], None]


@dataclass(eq=False)
class Announced:
    """How many items a `map` has yet to spawn."""

    items: int


class Outfit:
    """One runtime's equipment. The modules behind a record and a progress bar load only when asked for."""

    def __init__(self, echo: object, record: object, progress: object, settings: Settings) -> None:
        self.pieces: list[Equipment] = [share_inputs]
        self._record = None if record is None else _RecordFolder(record, settings)
        self._announced: weakref.WeakSet[Announced] | None = None
        if self._record is not None:
            self.pieces.append(self._record.equip)
        if checks.flag("echo", echo):
            self.pieces.append(echo_output)
        if checks.flag("progress", progress):
            from callsheet._observers.progress import show_progress

            self._announced = weakref.WeakSet()
            self.pieces.append(partial(show_progress, self._announced))

    def open_record(self) -> Future[Store] | None:
        """Begin to open the record, off the loop."""
        return self._record.open() if self._record else None

    def announce(self, items: object) -> Announced | None:
        """Have the progress bar count on a map's items, for as long as the result is kept."""
        if self._announced is None or not isinstance(items, Sized):
            return None
        self._announced.add(announced := Announced(len(items)))
        return announced

    def close(self) -> None:
        if self._record is not None:
            self._record.close_unused()


class _RecordFolder:
    def __init__(self, folder: object, settings: Settings) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise TypeError(f"record must be a folder's path, such as record='runs/sweep', not {folder!r}.")
        from pathlib import Path

        self._folder = Path(checks.word("record", folder)).expanduser().absolute()
        self._settings = settings
        self._opening: Future[Store] | None = None

    def open(self) -> Future[Store]:
        if self._opening is None:
            self._opening = in_thread("record", self._open)
        return self._opening

    def equip(self, spawner: Spawner) -> None:
        opening, self._opening = self.open(), None
        store = opening.result()
        from callsheet._record.observer import Recording

        Recording(store, spawner).attach()

    def close_unused(self) -> None:
        opening, self._opening = self._opening, None
        if opening is not None:
            opening.add_done_callback(_close_store)

    def _open(self) -> Store:
        from callsheet._record.store import Store

        return Store(self._folder, self._settings.record_timeout)


def _close_store(opening: Future[Store]) -> None:
    if opening.exception() is None:  # else it was raised to whoever waited for it
        opening.result().close()


def echo_output(spawner: Spawner) -> None:
    echo = Echo(spawner.engine.settings.line_bytes)

    def remember(task: TaskActor) -> None:
        echo.contexts[task.job.id] = contextvars.copy_context()

    def forget(task: TaskActor) -> None:
        if task.state in TERMINAL:
            echo.contexts.pop(task.job.id, None)

    spawner.collector._taps += (echo,)
    spawner.on_spawn += (remember,)
    spawner.engine.table.observers += (forget,)
