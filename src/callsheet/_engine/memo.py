"""Doing the work on a dependency's value once, when many tasks have been waiting for it."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from callsheet._engine.engine import Engine
from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.requests import Job
from callsheet._runtime.snapshots.pickling import CannotTravel
from callsheet._runtime.snapshots.tasks import Inputs
from callsheet._runtime.spawner import Spawner
from callsheet.backends.wire.payloads import is_plain

T = TypeVar("T")


class BriefMemo(Generic[T]):
    """Remembers by identity, until the actors have caught up: after that the values may have changed."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._known: dict[tuple[int, ...], tuple[object, T]] = {}

    def get(self, values: Sequence[object], compute: Callable[[], T]) -> T:
        if all(map(is_plain, values)):
            return compute()
        if not self._known:
            self._engine.call(self._known.clear)
        if (key := tuple(map(id, values))) not in self._known:
            self._known[key] = values, compute()  # keeping the values keeps their ids
        return self._known[key][1]


def share_inputs(spawner: Spawner) -> None:
    """Have the tasks that take the same dependencies' values share one pickle of them."""
    memo: BriefMemo[Inputs] = BriefMemo(spawner.engine)

    def complete(job: Job, values: list[object]) -> Job | Verdict:
        try:
            return spawner.snapshots.with_inputs(
                job, memo.get(values, lambda: spawner.snapshots.inputs(values))
            )
        except CannotTravel as error:
            return error.verdict

    spawner.engine.table.complete = complete
