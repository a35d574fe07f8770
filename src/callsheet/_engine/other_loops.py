"""The other event loops that have tasks on a bare runtime.

An engine runs on one loop at a time. When that loop ends, the tasks of the others must go on, so each of
them keeps a coroutine waiting, ready to take the engine over.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from typing import Protocol

from callsheet._engine.loops import Flag, LoopDriver, in_event_loop, start_detached

_LEAST_TO_PRUNE = 256


class Movable(Protocol):
    """What it takes to move an engine to another loop."""

    @property
    def lock(self) -> AbstractContextManager[object]: ...
    @property
    def driver(self) -> LoopDriver | None: ...
    def ensure_driven(self) -> LoopDriver | None: ...
    def find(self, task_id: int) -> object: ...
    def on_loop_end(self) -> None: ...


@dataclass(slots=True)
class _Loop:
    flag: Flag = field(default_factory=Flag)
    tasks: set[int] = field(default_factory=set)
    """Ended ones too, until there are `prune_at`."""
    prune_at: int = _LEAST_TO_PRUNE


class OtherLoops:
    """`add`, `add_beside` and `tasks` need the engine's lock."""

    def __init__(self, engine: Movable) -> None:
        self._engine = engine
        self._by_thread: dict[int, _Loop] = {}

    def add(self, task: int) -> None:
        """Note that the calling thread's loop, if it has one, has spawned a task."""
        driver, thread = self._engine.driver, get_ident()
        if not in_event_loop() or (driver is not None and driver.thread == thread):
            return
        if (loop := self._by_thread.get(thread)) is None:
            loop = self._by_thread[thread] = _Loop()
            start_detached(partial(self._wait_to_take_over, loop))
        loop.tasks.add(task)
        if len(loop.tasks) >= loop.prune_at:  # now and then, so that no task's end has to be watched
            loop.tasks = set(filter(self._engine.find, loop.tasks))
            loop.prune_at = _LEAST_TO_PRUNE + 2 * len(loop.tasks)

    def add_beside(self, task: int, other: int) -> None:
        for loop in self._by_thread.values():
            if other in loop.tasks:
                loop.tasks.add(task)

    def tasks(self) -> set[int]:
        # A loop that took the engine over may end before its coroutine has heard of that.
        others = (loop for thread, loop in self._by_thread.items() if thread != get_ident())
        return {task for loop in others for task in loop.tasks}

    def wake(self) -> None:
        """The engine has left its loop."""
        for loop in list(self._by_thread.values()):
            loop.flag.set()

    async def _wait_to_take_over(self, loop: _Loop) -> None:
        engine, thread = self._engine, get_ident()
        try:
            while True:
                await loop.flag.wait()
                with engine.lock:
                    driver = engine.ensure_driven() if any(map(engine.find, loop.tasks)) else None
                    if driver is None or driver.thread == thread:
                        del self._by_thread[thread]
                        return
                    loop.flag = Flag()
        except GeneratorExit:
            raise  # the garbage collector's doing, in any thread
        except BaseException:  # this loop ends too
            with engine.lock:
                del self._by_thread[thread]
                if engine.driver is None:  # and was to take over
                    engine.on_loop_end()
            raise
