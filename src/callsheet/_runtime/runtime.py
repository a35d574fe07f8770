"""The entry point."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import threading
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self, TypeVar, Unpack, overload

import anyio

from callsheet._engine.choice import choose_actor, choose_backend
from callsheet._engine.engine import Cast, Engine
from callsheet._engine.loops import Flag
from callsheet._engine.signals import SignalForwarder
from callsheet._model import checks
from callsheet._model.options import PathLike, Ranks, check_gpus, check_label
from callsheet._model.resources import Host, limit_host
from callsheet._model.settings import Settings
from callsheet._model.tasks import Description, RunOptions, Task, function_name
from callsheet._observers.events import Backlog, Events
from callsheet._runtime.equipment import Equipment, Outfit
from callsheet._runtime.handle import Handle, log_unless_seen
from callsheet._runtime.map import Mapping
from callsheet._runtime.snapshots.copies import private_copy
from callsheet._runtime.snapshots.pooled import PoolSnapshots
from callsheet._runtime.snapshots.tasks import Snapshots
from callsheet._runtime.spawner import Spawner
from callsheet._runtime.waiting import Settlement, as_completed, checked_handles, settle
from callsheet.actors import Collector, Monitor, Reaper, Submitter
from callsheet.actors.table import TaskTable
from callsheet.actors.task import Listener
from callsheet.backends.base import Backend
from callsheet.backends.local import LocalBackend

T = TypeVar("T")
Item = TypeVar("Item")

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_starting = threading.RLock()


class MapOptions(RunOptions, total=False):
    name: str | Callable[[Any], str] | None
    key: Callable[[Any], PathLike | int] | None
    after: Iterable[object] | None


class Runtime:
    """Runs tasks. Use it with `async with`, or bare: `await Runtime().spawn(task)`.

    `cores` and `gpus` are per host, and default to the allocation. `grace` is the seconds between
    SIGTERM and SIGKILL. With `echo`, tasks' output is also written to `sys.stdout` and `sys.stderr`.
    `record` is a folder in which to keep every task's story and output, and from which tasks with a `key`
    resume. `progress` draws a progress bar. `initializer` is called once in each process that runs
    functions, before its first.
    """

    def __init__(
        self,
        backend: str | Backend | type[Backend] | None = None,
        *,
        cores: int | None = None,
        gpus: int | Sequence[int | str] | None = None,
        grace: float = 5.0,
        echo: bool = False,
        record: PathLike | None = None,
        progress: bool = False,
        forward_signals: Iterable[int | str] = (),
        settings: Settings | None = None,
        submitter: Submitter | type[Submitter] | None = None,
        monitor: Monitor | type[Monitor] | None = None,
        reaper: Reaper | type[Reaper] | None = None,
        collector: Collector | type[Collector] | None = None,
        initializer: Callable[[], object] | None = None,
    ) -> None:
        self._initializer = checks.initializer(initializer)
        if not isinstance(settings, Settings | None):
            raise TypeError(
                f"settings must be a Settings, such as Settings(host_timeout=60), not {settings!r}."
            )
        self._settings = settings or Settings()
        self._cores = None if cores is None else checks.whole("cores", cores, 1)
        self._gpus = None if gpus is None else check_gpus("gpus", gpus)
        self._grace = checks.seconds("grace", grace, zero=True)
        self._forwarder = SignalForwarder(forward_signals)
        self._outfit = Outfit(echo, record, progress, self._settings)
        self._backend = choose_backend(backend)
        self._actors = (
            choose_actor("submitter", submitter, Submitter),
            choose_actor("monitor", monitor, Monitor),
            choose_actor("reaper", reaper, Reaper),
            choose_actor("collector", collector, Collector),
        )
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._engine: Engine | None = None
        self._spawner: Spawner | None = None
        self._backlogs: weakref.WeakKeyDictionary[Events, Backlog] = weakref.WeakKeyDictionary()
        self._entered = self._closed = False

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("This runtime has been entered before. Make a new Runtime().")
        self._entered = True
        engine = self._start_engine()
        try:
            if opening := self._outfit.open_record():
                await _finished(opening)
            with anyio.move_on_after(self._settings.start_timeout):
                await _finished(engine.starting)
            self._ready(wait=0).engine.pinned = True
            engine.ensure_driven()
            self._forwarder.install(self._forward)
        except BaseException:
            await self.aclose(cancel=True)
            raise
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        await self.aclose(cancel=error_type is not None)

    async def aclose(self, cancel: bool = False) -> None:
        """Wait for the tasks, or cancel them, and release everything. An interruption cancels them too,
        and a second one kills them without grace."""
        self._closed = True
        if (engine := self._engine) is None or self._pid != os.getpid():
            self._close_readers()
            return
        try:
            if not cancel and engine.hosts:
                await engine.until(engine.idle)
        finally:
            try:
                with anyio.CancelScope(shield=True):
                    await self._shut_down(engine)
            finally:
                self._forwarder.remove()
                engine.stop(wait=True)
                self._outfit.close()
                self._close_readers()

    def spawn(self, task: Description[T]) -> Handle[T]:
        """Snapshot a `Task` or `Command`, queue it, and return its handle."""
        if not isinstance(task, Description):
            cure = "Wrap the function: rt.spawn(Task(f, args=(...)))." if callable(task) else ""
            raise TypeError(f"spawn() takes a Task or a Command, not {type(task).__name__}. {cure}".strip())
        return self._ready().spawn(task)

    @overload
    def map(
        self,
        fn: Callable[[Item], Coroutine[Any, Any, T]],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = True,
        handles: Literal[False] = False,
        ranks: None = None,
        **options: Unpack[MapOptions],
    ) -> Mapping[T]: ...
    @overload
    def map(
        self,
        fn: Callable[[Item], T],
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = True,
        handles: Literal[False] = False,
        ranks: None = None,
        **options: Unpack[MapOptions],
    ) -> Mapping[T]: ...
    @overload
    def map(
        self,
        fn: Callable[[Any], Any],
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = True,
        handles: Literal[True],
        ranks: int | Sequence[Ranks] | None = None,
        **options: Unpack[MapOptions],
    ) -> Mapping[Handle[Any]]: ...
    @overload
    def map(
        self,
        fn: Callable[[Any], Any],
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = True,
        handles: bool = False,
        ranks: int | Sequence[Ranks] | None = None,
        **options: Unpack[MapOptions],
    ) -> Mapping[Any]: ...
    def map(self, fn: Any, items: Any, *, ordered: bool = True, handles: bool = False, **options: Any) -> Any:
        """Call `fn` on each item, a task each, and yield the values.

        A failure is raised in its turn, and cancels the rest. With `handles`, ended handles are yielded
        instead, and failures stop nothing. `name` may be a function of the item, and `key` must be one.
        """
        if not isinstance(items, Iterable | AsyncIterable):
            raise TypeError(f"items must be iterable, such as range(10), not {type(items).__name__}.")
        namer = options.pop("name") if callable(options.get("name")) else None
        if (keyer := options.pop("key", None)) is not None and not callable(keyer):
            raise TypeError("Each item needs its own key. Give a function: key=lambda item: f'run/{item}'.")
        template = Task(fn, (), None, **options)
        given, after = template.name, checked_handles("after", template.after)
        name = given or function_name(fn)
        prepared = self._ready().prepare(fn, template._options, name, keyer is not None)
        announced = self._outfit.announce(items)

        def spawn(item: object, group: Listener) -> Handle[Any]:
            key = None if keyer is None else check_label("key", keyer(item))
            label = (given or key or name) if namer is None else checks.text("name", namer(item))
            if announced is not None:
                announced.items -= 1
            return self._ready().call(prepared, label, (item,), None, after, group, key)

        ordered, handles = checks.flag("ordered", ordered), checks.flag("handles", handles)
        return Mapping(spawn, items, ordered, handles, self._ready().engine)

    def as_completed(self, handles: Iterable[Handle[T]]) -> AsyncIterator[Handle[T]]:
        """Yield each handle when its task ends."""
        return as_completed(checked_handles("as_completed()", handles))

    async def settle(self, handles: Iterable[Handle[T]]) -> Settlement[T]:
        """Wait for all the tasks, and sort them by outcome. Nothing is raised for a failure."""
        return await settle(checked_handles("settle()", handles))

    def events(self) -> Events:
        """Return an async iterator of every change of state from now on."""
        backlog = Backlog(self._settings.event_backlog)
        events = Events(backlog)
        if self._closed and (self._engine is None or self._engine.stopped):
            backlog.close()
            return events
        with self._lock:
            self._backlogs[events] = backlog
            if self._engine is not None:
                _observe(self._engine.table, events, backlog)
        return events

    async def room(self) -> None:
        """Wait until `spawn` would not be refused for `Settings.pending_tasks`."""
        engine, limit = self._engine, self._settings.pending_tasks
        while engine is not None and len(engine.table.live) >= limit:
            await engine.until(lambda: len(engine.table.live) < limit)

    @property
    def hosts(self) -> list[str]:
        """The names that tasks can be pinned to."""
        engine = self._engine if self._engine is not None and self._engine.hosts else self._ready().engine
        return [host.name for host in engine.hosts]

    def __getitem__(self, task_id: int | str) -> Handle[Any]:
        """Return the handle of a task that has not ended. The id may be text, as it is in a URL."""
        number = int(task_id) if isinstance(task_id, str) and task_id.isdecimal() else task_id
        task = self._engine and self._engine.find(number)
        if not task or (handle := task.handle) is None:
            raise KeyError(
                f"There is no unfinished task {task_id!r}. To look at one that has ended, keep its handle."
            )
        return handle  # type: ignore[no-any-return]

    __iter__ = None  # or Python would take `__getitem__` for a sequence's

    def _ready(self, wait: float | None = None) -> Spawner:
        spawner = self._spawner
        if spawner is not None and not spawner.engine.stopped and not self._closed:
            return spawner
        with self._lock:
            engine = self._start_engine()
            if self._spawner is None or self._spawner.engine is not engine:
                try:
                    engine.open(
                        self._hosts_of(engine, self._settings.start_timeout if wait is None else wait)
                    )
                    self._spawner = self._equip(engine)
                except BaseException:
                    engine.stop()
                    raise
            return self._spawner

    def _start_engine(self) -> Engine:
        """Return the engine. One that broke down, or ended with its loop, is replaced."""
        if self._closed:
            raise RuntimeError("This runtime is closed. Make a new Runtime().")
        if self._forwarder.signals and not self._entered:
            raise RuntimeError("forward_signals needs `async with`, which says when the handlers come off.")
        if self._pid != os.getpid():
            raise RuntimeError(
                "This runtime belongs to the process that this one was forked from. Make a new one."
            )
        with self._lock:
            old = self._engine
            if old is not None:
                if not old.stopped:
                    return old
                old.ended.result(self._settings.close_timeout)  # the backend is about to be used again
            table = TaskTable(copy=private_copy)
            table.on_failed = log_unless_seen
            cast = Cast(table, *self._actors, self._backend)
            with _starting:
                _refuse_shared(cast, self._settings.close_timeout)
                engine = self._engine = Engine(cast, self._settings, self._grace)
                _engines.add(engine)
            engine.pinned = old is not None and old.pinned
            weakref.finalize(self, engine.release).atexit = False
            for events, backlog in self._backlogs.items():
                _observe(table, events, backlog)
            return engine

    def _hosts_of(self, engine: Engine, wait: float) -> list[Host]:
        name = type(self._backend).__name__
        try:
            engine.starting.exception(wait)
        except TimeoutError:
            limit = self._settings.start_timeout
            raise TimeoutError(f"{name} did not start within {limit:g} s (Settings.start_timeout).") from None
        given = engine.starting.result()
        hosts = list(given) if isinstance(given, Iterable) else []
        if not hosts or not all(isinstance(host, Host) and host.cores > 0 for host in hosts):
            raise TypeError(
                f"{name}.start() must return a list such as [Host('name', cores=4)], not {given!r}."
            )
        if len({host.name for host in hosts}) < len(hosts):
            raise ValueError(f"{name}.start() returned two hosts with one name. Give each its own.")
        return [limit_host(host, self._cores, self._gpus) for host in hosts]

    def _add_equipment(self, equipment: Equipment) -> None:
        """Have a callback fit out the current spawner, if there is one, and each later one."""
        with self._lock:
            self._outfit.pieces.append(equipment)
            if self._spawner is not None and not self._spawner.engine.stopped:
                equipment(self._spawner)

    def _equip(self, engine: Engine) -> Spawner:
        spawner = Spawner(engine, self._backend, self._make_snapshots(), self._actors[3])
        spawner.collector._taps, spawner.initializer = (), self._initializer
        for equipment in self._outfit.pieces:
            equipment(spawner)
        return spawner

    def _make_snapshots(self) -> Snapshots:
        if self._initializer is None:
            return Snapshots(self._settings)
        return PoolSnapshots(self._settings, (self._initializer, ()), isinstance(self._backend, LocalBackend))

    async def _shut_down(self, engine: Engine) -> None:
        if engine.hosts and not engine.idle():
            engine.cancel_all_soon()
            with anyio.move_on_after(engine.patience):
                await engine.until(engine.idle)
        if self._spawner is not None and engine.idle():
            for finish in self._spawner.on_closing:
                with anyio.move_on_after(self._settings.record_timeout):
                    await _finished(finish())
        engine.stop_soon()
        with anyio.move_on_after(self._settings.close_timeout):
            await _finished(engine.ended)

    def _forward(self, number: int) -> None:
        """SIGTERM means that the job is being ended, so it also stops anything new from starting."""
        if (engine := self._engine) is not None:
            self._closed |= number == signal.SIGTERM
            engine.forward(number)

    def _close_readers(self) -> None:
        for backlog in self._backlogs.values():
            backlog.close()


def _refuse_shared(cast: Cast, patience: float) -> None:
    """An actor holds one runtime's tables, so in two at once it would mix their tasks up."""
    for engine in list(_engines):
        for ours, theirs in zip(cast, engine.cast, strict=True):
            if ours is not theirs or engine.ended.done():
                continue
            if not engine.stopped:
                gc.collect()  # which stops a bare runtime that only a cycle still holds
            if not engine.stopped:
                name = type(ours).__name__
                raise RuntimeError(
                    f"This {name} is in use by another runtime that is still open. Close that first, or give "
                    f"each runtime its own: pass the class {name}, or a new instance."
                )
            engine.ended.result(patience)


def _observe(table: TaskTable, events: Events, backlog: Backlog) -> None:
    def unsubscribe() -> None:
        table.observers = tuple(observer for observer in table.observers if observer != backlog.observe)

    table.observers += (backlog.observe,)
    weakref.finalize(events, unsubscribe)


async def _finished(future: Future[Any]) -> None:
    flag = Flag()
    future.add_done_callback(flag.set)
    await flag.wait()


@atexit.register
def _stop_engines() -> None:
    for engine in list(_engines):
        engine.stop(wait=True)


def _disown_engines() -> None:
    """A fork shares the link to the agent and the loop's epoll set, and must leave both alone."""
    global _starting
    _starting = threading.RLock()  # another thread may have held it
    for engine in _engines:
        engine.stopped, engine.host = True, None
    _engines.clear()


os.register_at_fork(after_in_child=_disown_engines)
