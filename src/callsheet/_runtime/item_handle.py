"""What `rt[id]` finds: a task, or an item in one of a map's runs."""

from collections.abc import Generator
from numbers import Integral
from typing import Any

from callsheet._engine.engine import Engine
from callsheet._runtime.handle import Handle
from callsheet._runtime.map_runs import SpawnedRun
from callsheet.actors.view import TaskDetails
from callsheet.backends.node.worker.run_log import MOST_ITEMS


class ItemHandle(Handle[Any]):
    """The run's task is the item's only if that is its last."""

    __slots__ = ("_id", "_run", "_shared")

    def __init__(self, item_id: int, shared: Handle[Any], run: SpawnedRun) -> None:
        self._id, self._shared, self._run = item_id, shared._task, run
        self._waiters, self._classes, self._on_end = shared._waiters, shared._classes, None

    @property
    def id(self) -> int:
        return self._id

    @property
    def _shares_its_task(self) -> bool:  # type: ignore[override]
        return self._run.done is None

    @property
    def is_another_items(self) -> bool:
        done = self._run.done
        return done is not None and self._shared.id + len(done.values) != self._id

    @property
    def _task(self) -> TaskDetails:  # type: ignore[override]
        if self.is_another_items:
            raise LookupError(
                f"Task {self._id} was one of a map's brief items, which have no outcome apart from the map. "
                "Give map() handles=True."
            )
        return self._shared

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self._ended().__await__()  # first, since only then is it known whose the outcome is
        return (yield from super().__await__())


def unfinished_handle(task_id: object, engine: Engine, item_class: type[ItemHandle]) -> Handle[Any] | None:
    """Return that of a task, or of an item in a run."""
    if not isinstance(task_id, Integral):  # which numpy's are too
        return None
    task_id = int(task_id)
    # The nearest comes first, since the rest of a run has ids that were the run's.
    tasks = map(engine.find, range(task_id, task_id - MOST_ITEMS, -1))
    task = next((task for task in tasks if task is not None), None)
    handle: Handle[Any] | None = None if task is None else task.owner
    if handle is None or not isinstance(run := handle._on_end, SpawnedRun):
        return handle if handle is not None and handle.id == task_id else None
    item = item_class(task_id, handle, run)
    return None if task_id >= handle.id + len(run.items) or item.is_another_items else item
