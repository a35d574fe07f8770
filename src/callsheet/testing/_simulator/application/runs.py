"""A map whose items share tasks. Each such task has the name of its first item."""

from collections.abc import Callable
from typing import Any

from callsheet._model.runs import Run
from callsheet._runtime.handle import Handle
from callsheet._runtime.map_runs import Spawning
from callsheet._runtime.waiters import Listener
from callsheet.actors.task import may_still_run
from callsheet.actors.view import TaskDetails
from callsheet.statemachine.lifecycle import State
from callsheet.testing._simulator.application.mapping import MapReading
from callsheet.testing._simulator.clusters.ranks import value_of
from callsheet.testing._simulator.stage import Broken

_OWN_OUTCOME = "A map yields each item's own outcome, once"


class RunReading(MapReading):
    """It is the map's `Spawning` too."""

    least_streak = 1

    def __init__(self, spawn_run: Callable[[str, Run, Listener], Handle[Any]], *others: Any) -> None:
        super().__init__(*others)
        self._spawn_run = spawn_run
        self._names = list(self.unspawned)
        self._runs: dict[Handle[Any], Any] = {}

    def _sharing(self) -> Spawning:
        return self

    def is_observed(self) -> bool:
        return False

    def pickled(self, item: object) -> bytes:
        return self.unspawned.pop(0).encode()

    def spawn(self, items: list[bytes], on_end: Listener) -> Handle[Any]:
        handle = self._spawn_run(items[0].decode(), Run(items), on_end)
        self._handles.append(handle)
        self._runs[handle] = on_end
        return handle

    def spawn_rest(self, items: list[bytes], run: TaskDetails, index: int, on_end: Listener) -> Handle[Any]:
        return self.spawn(items, on_end)

    def loading_failure(self, error: BaseException, host: str) -> Exception:
        return Broken(_OWN_OUTCOME, f"a value is lost: {error!r}")

    def _count_of_items(self) -> int:
        return len(self._names) - len(self.unspawned)

    def _check_item(self, given: Any) -> None:
        due = self._names[len(self._read) :][:1] if self._is_ordered else self._names
        if given not in map(value_of, due) or given in self._read:
            raise Broken(_OWN_OUTCOME, f"item {len(self._read)} is {given!r}")
        self._read.append(given)

    def _has_failed_in_turn(self) -> bool:
        for handle in (each for each in self._handles if each.state in (State.FAILED, State.CANCELED)):
            run, name = self._runs.get(handle), handle.name
            if run is not None and run.done is not None:
                name = run.items[len(run.done.values)].decode()
            elif (
                run is not None
                and State.RUNNING in handle._task.timeline
                and not may_still_run(handle._task.verdict)
            ):
                raise Broken("A run says which item ended it", f"{name} does not")
            if not self._is_ordered or name == self._names[len(self._read)]:
                return True
        return False
