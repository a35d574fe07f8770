"""The scenario's tasks as the items of a real `Mapping`, with a reader that may be slow or give up."""

from collections.abc import Callable, Iterator
from typing import Any, cast

from callsheet._engine.engine import Engine
from callsheet._runtime import map_runs
from callsheet._runtime.handle import Handle
from callsheet._runtime.map import Mapping
from callsheet._runtime.waiters import Listener
from callsheet.statemachine.lifecycle import State
from callsheet.testing._simulator.application.calls import Call, call
from callsheet.testing._simulator.application.engine import Routine, SimulatedEngine
from callsheet.testing._simulator.application.submitting import Spawn, Spawning
from callsheet.testing._simulator.stage import Broken, Step


class MapReading(Spawning):
    def __init__(
        self, names: list[str], spawn: Spawn, next_id: Callable[[], int], engine: SimulatedEngine, way: str
    ) -> None:
        super().__init__(names, spawn, next_id)
        self._is_ordered, self._gives_handles = not way.startswith("unordered"), way == "map of handles"
        self._most_held = max(2 * engine.usable_cores(), engine.settings.map_window)
        self._mapping: Mapping[Any] | None = Mapping(
            self._spawn_item,
            list(names),
            self._is_ordered,
            self._gives_handles,
            cast(Engine, engine),
            None,
            self._sharing(),
        )
        self._handles: list[Handle[Any]] = []
        self._read: list[object] = []
        self._error: Exception | None = None
        self._routine: Routine | None = None
        self._is_slow = self._is_over = self._was_given_up = self._was_dropped = False

    @property
    def is_done(self) -> bool:
        return self._is_over

    def calm_steps(self) -> list[Step]:
        return [] if self._is_slow else self.slow_steps()

    def slow_steps(self) -> list[Step]:
        can_read = not self._is_over and (self._routine is None or self._routine.can_go_on)
        return [call("reads its map")] * can_read

    def faults(self) -> Iterator[Step]:
        if self._routine is None and not self._is_over:
            yield from (call("closes its map", fault="cancel"), call("drops its map", fault="cancel"))
            if not self._is_slow:
                yield call("turns slow to read its map", fault="slow")

    def do(self, call: Call) -> None:
        assert self._mapping is not None
        if call.verb == "turns slow to read its map":
            self._is_slow = True
        elif call.verb == "drops its map":
            self._mapping, self._is_over, self._was_given_up, self._was_dropped = None, True, True, True
        else:
            if self._routine is None:
                self._routine = Routine(self._take() if call.verb == "reads its map" else self._close())
            self._routine.go_on()
            if self._routine.is_over:
                self._routine = None

    def check(self, at_rest: bool) -> None:
        handles = self._handles
        if self._count_of_items() - len(self._read) > self._most_held:
            raise Broken("A map reads its source no further than its window", f"it has {len(handles)} items")
        is_closed = self._is_over and not self._was_dropped
        if is_closed and (live := [each.name for each in handles if not each.state.terminal]):
            raise Broken("A map ends only when its items have", f"{live[0]} has not")
        if at_rest and not self._is_over:
            raise Broken("A map ends", f"its reader waits for ever, after {len(self._read)} items")
        if (
            self._is_over
            and not (self._was_given_up or self._error)
            and (self.unspawned or len(self._read) < self._count_of_items())
        ):
            raise Broken("A map yields every item", f"it ended after {len(self._read)}")

    def close(self) -> None:
        if self._routine is not None:
            self._routine.close()
        self._mapping = None

    def _sharing(self) -> map_runs.Spawning | None:
        return None

    def _count_of_items(self) -> int:
        """Return how many it has read from its source."""
        return len(self._handles)

    def _has_failed_in_turn(self) -> bool:
        unread = self._handles[len(self._read) :][:1] if self._is_ordered else self._handles
        return any(each.state is not State.DONE for each in unread)

    def _spawn_item(self, name: str, on_end: Listener) -> Handle[Any]:
        if self._is_over or name != self.unspawned.pop(0):
            raise Broken("A map spawns each item once, in order", f"it spawns {name}")
        self._handles.append(self._spawn(name, on_end))
        return self._handles[-1]

    async def _take(self) -> None:
        assert self._mapping is not None
        try:
            self._check_item(await anext(self._mapping))
        except StopAsyncIteration:
            self._is_over = True
        except Broken:
            raise
        except Exception as error:
            self._error, self._is_over = error.with_traceback(None), True
            if self._gives_handles or not self._has_failed_in_turn():
                raise Broken("A map raises an item's failure in its turn", f"it raised {error!r}") from error

    async def _close(self) -> None:
        assert self._mapping is not None
        self._was_given_up = True
        await self._mapping.aclose()
        self._is_over = True

    def _check_item(self, given: Any) -> None:
        candidates = self._handles[len(self._read) :][:1] if self._is_ordered else self._handles
        if self._gives_handles:
            is_right = given in candidates and given.state.terminal
        else:
            values = [each._task.value for each in candidates if each.state is State.DONE]
            is_right = values.count(given) > (0 if self._is_ordered else self._read.count(given))
        if not is_right:
            raise Broken("A map yields each item's own outcome, once", f"item {len(self._read)} is {given!r}")
        self._read.append(given)
