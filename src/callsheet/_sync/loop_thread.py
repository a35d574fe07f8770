"""A runtime on a loop in a thread of its own, for callers that have no loop or are about to block theirs.

Tasks are still spawned in the callers' threads, so that each is a snapshot of that moment.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from enum import Enum, auto

from callsheet._engine.blocking import this_thread
from callsheet._runtime.runtime import Runtime
from callsheet._runtime.spawner import Spawner

_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.5


def wait_interruptibly(event: threading.Event) -> None:
    """Python acts on a Ctrl-C that comes just as a thread goes to sleep only when that thread next wakes."""
    while not event.wait(_SECONDS_BETWEEN_SIGNAL_CHECKS):
        pass


class Ending(Enum):
    FINISH = auto()
    """Wait for the tasks, and stop the services."""
    CANCEL = auto()
    WHEN_IDLE = auto()
    """Wait for the tasks and the services too, since their handles may still be in use."""


class LoopThread:
    """Any thread may use it."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        on_open: Callable[[Spawner], None] = lambda spawner: None,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Both callbacks run in the new thread."""
        self._runtime = runtime
        self._on_open, self._on_end = on_open, on_end
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._ending: Future[Ending] = Future()
        self._task: asyncio.Task[None] | None = None
        self._was_interrupted = False
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self.opened: Future[Spawner] = Future()
        self.ended = threading.Event()
        """Better than `Thread.join`, which Ctrl-C leaves believing that the thread has ended."""

    @property
    def is_running(self) -> bool:
        return self.thread.ident is not None and not self.ended.is_set() and self._pid == os.getpid()

    def start(self) -> None:
        with self._lock:
            if self.thread.ident is None:
                self.thread.start()

    def end(self, how: Ending) -> None:
        """Have the runtime close. Only the first call counts."""
        if self._pid == os.getpid():
            with self._lock:
                if not self._ending.done():
                    self._ending.set_result(how)

    def cancel(self) -> None:
        """Have the runtime close and cancel its tasks, even if it is starting, or waits for them already."""
        with self._lock:
            is_cancelling = self._was_interrupted or (
                self._ending.done() and self._ending.result() is Ending.CANCEL
            )
            if not is_cancelling and (self._ending.done() or not self.opened.done()):
                self.interrupt()
            self.end(Ending.CANCEL)

    def interrupt(self) -> None:
        """Do what Ctrl-C does to `async with`: cancel the tasks, or kill those that are being cancelled."""
        with self._lock:
            self._was_interrupted = True
            if self._task is not None:
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def _serve(self) -> None:
        this_thread.serves_runtime = True
        try:
            asyncio.run(self._interruptibly(self._run_runtime))
        except BaseException as error:
            if not self.opened.done():
                is_interruption = isinstance(error, asyncio.CancelledError)
                self.opened.set_exception(
                    RuntimeError("This runtime is closed.") if is_interruption else error
                )
            elif not isinstance(error, asyncio.CancelledError):
                raise
        finally:
            self._on_end()
            self.ended.set()

    async def _interruptibly(self, work: Callable[[], Awaitable[None]]) -> None:
        with self._lock:
            if self._was_interrupted:
                raise asyncio.CancelledError
            self._task = asyncio.current_task()
        try:
            await work()
        finally:
            with self._lock:  # before the loop closes
                self._task = None

    async def _run_runtime(self) -> None:
        runtime = await self._runtime.__aenter__()
        how = Ending.CANCEL
        try:
            spawner = runtime._ready()
            self._on_open(spawner)
            self.opened.set_result(spawner)
            # Shielded, or an interruption would cancel the future under `end`.
            asked = await asyncio.shield(asyncio.wrap_future(self._ending))
            if asked is Ending.WHEN_IDLE:
                await spawner.engine.until(spawner.engine.idle)
            how = asked
        finally:
            await runtime.aclose(cancel=how is Ending.CANCEL)
