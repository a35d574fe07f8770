"""A stream of every task's changes of state."""

from collections import deque
from typing import NamedTuple, Self

from callsheet._engine.loops import Flag
from callsheet.actors.task import TaskActor
from callsheet.statemachine.lifecycle import State


class Event(NamedTuple):
    """A task entered a state."""

    task_id: int
    name: str
    state: State
    time: float
    missed: int
    """How many events just before this one were dropped, because the reader had fallen too far behind."""


class Backlog:
    """One reader's unread events. The oldest make way, so the runtime never waits for a reader."""

    def __init__(self, limit: int) -> None:
        self.events: deque[tuple[int, int, str, State, float]] = deque(maxlen=limit)
        self.flags: list[Flag] = []
        self.open = True
        self._count = 0

    def observe(self, task: TaskActor) -> None:
        self._count += 1
        self.events.append((self._count, task.job.id, task.job.name, task.state, task.history[-1]))
        self._wake()

    def close(self) -> None:
        self.open = False
        self._wake()

    def _wake(self) -> None:
        while self.flags:
            self.flags.pop().set()


class Events:
    """What `Runtime.events` returns. It ends when the runtime closes."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._last = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        backlog = self._backlog
        while not backlog.events:
            flag = Flag()
            backlog.flags.append(flag)
            try:
                if not backlog.events:
                    if not backlog.open:
                        raise StopAsyncIteration
                    await flag.wait()
            finally:
                backlog.flags = [other for other in backlog.flags if other is not flag]
        number, *fields = backlog.events.popleft()
        missed, self._last = number - self._last - 1, number
        return Event(*fields, missed)  # type: ignore[arg-type, call-arg]

    async def aclose(self) -> None:
        self._backlog.close()
        self._backlog.events.clear()
