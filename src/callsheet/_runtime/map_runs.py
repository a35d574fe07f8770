"""A map's side of its runs (`_model/runs.py`): how many items go in each, and what becomes of them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

from callsheet._engine.engine import Engine
from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.diagnosis.evidence import with_error
from callsheet._model.endings import Ending
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.options import NO_OPTIONS
from callsheet._model.packing import text_of
from callsheet._model.requests import Job
from callsheet._model.runs import BATCHES_PER_RUN, ItemsDone, Run
from callsheet._runtime.handle import Handle
from callsheet._runtime.snapshots.pickling import CannotTravel
from callsheet._runtime.snapshots.tasks import FunctionSnapshot
from callsheet._runtime.spawner import Prepared, Spawner, next_ids
from callsheet._runtime.waiters import Listener
from callsheet.actors import Collector, Monitor, Reaper, Submitter
from callsheet.actors.view import TaskDetails
from callsheet.backends.node.worker.run_log import MOST_ITEMS

_SHARE_OF_ITS_TIME = 0.75  # which a run is sized for, so that few are cut short
_ITEMS_REMEMBERED = 64  # in the typical duration
_LENGTH_PER_STREAK = 4
_RUNS_PER_CORE = 4  # which a map's window must have room for


class Spawning(Protocol):
    """How one map's items become tasks, other than one by one."""

    least_streak: int
    """How many items in a row must have done nothing but return, before the next share tasks."""

    def is_observed(self) -> bool:
        """Whether anything wants to hear of each item."""

    def pickled(self, item: object) -> bytes | None:
        """Return its arguments, or None if it needs a task of its own."""

    def spawn(self, items: list[bytes], on_end: Listener) -> Handle[Any]: ...

    def spawn_rest(self, items: list[bytes], run: TaskDetails, index: int, on_end: Listener) -> Handle[Any]:
        """Spawn the items that a run has left, from `index` on. Call it within a turn."""

    def loading_failure(self, error: BaseException, host: str) -> Exception:
        """Return what to raise for an item whose value cannot be loaded."""


class FunctionSpawning:
    least_streak = 8

    def __init__(self, ready: Callable[[], Spawner], prepared: Prepared, name: str) -> None:
        plan, function, _, _ = prepared
        assert isinstance(function, FunctionSnapshot)
        self._ready, self._plan, self._function, self._name = ready, plan, function, name
        self._spawner = spawner = ready()
        self._arguments = spawner.snapshots.arguments
        self._observers = spawner.engine.observers
        self._is_settled = False
        self._most_bytes = spawner.engine.settings.send_ahead_bytes // 2
        self._classes = dict.fromkeys(function.classes)  # to which the values may refer

    def is_observed(self) -> bool:
        observers = self._observers
        return bool(observers.on_spawned or observers.on_changed or observers.on_wrote)

    def pickled(self, item: object) -> bytes | None:
        try:
            arguments = self._arguments(self._function, (item,), None)
        except CannotTravel:
            return None  # its own task will fail with that
        payload: object = arguments
        packed = self._function.packed
        if not isinstance(arguments, bytes):
            payload, packed, findings, classes = arguments
            if findings.handles or findings.dragon_type:
                return None
            self._classes.update(dict.fromkeys(classes))
        if packed is not self._plan.function:  # the item leads to further modules, which travel with the plan
            if self._is_settled:
                return None
            self._plan = replace(self._plan, function=packed)
        self._is_settled = True
        return payload if type(payload) is bytes and len(payload) <= self._most_bytes else None

    def spawn(self, items: list[bytes], on_end: Listener) -> Handle[Any]:
        job = Job(next_ids(len(items)), self._name, self._plan, Run(items))
        self._spawner = self._ready()
        return self._spawner.admit(job, (), None, on_end, None, list(self._classes))

    def spawn_rest(self, items: list[bytes], run: TaskDetails, index: int, on_end: Listener) -> Handle[Any]:
        job = Job(run.id + index, self._name, self._plan, Run(items))
        return self._spawner.admit_rest(job, run.id, on_end, list(self._classes))

    def loading_failure(self, error: BaseException, host: str) -> Exception:
        failure = Failure(FailureKind.SERIALIZATION, "", 0, host)
        verdict = Verdict.of(with_error(failure, text_of(error), "Its result could not be unpickled"))
        return Ending(self._name, verdict).error()


