"""Running a task for each of many items, a bounded number at a time.

Items are read from their source only as the window has room for them, so a source may be endless and memory
does not grow with its length. The reader of the results does the spawning, which makes a slow reader hold the
source back. Only an async source gets a coroutine of its own. Brief items share tasks: see `map_runs.py`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from threading import get_ident
from typing import Any, Generic, Self, TypeVar

import anyio

from callsheet._engine.engine import Engine
from callsheet._engine.loops import Flag, checkpoint, set_all, start_detached
from callsheet._model.requests import Plan
from callsheet._model.tasks import Description
from callsheet._pickling.notices import Notices
from callsheet._runtime.handle import Handle
from callsheet._runtime.map_runs import RunLength, SpawnedRun, Spawning, take_run
from callsheet._runtime.outcomes import mark_seen, outcome
from callsheet._runtime.waiters import Listener
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import TERMINAL, State

T = TypeVar("T")
_ITEMS_PER_CHECKPOINT = 36  # spawned or yielded before the event loop gets a pass
_WIDENING = 8  # more items may run for each that has finished
_LEAST_CEILING = 512  # the window may always grow to this many running items
_ITEMS_PER_CORE_SECOND = 3000  # the rate for which the core queues are kept full
_END = object()


class _Window:
    """The items in flight. It starts narrow and widens as they finish, so slow items are not read early."""

    def __init__(
        self,
        spawn: Callable[[Any, Listener], Handle[Any]],
        ordered: bool,
        engine: Engine,
        runs: Spawning | None,
    ) -> None:
        settings = engine.settings
        self._spawn = spawn
        self._ordered = ordered
        self._engine = engine
        self._fit_to(engine.usable_cores())
        self._most_bytes = settings.map_bytes
        self._pending_limit = settings.pending_tasks
        self.held: dict[TaskDetails, Handle[Any]] = {}
        """Spawned, and not yet yielded."""
        self.line: deque[TaskDetails] = deque()
        """In the order in which they are to be yielded."""
        self._started = self._finished = self._item_bytes = 0  # of tasks
        self.values: deque[Any] = deque()
        """Those of runs, which are to be yielded before the line."""
        self.runs: dict[TaskDetails, SpawnedRun] = {}
        """The tasks that still stand for more items than their last."""
        self._more_items = 0  # which those have
        self._news: deque[SpawnedRun] = deque()
        self._spawning, self._takes_runs = runs, True
        self._length = None if runs is None else RunLength(runs, engine)
        self._plan: Plan | None = None
        self._last_arguments: object = None  # so that hosts keep what the items share while none is running
        self.exhausted = False
        self.source_error: Exception | None = None
        self.readers: list[Flag] = []
        self.feeder: Flag | None = None
        self.thread = get_ident()
        if engine.elastic:
            engine.on_host_joined.add(self)

    def on_host_joined(self) -> None:
        self._fit_to(self._engine.usable_cores())
        self.wake()

    def _fit_to(self, cores: int) -> None:
        self._least = 2 * cores
        self._most = max(self._least, self._engine.settings.map_window)
        # Enough to keep the core queues full. More would only wait, and lengthen each garbage collection.
        self._most_running = max(
            self._least, _LEAST_CEILING, int(cores * self._engine.lookahead * _ITEMS_PER_CORE_SECOND)
        )

    def room(self) -> int:
        """Return how many more items may be spawned now."""
        if self._started:
            by_progress = self._least + _WIDENING * self._finished
            by_size = max(self._least, self._most_bytes // (self._item_bytes or 1))
            may_run = min(by_progress, by_size, self._most_running)
        else:
            may_run = 1  # the first shows how large the items are
        running = self._started - self._finished
        return min(may_run - running, self._room_for_items(), self._vacancies())

    def _room_for_items(self) -> int:
        return self._most - len(self.held) - self._more_items - len(self.values)

    @property
    def reader_is_behind(self) -> bool:
        """Whether results are waiting, so that more items would only add to them."""
        unread = len(self.held) - (self._started - self._finished)
        return unread > self._least + _ITEMS_PER_CHECKPOINT and self.is_ready()

    def _vacancies(self) -> int:
        return self._pending_limit - self._engine.unfinished

    async def wait(self, flag: Flag) -> None:
        """Wait for one of its own items or, if it has none under way, for others' tasks to make room."""
        if self._started == self._finished and self._vacancies() <= 0:
            await self._engine.until(lambda: self._vacancies() > 0)
        else:
            await flag.wait()

    def add(self, item: object) -> None:
        task = self._hold(self._spawn(item, self._on_end), in_line=self._ordered)
        if len(task.job.arguments) > self._engine.settings.send_ahead_bytes:
            self._takes_runs = False

    def add_from(self, source: Iterator[Any]) -> bool:
        """Spawn a bounded number of items, and return whether there is room for more."""
        budget = 2 * _ITEMS_PER_CHECKPOINT
        while (count := min(self.room(), budget)) > 0:
            if self._takes_runs and self._length is not None and (length := self._length.now(self._most)) > 1:
                return self._add_run(source, length)
            budget -= count
            for _ in range(count):
                if (item := next(source, _END)) is _END:
                    self.end()
                    return False
                self.add(item)
        return not budget

    def _add_run(self, source: Iterator[Any], length: int) -> bool:
        assert self._spawning is not None and self._length is not None
        if self._room_for_items() < length:
            return False  # rather than dribble in ever shorter runs
        items: list[bytes] = []
        try:
            others = take_run(source, length, self._spawning, self._engine, items)
        finally:
            if items:
                self._hold_run(items, None, in_line=self._ordered)
        if others is None:
            self.end()
            return False
        for item in others:
            self._takes_runs = False  # or the next such item would be pickled twice too
            self.add(item)
        return True

    def _hold_run(self, items: list[bytes], first_id: int | None, in_line: bool) -> TaskDetails:
        assert self._spawning is not None
        run = SpawnedRun(items, self._on_news, self._on_end_of_run)
        run.task = task = self._hold(self._spawning.spawn(items, first_id, run), in_line)
        self.runs[task] = run
        self._more_items += len(items) - 1
        return task

    def _hold(self, handle: Handle[Any], in_line: bool) -> TaskDetails:
        task = handle._task
        self._started += 1
        job = task.job
        self._last_arguments = job.arguments
        size = len(job.arguments)
        if job.plan is not self._plan:  # with `each`, a task may bring a large function or stdin of its own
            self._plan = plan = job.plan
            own = plan.function if plan.program is None else plan.program.stdin
            size += len(own or b"") if self._started > 1 else 0
        if size > self._item_bytes:
            self._item_bytes = size
        self.held[task] = handle
        if in_line:
            self.line.append(task)
        return task

    def end(self, error: Exception | None = None) -> None:
        self.exhausted, self.source_error, self._last_arguments = True, error, None
        self.wake()

    def wake(self) -> None:
        set_all(self.readers)
        if (feeder := self.feeder) is not None:
            self.feeder = None
            feeder.set()

    def is_ready(self) -> bool:
        """Whether there is something to yield."""
        line = self.line
        if self.runs:
            self._follow_runs()
        return bool(self.values) or (bool(line) and line[0].state in TERMINAL and line[0] not in self.runs)

    def _follow_runs(self) -> None:
        while self._news and self._spawn_the_rest(self._news[0]):
            followed = self._news.popleft()
            if not self._ordered:
                self._open(followed)
        run = self.runs.get(self.line[0]) if self.line and not self.values else None
        if run is not None and run.followers is not None:
            self._open(run)
        elif run is not None and run.task.state in TERMINAL and run.done is None:
            # It was cancelled or lost, which is raised in its turn and ends the map.
            assert run.task.state is not State.DONE, "a run has ended without a word of its items"
            del self.runs[run.task]

    def _spawn_the_rest(self, run: SpawnedRun) -> bool:
        """Return False if that has to wait for room."""
        assert run.done is not None and self._length is not None
        started = len(run.done.values) + 1
        rest, vacancies = run.items[started:], self._vacancies()
        if rest and vacancies <= 0:
            return False
        self._length.note(started, run.done.seconds, was_cut_short=bool(rest))
        length = max(self._length.now(self._most), -(-len(rest) // max(vacancies, 1)))  # rounded up
        run.followers = [
            self._hold_run(rest[at : at + length], run.task.job.id + started + at, in_line=False)
            for at in range(0, len(rest), length)
        ]
        self._more_items -= len(rest)
        return True

    def _open(self, run: SpawnedRun) -> None:
        """Make a run's values next in turn. Its task is then that of its last item alone."""
        assert run.done is not None and run.followers is not None and self._spawning is not None
        del self.runs[run.task]
        self._more_items -= len(run.done.values)
        if self._ordered:
            self.line.popleft()
            self.line.extendleft([*reversed(run.followers), run.task])
        if (verdict := run.load_values(self.values)) is not None:
            failed = self._hold(self._spawning.fail(verdict, self._on_end_of_run), in_line=False)
            if self._ordered:
                self.line.appendleft(failed)

    def cancel(self) -> None:
        self.exhausted, self._last_arguments = True, None
        self.runs.clear()
        # Newest first, so that none moves up into a place that an older one has just left.
        for task, handle in reversed(list(self.held.items())):
            if task.state not in TERMINAL:
                handle._ask_to_cancel()
            mark_seen(task)

    def _on_news(self, run: SpawnedRun) -> None:
        self._news.append(run)
        self.wake()

    def _on_end(self, task: TaskDetails) -> None:
        if self._length is not None:
            self._length.note_single(task)
        self._on_end_of_run(task)

    def _on_end_of_run(self, task: TaskDetails) -> None:
        self._finished += 1
        if not self._ordered:
            self.line.append(task)
        if self.readers or self.feeder:
            self.wake()

    async def feed(self, items: AsyncIterable[Any], scope: anyio.CancelScope) -> None:
        """Read an async source in a task of its own, so that waiting for it holds back no result."""
        try:
            with scope:
                async for item in items:
                    while self.room() <= 0:
                        self.feeder = flag = Flag()
                        if self.room() <= 0:  # again, since an item may have ended in another thread
                            await self.wait(flag)
                    self.add(item)
                    if not self._started % _ITEMS_PER_CHECKPOINT:
                        await checkpoint()
        except Exception as error:
            self.end(error)
        except BaseException:  # such as a cancelled future that the source was awaiting
            self.end(RuntimeError("The source of the items was cancelled."))
            raise
        else:
            self.end()


class Mapping(Generic[T]):
    """What `map` and `each` return. Closing it, or letting go of it, cancels the items that are left."""

    def __init__(
        self,
        spawn: Callable[[Any, Listener], Handle[Any]],
        items: Iterable[Any] | AsyncIterable[Any],
        ordered: bool,
        handles: bool,
        engine: Engine,
        notices: Notices | None,
        runs: Spawning | None = None,
    ) -> None:
        """With `notices`, the first value is checked for being a task that nobody will run."""
        self._notices = notices
        self._window = _Window(spawn, ordered, engine, runs)
        self._handles = handles
        self._feeding: anyio.CancelScope | None = None
        self._async_items = items if isinstance(items, AsyncIterable) else None
        self._items = None if isinstance(items, AsyncIterable) else iter(items)
        self._until_checkpoint = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        window = self._window
        self._until_checkpoint -= 1
        line, values = window.line, window.values
        if self._until_checkpoint <= 0 or not (
            values or (line and line[0].state in TERMINAL and line[0] not in window.runs)
        ):
            await self._wait_for_next()
        if values:
            return values.popleft()  # type: ignore[no-any-return]
        task = line.popleft()
        handle = window.held.pop(task)
        if window.feeder is not None:
            window.wake()
        if self._notices is not None and task.state is State.DONE:
            self._check_first_value(task)
        if self._handles:
            return handle  # type: ignore[return-value]
        try:
            return outcome(task)  # type: ignore[no-any-return]
        except Exception:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        """Cancel the items that are left, and wait for them to end."""
        window = self._window
        self._abandon()
        for task, handle in list(window.held.items()):
            await handle._ended()
            mark_seen(task)
        window.held.clear()
        window.line.clear()
        window.values.clear()
        window.source_error = None

    def __del__(self) -> None:
        if hasattr(self, "_until_checkpoint"):  # unless `__init__` raised
            self._abandon()

    def _check_first_value(self, task: TaskDetails) -> None:
        notices, self._notices = self._notices, None
        if notices is not None and isinstance(task.value, Description):
            kind = type(task.value).__name__
            notices.warn(
                "map of tasks",
                f"The function given to map() returns a {kind}, which only describes work, so nothing has "
                f"run it. To run them, use rt.each({kind}(...) for item in items).",
            )

    def _abandon(self) -> None:
        self._async_items = None
        if self._feeding is not None and not self._window.exhausted and self._window.thread == get_ident():
            self._feeding.cancel()
        self._window.cancel()

    async def _wait_for_next(self) -> None:
        window = self._window
        self._until_checkpoint = _ITEMS_PER_CHECKPOINT
        if self._async_items is not None:
            items, self._async_items = self._async_items, None
            self._feeding = scope = anyio.CancelScope()
            start_detached(lambda: window.feed(items, scope))
        while True:
            more_room = self._top_up()
            if window.exhausted and not (window.held or window.values):
                window.wake()  # any other reader
                error, window.source_error = window.source_error, None
                raise error or StopAsyncIteration
            window.readers.append(flag := Flag())
            await (checkpoint() if more_room or window.is_ready() else window.wait(flag))
            if window.is_ready():  # unless another reader came first
                if not more_room:
                    self._top_up()
                return

    def _top_up(self) -> bool:
        """Spawn a bounded number of items, and return whether there is room for more."""
        window = self._window
        if self._items is None or window.exhausted or window.reader_is_behind:
            return False
        try:
            return window.add_from(self._items)
        except Exception as error:
            window.end(error)  # raised in its turn, after the items before it
            return False
