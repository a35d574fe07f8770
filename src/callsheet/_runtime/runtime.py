"""The entry point: `Runtime` checks its arguments, and owns an engine and a spawner for it.

Nothing starts until the first `spawn` or `async with`. A bare runtime, one without `async with`, may outlive
the event loop that it was first used on. Its engine ends with that loop, and the next `spawn` starts another.
"""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Sequence
from collections.abc import Mapping as Counts
from functools import partial
from typing import Any, Literal, Self, TypeVar, Unpack, overload

import anyio

from callsheet._engine.choice import choose_actor, choose_backend
from callsheet._engine.engine import Actors, Engine
from callsheet._engine.file_checks import FileChecks
from callsheet._engine.loops import finished
from callsheet._engine.signals import SignalForwarder
from callsheet._model import checks
from callsheet._model.memory import check_size
from callsheet._model.options import PathLike, Ranks, check_gpus, check_label, check_resources
from callsheet._model.resources import Host, limit_host
from callsheet._model.service import Service
from callsheet._model.settings import Settings
from callsheet._model.tasks import Description, RunOptions, Task, function_name
from callsheet._observers.events import Backlog, Events
from callsheet._runtime.engines import start_engine
from callsheet._runtime.handle import Handle
from callsheet._runtime.item_handle import ItemHandle, unfinished_handle
from callsheet._runtime.map import Mapping
from callsheet._runtime.map_runs import FunctionSpawning, may_share_tasks
from callsheet._runtime.observing import Observing
from callsheet._runtime.services import ServiceHandle, finish_tasks_then_services
from callsheet._runtime.snapshots.copies import private_copy
from callsheet._runtime.snapshots.pooled import PoolSnapshots
from callsheet._runtime.snapshots.tasks import Snapshots
from callsheet._runtime.spawner import HandleClasses, Spawner
from callsheet._runtime.subtasks import SubTasks
from callsheet._runtime.waiters import Listener, Waiters
from callsheet._runtime.waiting import Settlement, as_completed, checked_handles, settle
from callsheet.actors import Collector, Monitor, Reaper, Submitter
from callsheet.actors.observer import Observer
from callsheet.actors.table import TaskTable
from callsheet.backends.base import Backend
from callsheet.backends.local import LocalBackend
from callsheet.statemachine.lifecycle import State

T = TypeVar("T")
Item = TypeVar("Item")


class MapOptions(RunOptions, total=False):
    name: str | Callable[[Any], str] | None
    key: Callable[[Any], PathLike | int] | None
    after: Iterable[object] | None