def may_share_tasks(prepared: Prepared, engine: Engine) -> bool:
    """Whether no option, setting or hook is to apply to each item by itself."""
    plan, function, _, _ = prepared
    *actors, backend = engine.actors
    settings = engine.settings
    return (
        plan.options._replace(name=None, env=None, cwd=None) == NO_OPTIONS
        and isinstance(function, FunctionSnapshot)
        and not (function.pickled.findings.dragon_type or plan.measure)
        and backend._has_agents
        and settings.send_ahead > 1
        and settings.tasks_per_worker is None
        and list(map(type, actors)) == [Submitter, Monitor, Reaper, Collector]
    )


class SpawnedRun:
    """It is its task's listener. The engine's thread calls that and `note`."""

    host: str

    def __init__(
        self, items: list[bytes], on_news: Callable[[TaskDetails, "SpawnedRun"], None], on_end: Listener
    ) -> None:
        self.items = items
        self.done: ItemsDone | None = None
        self.followers: list[tuple[Handle[Any], SpawnedRun]] = []
        """The runs of the items that it has left."""
        self.is_followed = False
        """Whether the map's reader holds those."""
        self._on_news, self._on_end = on_news, on_end

    def __call__(self, task: TaskDetails) -> None:
        self._on_end(task)

    def note(self, task: TaskDetails, done: ItemsDone, host: str) -> None:
        self.done, self.host = done, host
        self._on_news(task, self)


class RunLength:
    """It grows while items are brief and do nothing but return, and falls as soon as they do more."""

    def __init__(self, spawning: Spawning, engine: Engine) -> None:
        self._spawning, self._engine = spawning, engine
        self._seconds = self._items = 0.0
        self._streak = 0  # how many items in a row have done nothing but return

    def note(self, items: int, seconds: float, was_cut_short: bool) -> None:
        kept = max(1 - items / _ITEMS_REMEMBERED, 0)
        self._seconds = self._seconds * kept + seconds
        self._items = self._items * kept + items
        self._streak = 0 if was_cut_short else self._streak + items

    def note_single(self, task: Any) -> None:
        if task.began is not None and task.finished is not None:
            self.note(1, task.finished - task.began, task.transcript is not None or task.items is not None)

    def now(self, window: int) -> int:
        engine = self._engine
        if self._streak < self._spawning.least_streak or self._spawning.is_observed():
            return 1
        seconds = engine.settings.batch_seconds * BATCHES_PER_RUN * _SHARE_OF_ITS_TIME
        by_time = seconds * self._items / self._seconds if self._seconds else MOST_ITEMS
        by_window = window // (_RUNS_PER_CORE * engine.usable_cores())
        return max(1, int(min(by_time, by_window, _LENGTH_PER_STREAK * self._streak, MOST_ITEMS)))


def take_run(
    source: Iterator[Any], most: int, spawning: Spawning, engine: Engine, into: list[bytes]
) -> list[Any] | None:
    """Read items into a run. Return the next one if that needs a task of its own, or None at the end.

    If the source raises, the items before that are in the run.
    """
    settings, pickled = engine.settings, spawning.pickled
    until, bytes_left = time.monotonic() + settings.turn_seconds, settings.send_ahead_bytes // 2
    for item in islice(source, most):
        if (arguments := pickled(item)) is None:
            return [item]
        into.append(arguments)
        bytes_left -= len(arguments)
        # A slow source must not hold up the loop, nor the items that it has given.
        if bytes_left < 0 or time.monotonic() > until:
            return []
    return [] if len(into) == most else None
