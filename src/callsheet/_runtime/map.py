"""Running a task for each of many items, a bounded number at a time.

Items are read from their source only as the window has room for them, so a source may be endless and memory
does not grow with its length. The reader of the results does the spawning, which makes a slow reader hold the
source back. Only an async source gets a coroutine of its own. Brief items share tasks: see `map_runs.py`.
"""

from __future__ import annotations

import pickle
from collections.abc import AsyncIterable, Callable, Iterable
from threading import get_ident
from typing import Any, Generic, Self, TypeVar

import anyio

from callsheet._engine.engine import Engine
from callsheet._engine.loops import Flag, checkpoint, start_detached
from callsheet._model.tasks import Description
from callsheet._pickling.notices import Notices
from callsheet._runtime.handle import Handle
from callsheet._runtime.map_runs import Spawning
from callsheet._runtime.map_window import ITEMS_PER_CHECKPOINT, Window
from callsheet._runtime.outcomes import mark_seen, outcome
from callsheet._runtime.waiters import Listener
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import TERMINAL, State

T = TypeVar("T")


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
        self._window = Window(spawn, ordered, engine, runs)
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
        if self._until_checkpoint <= 0 or not (window.values or window.has_next()):
            await self._wait_for_next()
        if window.values:
            pickled, host = window.values.popleft()
            try:
                return pickle.loads(pickled)  # type: ignore[no-any-return]
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # loading runs the task's code
                assert window.spawning is not None
                failure = window.spawning.loading_failure(error, host)
            await self.aclose()
            raise failure
        task = window.line.popleft()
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
        while unfinished := [handle for handle in window.handles() if handle.state not in TERMINAL]:
            for handle in unfinished:  # a run may leave further items as it ends
                await handle._ended()
        for handle in window.handles():
            mark_seen(handle._task)
        window.clear()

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
        self._until_checkpoint = ITEMS_PER_CHECKPOINT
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
