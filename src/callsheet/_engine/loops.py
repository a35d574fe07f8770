"""The little that differs between asyncio and trio: working beside the user's tasks, and waking them.

anyio cannot do these for us. It starts tasks only inside a task group, which a bare `Runtime().spawn(...)`
does not have, and its events may be set only from their own thread. Neither library is imported here:
whichever is running has been imported by the application.
"""

import contextvars
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any, Protocol

import anyio

from callsheet._engine import blocking
from callsheet._engine.blocking import asyncio_loop, this_thread, trio_token

_detached: set[object] = set()  # asyncio keeps only weak references to its tasks


def in_event_loop() -> bool:
    return bool(asyncio_loop() or trio_token())


class Flag:
    """An event for one wait, which any thread may set."""

    __slots__ = ("_call_soon", "_future", "_loop", "_thread", "wait")

    wait: Callable[[], Any]

    def __init__(self) -> None:
        self._thread: int | None = get_ident()
        self._loop = loop = asyncio_loop()
        if (call := this_thread.call) is not None and blocking.is_blocking():
            event = call.new_event()
            self._thread = self._loop = None
            self._call_soon: Callable[[Any], object] = lambda _: event.set()
            self.wait = lambda: event
        elif loop:
            self._future = future = loop.create_future()
            self.wait = lambda: future
        else:
            self._future = anyio.Event()
            self._call_soon = trio_token().run_sync_soon
            self.wait = self._future.wait

    def set(self, _: object = None) -> None:
        if get_ident() != self._thread:
            try:
                (self._loop.call_soon_threadsafe if self._loop else self._call_soon)(self.set)
            except RuntimeError:
                return  # its loop has ended, so nobody waits any more
        elif not self._loop:
            self._future.set()
        elif not self._future.done() and not self._loop.is_closed():
            self._future.set_result(None)


def set_all(flags: list[Flag]) -> None:
    """Empty a list to which other threads may add, and which they may be emptying too."""
    while flags:
        try:
            flag = flags.pop()
        except IndexError:
            return
        flag.set()


async def checkpoint() -> None:
    if not blocking.is_blocking():
        await anyio.lowlevel.checkpoint()


def move_on_after(seconds: float | None) -> AbstractContextManager[object]:
    return blocking.move_on_after(seconds) if blocking.is_blocking() else anyio.move_on_after(seconds)


async def finished(future: Future[Any]) -> None:
    """Wait for a future that another thread completes. Cancelling the wait leaves the future alone."""
    flag = Flag()
    future.add_done_callback(flag.set)
    await flag.wait()


def start_detached(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run a coroutine that raises nothing but its cancellation, outside any task group."""
    if loop := asyncio_loop():
        task = loop.create_task(work())
        _detached.add(task)
        task.add_done_callback(_detached.discard)
    else:
        sys.modules["trio"].lowlevel.spawn_system_task(work, context=contextvars.copy_context())


def defer_interrupts(*functions: Callable[..., Any]) -> None:
    """Have trio hold a Ctrl-C back while these functions run. asyncio does that for every first one."""
    if trio_token():
        for function in functions:
            sys.modules["trio"].lowlevel.enable_ki_protection(function)


class LoopDriver(Protocol):
    """Calls `turn(True)` whenever a descriptor is readable, and `on_end` if the loop ends before `stop`."""

    library: str
    thread: int

    @property
    def running(self) -> bool: ...

    def wake(self) -> None:
        """Have `turn` called soon."""

    def stop(self) -> None: ...


class _AsyncioDriver:
    library = "asyncio"

    def __init__(self, loop: Any, fd: int, turn: Callable[[bool], None], on_end: Callable[[], None]) -> None:
        self.thread = get_ident()
        self._loop, self._fd, self._turn, self._on_end = loop, fd, turn, on_end
        self._context = context = contextvars.Context()  # of no one request
        self._woken = self._readable = False
        context.run(loop.add_reader, fd, self._on_readable)
        self._stopped = loop.create_future()
        # `asyncio.run` cancels every task as it ends, and that is the only notice it gives.
        self._task = loop.create_task(self._stay(), name="callsheet", context=context)
        self._task.add_done_callback(self._on_done)
        self._active = True

    @property
    def running(self) -> bool:
        return bool(self._loop.is_running())

    def wake(self) -> None:
        if not self._woken:
            self._loop.call_soon(self._on_woken, context=self._context)
            self._woken = True  # only now: a Ctrl-C in between must not leave it waiting for a call

    def _on_woken(self) -> None:
        readable, self._woken, self._readable = self._readable, False, False
        self._turn(readable)

    def _on_readable(self) -> None:
        if self._woken:  # one turn for each pass of the loop, however much there is to do
            self._readable = True
        else:
            self._turn(True)

    def stop(self) -> None:
        self._active = False
        if not self._loop.is_closed():
            self._loop.remove_reader(self._fd)
            if not self._stopped.done():
                self._stopped.set_result(None)

    async def _stay(self) -> None:
        await self._stopped

    def _on_done(self, _: object) -> None:
        if self._active:
            self._on_end()


class _TrioDriver:
    library = "trio"

    def __init__(
        self, fd: int, turn: Callable[[bool], None], on_end: Callable[[], None], ring: Callable[[], None]
    ):
        import trio

        self.thread = get_ident()
        self.running = True
        self.wake = ring
        self._scope = trio.CancelScope()
        trio.lowlevel.spawn_system_task(self._serve, fd, turn, on_end, name="callsheet")

    def stop(self) -> None:
        if self.running:
            self.running = False
            self._scope.cancel()

    async def _serve(self, fd: int, turn: Callable[[bool], None], on_end: Callable[[], None]) -> None:
        import trio

        try:
            with self._scope:
                while self.running:
                    await trio.lowlevel.wait_readable(fd)
                    turn(True)
        finally:
            if self.running:
                on_end()


def drive_here(
    fd: int, turn: Callable[[bool], None], on_end: Callable[[], None], ring: Callable[[], None]
) -> LoopDriver:
    """`ring` must make `fd` readable."""
    if loop := asyncio_loop():
        return _AsyncioDriver(loop, fd, turn, on_end)
    return _TrioDriver(fd, turn, on_end, ring)