class Runtime:
    """Runs tasks. Use it with `async with`, or bare: `await Runtime().spawn(task)`.

    `cores`, `gpus` and `memory` are per host, and default to the allocation. `resources` counts things
    of the user's own, such as licences, for the whole runtime. `grace` is the seconds between
    SIGTERM and SIGKILL. With `echo`, tasks' output is also written to `sys.stdout` and `sys.stderr`.
    `record` is a folder in which to keep every task's story and output, and from which tasks with a `key`
    resume. `progress` draws a progress bar. `initializer` is called once in each process that runs
    functions, before its first. Each of `observers` is told what happens to every task.
    """

    _handle_classes = HandleClasses()
    _item_handle = ItemHandle
    _logs_unseen_failures = True
    _remembers_keys = True
    """Whether a record keeps every key in memory, in order to refuse a duplicate."""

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
        observers: Iterable[Observer] = (),
        memory: str | float | None = None,
        resources: Counts[str, int] | None = None,
    ) -> None:
        self._initializer = checks.initializer(initializer)
        if not isinstance(settings, Settings | None):
            raise TypeError(
                f"settings must be a Settings, such as Settings(host_timeout=60), not {settings!r}."
            )
        self._settings = settings or Settings()
        self._cores = None if cores is None else checks.whole("cores", cores, 1)
        self._gpus = None if gpus is None else check_gpus("gpus", gpus)
        self._memory = None if memory is None else check_size("memory", memory)
        # Not a method, since the engine keeps it and must not keep the runtime alive.
        self._limit_host = partial(limit_host, cores=self._cores, gpus=self._gpus, memory=self._memory)
        self._resources = check_resources("resources", {} if resources is None else resources)
        self._grace = checks.seconds("grace", grace, zero=True)
        self._forwarder = SignalForwarder(forward_signals)
        self._observing = Observing(observers, echo, record, progress, self._settings, self._remembers_keys)
        self._backend = choose_backend(backend)
        self._actors = Actors(
            choose_actor("submitter", submitter, Submitter),
            choose_actor("monitor", monitor, Monitor),
            choose_actor("reaper", reaper, Reaper),
            choose_actor("collector", collector, Collector),
            self._backend,
        )
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._engine: Engine | None = None
        self._spawner: Spawner | None = None
        self._entered = self._closed = False
        weakref.finalize(self, self._observing.release)  # which also runs when the interpreter exits

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("This runtime has been entered before. Make a new Runtime().")
        self._entered = True
        engine = self._start_engine()
        try:
            if opening := self._observing.open_record():
                await finished(opening)
            with anyio.move_on_after(self._settings.start_timeout):
                await finished(engine.starting)
            self._ready(wait=0)  # which raises if the backend failed, or has not started by now
            engine.pinned = True
            engine.ensure_driven()
            self._forwarder.install(self._forward)
        except BaseException:
            await self.aclose(cancel=True)
            raise
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        await self.aclose(cancel=error_type is not None)

    async def aclose(self, cancel: bool = False) -> None:
        """Wait for the tasks and stop the services, or cancel them all, and release everything.

        An interruption cancels them too, and a second one kills them without grace.
        """
        self._closed = True
        if self._pid != os.getpid():
            return  # everything is the parent's, and a fork has no loop to wait on
        engine = self._engine
        try:
            if engine is not None and engine.is_open and not cancel:
                await finish_tasks_then_services(engine)
        finally:
            try:
                with anyio.CancelScope(shield=True):
                    if engine is not None:
                        await self._shut_down(engine)
                    await self._observing.aclose()
            finally:  # these block, but have nothing left to do unless the above was interrupted
                if engine is not None:
                    self._forwarder.remove()
                    engine.stop(wait=True)
                    engine.join_threads()
                self._observing.close()

    @overload
    def spawn(self, task: Service[T]) -> ServiceHandle[T]: ...
    @overload
    def spawn(self, task: Description[T]) -> Handle[T]: ...
    def spawn(self, task: Description[Any]) -> Handle[Any]:
        """Snapshot a `Task`, `Command` or `Service`, queue it, and return its handle."""
        if not isinstance(task, Description):
            cure = "Wrap the function: rt.spawn(Task(f, args=(...)))." if callable(task) else ""
            raise TypeError(f"spawn() takes a Task or a Command, not {type(task).__name__}. {cure}".strip())
        return self._ready().spawn(task)

    def put(self, value: T) -> Handle[T]:
        """Snapshot a value for any number of tasks, and return a handle that is DONE and stands for it.

        The value travels once to each host and is held there once, until the handle and its tasks are gone.
        """
        return self._ready().put(value)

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
        name = given or function_name(template.fn)
        prepared = self._ready().prepare(template.fn, template._options, name, keyer is not None)
        announced = self._observing.announce(items)

        def spawn(item: object, on_end: Listener) -> Handle[Any]:
            key = None if keyer is None else check_label("key", keyer(item))
            label = (given or key or name) if namer is None else checks.text("name", namer(item))
            if announced is not None:
                announced.items -= 1
            return self._ready().call(prepared, label, (item,), None, after, on_end, key)

        ordered, handles = checks.flag("ordered", ordered), checks.flag("handles", handles)
        spawner = self._ready()
        runs = None
        if not (handles or namer or keyer or after) and may_share_tasks(prepared, spawner.engine):
            runs = FunctionSpawning(self._ready, prepared, name)
        return Mapping(spawn, items, ordered, handles, spawner.engine, spawner.snapshots.notices, runs)

    @overload
    def each(
        self,
        tasks: Iterable[Description[T]] | AsyncIterable[Description[T]],
        *,
        ordered: bool = True,
        handles: Literal[False] = False,
    ) -> Mapping[T]: ...
    @overload
    def each(
        self,
        tasks: Iterable[Description[T]] | AsyncIterable[Description[T]],
        *,
        ordered: bool = True,
        handles: Literal[True],
    ) -> Mapping[Handle[T]]: ...
    @overload
    def each(
        self,
        tasks: Iterable[Description[Any]] | AsyncIterable[Description[Any]],
        *,
        ordered: bool = True,
        handles: bool,
    ) -> Mapping[Any]: ...
    def each(self, tasks: Any, *, ordered: bool = True, handles: bool = False) -> Any:
        """Run each `Task` or `Command`, a bounded number at a time, and yield the values as `map` does."""
        if not isinstance(tasks, Iterable | AsyncIterable):
            raise TypeError(
                f"tasks must be iterable, such as a list of Commands, not {type(tasks).__name__}."
            )
        ordered, handles = checks.flag("ordered", ordered), checks.flag("handles", handles)
        announced = self._observing.announce(tasks)

        def spawn(task: object, on_end: Listener) -> Handle[Any]:
            if not isinstance(task, Description):
                cure = "To call a function on each item, use rt.map(fn, items)."
                raise TypeError(f"each() takes Tasks and Commands, not {type(task).__name__}. {cure}")
            if announced is not None:
                announced.items -= 1
            return self._ready().spawn(task, on_end)

        return Mapping(spawn, tasks, ordered, handles, self._ready().engine, None)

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
        self._observing.add(backlog)
        weakref.finalize(events, self._observing.remove, backlog).atexit = False
        return events

    async def room(self) -> None:
        """Wait until `spawn` would not be refused for `Settings.pending_tasks`."""
        engine, limit = self._engine, self._settings.pending_tasks
        while engine is not None and engine.unfinished >= limit:
            await engine.until(lambda: engine.unfinished < limit)

    @property
    def hosts(self) -> list[str]:
        """The names that tasks can be pinned to. Where hosts come and go, those that are here now."""
        engine = self._engine if self._engine is not None and self._engine.is_open else self._ready().engine
        return [host.name for host in engine.present_hosts()]

    def __getitem__(self, task_id: int | str) -> Handle[Any]:
        """Return the handle of a task that has not ended. The id may be text, as it is in a URL."""
        number = int(task_id) if isinstance(task_id, str) and task_id.isdecimal() else task_id
        engine = self._engine
        if engine is None or (handle := unfinished_handle(number, engine, self._item_handle)) is None:
            raise KeyError(
                f"There is no unfinished task {task_id!r}. To look at one that has ended, keep its handle."
            )
        return handle

    __iter__ = None  # or Python would take `__getitem__` for a sequence's

    def __repr__(self) -> str:
        engine, folder = self._engine, self._observing.folder
        if engine is not None and engine.is_open and not engine.stopped:
            hosts = engine.present_hosts()
            running = sum(task.state is State.RUNNING for task in list(engine.table.live.values()))
            place = hosts[0].name if len(hosts) == 1 else f"{len(hosts)} hosts"
            cores = sum(host.cores for host in hosts)
            standing = f"{running:,} running, {max(engine.unfinished - running, 0):,} waiting; "
            standing += f"{cores:,} {'core' if cores == 1 else 'cores'} on {place}"
        else:
            standing = "closed" if self._closed else "not started"
        return f"<Runtime: {standing}{'' if folder is None else f'; record in {folder}'}>"

    def _ready(self, wait: float | None = None) -> Spawner:
        """Return the spawner of an open engine, waiting up to `wait` seconds for a backend to start."""
        spawner = self._spawner
        if spawner is not None and not spawner.engine.stopped and not self._closed:
            return spawner
        with self._lock:
            engine = self._start_engine()
            if self._spawner is None or self._spawner.engine is not engine:
                try:
                    hosts = self._hosts_of(engine, self._settings.start_timeout if wait is None else wait)
                    self._spawner = self._open(engine, hosts)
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
            engine = self._engine = start_engine(
                self._actors, self._settings, self._grace, self._observing.folder
            )
            engine.pinned = old is not None and old.pinned
            # The tasks of `Runtime().spawn(task)` go on, though nothing refers to the runtime any more.
            weakref.finalize(self, engine.release).atexit = False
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
        are_hosts = all(isinstance(host, Host) and host.cores > 0 for host in hosts)
        if not (are_hosts and (hosts or engine.elastic)):
            raise TypeError(
                f"{name}.start() must return a list such as [Host('name', cores=4)], not {given!r}."
            )
        if len({host.name for host in hosts}) < len(hosts):
            raise ValueError(f"{name}.start() returned two hosts with one name. Give each its own.")
        return list(map(self._limit_host, hosts))

    def _open(self, engine: Engine, hosts: list[Host]) -> Spawner:
        snapshots = self._make_snapshots()
        file_checks = FileChecks(engine)
        observers, cache, on_stop = self._observing.start(
            engine, hosts, snapshots, self._initializer, file_checks
        )
        waiters = Waiters(engine, self._logs_unseen_failures)
        spawner = Spawner(engine, snapshots, waiters, cache, self._handle_classes)
        waiters.requested = SubTasks(spawner, waiters).serve
        table = TaskTable(waiters, cache, spawner.add_inputs, private_copy, file_checks.after_task)
        engine.open(hosts, self._limit_host, self._resources, table, observers, on_stop)
        return spawner

    @property
    def _is_local(self) -> bool:
        return isinstance(self._backend, LocalBackend)

    def _make_snapshots(self) -> Snapshots:
        if self._initializer is None:
            return Snapshots(self._settings)
        return PoolSnapshots(self._settings, (self._initializer, ()), self._is_local)

    async def _shut_down(self, engine: Engine) -> None:
        if engine.is_open and not engine.idle():
            engine.cancel_all_soon()
            with anyio.move_on_after(engine.patience):
                await engine.until(engine.idle)
        if engine.idle():  # else the observers have yet to see the stop end the last tasks
            await self._observing.aclose_for_engine()
        engine.stop_soon()
        with anyio.move_on_after(self._settings.close_timeout):
            await finished(engine.ended)

    def _note_signal(self, number: int) -> None:
        """For a command that handles signals itself, and cancels its tasks for this one."""
        if (engine := self._engine) is not None:
            engine.note_signal(number)

    def _forward(self, number: int) -> None:
        """SIGTERM means that the job is being ended, so it also stops anything new from starting."""
        if (engine := self._engine) is not None:
            self._closed |= number == signal.SIGTERM
            engine.forward(number)
