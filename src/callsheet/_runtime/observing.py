"""Which observers a runtime has, and how long each lasts.

A runtime without `async with` may go through several engines, one for each event loop that it is used on.
The record, echo and progress bar are made anew for each engine, and closed when it stops: a run of a record
must be complete when `asyncio.run` returns. The user's observers last as long as the runtime.

The modules behind the record and the progress bar are slow to import, and load only when asked for.
"""

from __future__ import annotations

import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence, Sized
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from callsheet._engine.engine import Engine
from callsheet._engine.file_checks import FileChecks
from callsheet._engine.near_misses import warn_of_near_misses
from callsheet._model import checks
from callsheet._model.resources import Host
from callsheet._model.settings import Settings
from callsheet._observers.announced import Announced
from callsheet._observers.echo import Echo
from callsheet._runtime.closing import OpenObservers
from callsheet._runtime.snapshots.tasks import Snapshots
from callsheet.actors.observer import METHODS, Observer, Observers
from callsheet.actors.result_cache import ResultCache
from callsheet.backends.system.threads import in_thread

if TYPE_CHECKING:
    from pathlib import Path

    from callsheet._record.store import Store


class EngineObservers(NamedTuple):
    """What one engine is given."""

    observers: Observers
    cache: ResultCache | None
    on_stop: Callable[[], None]


class Observing:
    def __init__(
        self,
        given: object,
        echo: object,
        record: object,
        progress: object,
        settings: Settings,
        remembers_keys: bool,
    ) -> None:
        self._remembers_keys = remembers_keys
        self._settings = settings
        self._record = None if record is None else _RecordFolder(record, settings)
        self._echo = checks.flag("echo", echo)
        self._announced: weakref.WeakSet[Announced] | None = None
        if checks.flag("progress", progress):
            import callsheet._observers.progress  # noqa: F401 (now, and not later on the event loop)

            self._announced = weakref.WeakSet()
        self._lasting = OpenObservers(checked_observers(given), settings.record_timeout)
        self._for_engine = OpenObservers([], settings.record_timeout)
        self._called: Observers | None = None  # by the engine that is running, if one is
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._released = False
        self._closed = False

    @property
    def folder(self) -> Path | None:
        """The record's."""
        return None if self._record is None else self._record.folder

    def add(self, observer: Observer) -> None:
        """Have an observer watch from now on. If the runtime has closed, so is the observer."""
        with self._lock:
            self._lasting.observers.append(observer)
            self._update()
        if self._closed:
            self._lasting.close()

    def remove(self, observer: Observer) -> None:
        with self._lock:
            if observer in self._lasting.observers:
                self._lasting.observers.remove(observer)
                self._update()

    def open_record(self) -> Future[Store] | None:
        """Begin to open the record, off the loop."""
        return self._record.open() if self._record else None

    def announce(self, items: object) -> Announced | None:
        """Have the progress bar count on a map's items, for as long as the result is kept."""
        if self._announced is None or not isinstance(items, Sized):
            return None
        announced = Announced(len(items))
        self._announced.add(announced)
        return announced

    def start(
        self,
        engine: Engine,
        hosts: Sequence[Host],
        snapshots: Snapshots,
        initializer: object,
        file_checks: FileChecks,
    ) -> EngineObservers:
        """Make the observers of a new engine.

        The record is called first, so that it stores a value before any other code can change it. That also
        closes it last, so that its summary comes below the progress bar.
        """
        own: list[Observer] = []
        cache = None
        if self._record is not None:
            store = self._record.take()
            from callsheet._record.keys import Keys
            from callsheet._record.observer import Recording
            from callsheet._runtime.inspection.answering import Answering

            keys = Keys(engine, snapshots.states, snapshots.notices, initializer, store.has_format_1_values)
            recording = Recording(store, engine, hosts, keys, file_checks, self._remembers_keys)
            own += recording, Answering(engine, store.folder, store.run, recording.tell)
            cache = recording.cache
        if self._echo:
            own.append(Echo(self._settings.line_bytes))
        if self._announced is not None:
            from callsheet._observers.progress import Progress

            backend = engine.actors.backend
            own.append(
                Progress(self._announced, self._settings, lambda: engine.table.held_up.values(), backend)
            )
        with self._lock:
            self._for_engine = for_engine = OpenObservers(own, self._settings.record_timeout)
            self._called = called = Observers()
            self._update()
        return EngineObservers(called, cache, partial(self._engine_stopped, called, for_engine))

    async def aclose_for_engine(self) -> None:
        """Close the engine's own observers ahead of its stop, which would have to block for them."""
        await self._for_engine.aclose()

    async def aclose(self) -> None:
        await self._lasting.aclose()

    def close(self) -> None:
        """Close whatever is still open. The engine has stopped."""
        if self._pid == os.getpid():  # a forked copy must not flush or close what its parent writes
            self._closed = True
            self._lasting.close()
            if self._record is not None:
                self._record.close_unused()

    def release(self) -> None:
        """The runtime has gone without being closed. Close too, as soon as its last tasks have ended."""
        self._released = True
        if self._called is None:
            self.close()

    def _engine_stopped(self, called: Observers, for_engine: OpenObservers) -> None:
        with self._lock:
            if self._called is called:  # else the next engine has started already
                self._called = None
            called.replace(())  # handles keep their engine alive, which must not keep the observers
        for_engine.close()
        if self._released and self._called is None:
            self.close()

    def _update(self) -> None:
        if self._called is not None:
            self._called.replace([*self._for_engine.observers, *self._lasting.observers])


