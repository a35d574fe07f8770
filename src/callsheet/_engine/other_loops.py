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

_LEAST_TO_WEED = 256


class Hosted(Protocol):
    """What guests need of an engine."""

    @property
    def lock(self) -> AbstractContextManager[object]: ...
    @property
    def host(self) -> LoopDriver | None: ...
    def ensure_driven(self) -> LoopDriver | None: ...
    def find(self, task_id: int) -> object: ...
    def on_loop_end(self) -> None: ...


@dataclass(slots=True)
class _Guest:
    flag: Flag = field(default_factory=Flag)
    tasks: set[int] = field(default_factory=set)
    """Ended ones too, until there are `weed_at`."""
    weed_at: int = _LEAST_TO_WEED


class Guests:
    """`add` and `tasks` need the engine's lock."""

    def __init__(self, engine: Hosted) -> None:
        self._engine = engine
        self._by_thread: dict[int, _Guest] = {}

    def add(self, task: int) -> None:
        """Note that the calling thread's loop, if it has one, has spawned a task."""
        host, thread = self._engine.host, get_ident()
        if not in_event_loop() or (host is not None and host.thread == thread):
            return
        if (guest := self._by_thread.get(thread)) is None:
            guest = self._by_thread[thread] = _Guest()
            start_detached(partial(self._stand_by, guest))
        guest.tasks.add(task)
        if len(guest.tasks) >= guest.weed_at:
            guest.tasks = set(filter(self._engine.find, guest.tasks))
            guest.weed_at = _LEAST_TO_WEED + 2 * len(guest.tasks)

    def tasks(self) -> set[int]:
        # A loop that took the engine over may end before its coroutine has heard of that.
        others = (guest for thread, guest in self._by_thread.items() if thread != get_ident())
        return {task for guest in others for task in guest.tasks}

    def wake(self) -> None:
        """The engine has left its loop."""
        for guest in list(self._by_thread.values()):
            guest.flag.set()

    async def _stand_by(self, guest: _Guest) -> None:
        engine, thread = self._engine, get_ident()
        try:
            while True:
                await guest.flag.wait()
                with engine.lock:
                    host = engine.ensure_driven() if any(map(engine.find, guest.tasks)) else None
                    if host is None or host.thread == thread:
                        del self._by_thread[thread]
                        return
                    guest.flag = Flag()
        except GeneratorExit:
            raise  # the garbage collector's doing, in any thread
        except BaseException:  # this loop ends too
            with engine.lock:
                del self._by_thread[thread]
                if engine.host is None:  # and was to take over
                    engine.on_loop_end()
            raise
