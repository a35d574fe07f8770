"""The items of a `map` that have been read from its source, and not yet yielded."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterator
from itertools import repeat
from threading import get_ident
from typing import Any

import anyio

from callsheet._engine.engine import Engine
from callsheet._engine.loops import Flag, checkpoint, set_all
from callsheet._model.requests import Plan
from callsheet._runtime.handle import Handle
from callsheet._runtime.map_runs import RunLength, SpawnedRun, Spawning, take_run
from callsheet._runtime.outcomes import mark_seen
from callsheet._runtime.waiters import Listener
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import TERMINAL, State

ITEMS_PER_CHECKPOINT = 36  # spawned or yielded before the event loop gets a pass
_WIDENING = 8  # more items may run for each that has finished
_LEAST_CEILING = 512  # the window may always grow to this many running items
_ITEMS_PER_CORE_SECOND = 3000  # the rate for which the core queues are kept full
_END = object()


class Window:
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
        self.values: deque[tuple[bytes, str]] = deque()
        """Those of runs, pickled and with their hosts, which are to be yielded before the line."""
        self.runs: dict[TaskDetails, SpawnedRun] = {}
        """The tasks that still stand for more items than their last."""
        self._more_items = 0  # which those have
        self._news: deque[TaskDetails] = deque()  # the runs that have said which item is their last
        self._is_cancelled = False
        self.spawning, self._takes_runs = runs, True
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
        return unread > self._least + ITEMS_PER_CHECKPOINT and self.is_ready()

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
        budget = 2 * ITEMS_PER_CHECKPOINT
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
        assert self.spawning is not None and self._length is not None
        if self._room_for_items() < length:
            return False  # rather than dribble in ever shorter runs
        items: list[bytes] = []
        try:
            others = take_run(source, length, self.spawning, self._engine, items)
        finally:
            if items:
                run = SpawnedRun(items, self._on_news, self._on_end_of_run)
                self._hold_run(self.spawning.spawn(items, run), run, in_line=self._ordered)
        if others is None:
            self.end()
            return False
        for item in others:
            self._takes_runs = False  # or the next such item would be pickled twice too
            self.add(item)
        return True

    def _hold_run(self, handle: Handle[Any], run: SpawnedRun, in_line: bool) -> None:
        self.runs[self._hold(handle, in_line)] = run
        self._more_items += len(run.items) - 1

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
        if self.runs:
            self._follow_runs()
        return self.has_next()

    def has_next(self) -> bool:
        """Like `is_ready`, by what the reader knows already."""
        if self.values:
            return True
        if not self.line or (task := self.line[0]).state not in TERMINAL:
            return False
        return task not in self.runs and task in self.held  # the rest of a run may end before it is held

    def _follow_runs(self) -> None:
        while self._news:
            run = self.runs[task := self._news.popleft()]
            for handle, follower in run.followers:
                self._hold_run(handle, follower, in_line=False)
                self._more_items -= len(follower.items)
            run.is_followed = True
            if not self._ordered:
                self._open(task)
        if self.line and not self.values and (first := self.runs.get(task := self.line[0])) is not None:
            if first.is_followed:
                self._open(task)
            elif task.state in TERMINAL and first.done is None:
                # It was cancelled or lost, which is raised in its turn and ends the map.
                assert task.state is not State.DONE, "a run has ended without a word of its items"
                del self.runs[task]

    def _open(self, task: TaskDetails) -> None:
        """Make a run's values next in turn. Its task is then that of its last item alone."""
        run = self.runs.pop(task)
        assert run.done is not None
        self._more_items -= len(run.done.values)
        self.values.extend(zip(run.done.values, repeat(run.host)))
        if self._ordered:
            self.line.popleft()
            self.line.extendleft([*(handle._task for handle, _ in reversed(run.followers)), task])

    def cancel(self) -> None:
        self.exhausted, self._last_arguments, self._is_cancelled = True, None, True
        # Newest first, so that none moves up into a place that an older one has just left.
        for handle in reversed(self.handles()):
            if handle.state not in TERMINAL:
                handle._ask_to_cancel()
            mark_seen(handle._task)

    def handles(self) -> list[Handle[Any]]:
        """Return all that are not yet yielded. It changes nothing, so any thread may call it."""
        handles, runs = list(self.held.values()), list(self.runs.values())
        for run in runs:  # which grows
            if not run.is_followed:
                for handle, follower in run.followers:
                    handles.append(handle)
                    runs.append(follower)
        return handles

    def clear(self) -> None:
        for each in (self.held, self.line, self.values, self.runs, self._news):
            each.clear()
        self.source_error = None

    def _on_news(self, task: TaskDetails, run: SpawnedRun) -> None:
        """Spawn what a run has left. Not the reader does that, so that closing waits for those items too."""
        assert run.done is not None and self._length is not None and self.spawning is not None
        started = len(run.done.values) + 1
        rest = run.items[started:]
        self._length.note(started, run.done.seconds, was_cut_short=bool(rest))
        length = max(self._length.now(self._most), math.ceil(len(rest) / max(self._vacancies(), 1)))
        for at in range(0, len(rest), length):
            follower = SpawnedRun(rest[at : at + length], self._on_news, self._on_end_of_run)
            handle = self.spawning.spawn_rest(follower.items, task, started + at, follower)
            run.followers.append((handle, follower))
        if self._is_cancelled or task.cancel_requested or self._engine.cancelling:
            for handle, _ in reversed(run.followers):
                handle._ask_to_cancel()
        self._news.append(task)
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
                    if not self._started % ITEMS_PER_CHECKPOINT:
                        await checkpoint()
        except Exception as error:
            self.end(error)
        except BaseException:  # such as a cancelled future that the source was awaiting
            self.end(RuntimeError("The source of the items was cancelled."))
            raise
        else:
            self.end()
