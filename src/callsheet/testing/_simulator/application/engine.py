"""As much of an `Engine` as the runtime's own code needs, and its coroutines, run a stretch at a time."""

from collections import deque
from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import Any, cast

from callsheet._engine import blocking
from callsheet._model.resources import Host
from callsheet.actors.actor import Actor, Address
from callsheet.actors.table import TaskTable
from callsheet.actors.task import TaskActor
from callsheet.testing._simulator.stage import SimulatedStage


class SimulatedEngine:
    driver = None
    pinned = True
    has_arrivals = stopped = cancelling = False

    def __init__(self, stage: SimulatedStage, table: TaskTable) -> None:
        self._stage = stage
        self.table = table
        self.calls: deque[Callable[[], object]] = deque()
        self.call = self.calls.append
        self.on_host_joined: set[Any] = set()
        self.added_actor: Actor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)  # its addresses, hosts, settings and features

    @property
    def unfinished(self) -> int:
        return len(self.table.live)

    def present_hosts(self) -> Sequence[Host]:
        return self._stage.hosts

    def usable_cores(self) -> int:
        return sum(host.cores for host in self._stage.hosts)

    def find(self, task_id: int) -> TaskActor | None:
        return self.table.live.get(task_id)

    def tell_task(self, message: object) -> None:
        self._stage.tasks.tell(message)

    def add_actor(self, actor: Actor) -> Address:
        """It shares the application's mailbox."""
        actor._join(self._stage)
        self.added_actor = actor
        return self._stage.tasks

    def ensure_driven(self) -> None:
        pass

    async def until(self, condition: Callable[[], bool]) -> None:
        await _Condition(condition)


class _Condition:
    def __init__(self, holds: Callable[[], bool]) -> None:
        self.holds = holds

    def __await__(self) -> Generator[Any, None, None]:
        yield self


class _Event(_Condition):
    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def holds(self) -> bool:
        return self._is_set


class _Call(blocking.Call):
    def new_event(self) -> blocking.Event:
        return cast(blocking.Event, _Event())


class Routine:
    """The runtime's coroutines wait only for a `Flag` or for the engine, so they need no event loop."""

    def __init__(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._coroutine = coroutine
        self._awaited: _Condition | None = None
        self.is_over = False

    @property
    def can_go_on(self) -> bool:
        return not self.is_over and (self._awaited is None or self._awaited.holds())

    def go_on(self) -> None:
        outer, blocking.this_thread.call = blocking.this_thread.call, _Call()
        try:
            self._awaited = self._coroutine.send(None)
        except StopIteration:
            self.is_over = True
        finally:
            blocking.this_thread.call = outer

    def close(self) -> None:
        self._coroutine.close()