def checked_observers(given: object) -> list[Observer]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise TypeError(f"observers must be a list, such as observers=[MyObserver()], not {given!r}.")
    observers = list(given)
    for observer in observers:
        _check_observer(observer)
    if len(set(map(id, observers))) < len(observers):
        raise ValueError("An observer is given twice, and would hear of everything twice. Give it once.")
    return observers


def _check_observer(observer: object) -> None:
    if isinstance(observer, type):
        raise TypeError(f"observers takes instances, not classes. Give {observer.__name__}().")
    methods = {name: getattr(observer, name) for name in METHODS if hasattr(observer, name)}
    if not methods:
        raise TypeError(
            f"{observer!r} is no observer: it has none of the methods {', '.join(METHODS)}. "
            "Subclass callsheet.Observer."
        )
    for name, method in methods.items():
        where = f"{type(observer).__name__}.{name}"
        if not callable(method):
            raise TypeError(f"{where} must be a method, not {method!r}. Give the attribute another name.")
        if inspect.iscoroutinefunction(method):
            raise TypeError(
                f"{where}() cannot be async, since observers are called and never awaited. "
                "Write it with a plain def, or read rt.events() in a coroutine."
            )
    warn_of_near_misses(type(observer), Observer, METHODS)


class _RecordFolder:
    """Opens a record in a thread, since that can wait for a lock or a slow file system."""

    def __init__(self, folder: object, settings: Settings) -> None:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise TypeError(f"record must be a folder's path, such as record='runs/sweep', not {folder!r}.")
        from pathlib import Path

        self.folder = Path(checks.word("record", folder)).expanduser().absolute()
        self._settings = settings
        self._opening: Future[Store] | None = None

    def open(self) -> Future[Store]:
        if self._opening is None:
            self._opening = in_thread("record", self._open)
        return self._opening

    def take(self) -> Store:
        """Return the open record, for one run. The next engine opens it again."""
        opening = self.open()
        self._opening = None
        return opening.result()

    def close_unused(self) -> None:
        opening, self._opening = self._opening, None
        if opening is not None:
            opening.add_done_callback(_close_store)

    def _open(self) -> Store:
        from callsheet._record.store import Store

        return Store(self.folder, self._settings.record_timeout)


def _close_store(opening: Future[Store]) -> None:
    if opening.exception() is None:  # else it was raised to whoever waited for it
        opening.result().close()
