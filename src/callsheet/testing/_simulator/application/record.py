"""The real `RecordCache`, with a disk that answers its look-ups late and in any grouping."""

import pickle
from collections import deque
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from callsheet._engine.engine import Engine
from callsheet._engine.file_checks import FileChecks
from callsheet._record.cache import RecordCache
from callsheet._record.entries import Entry, Subject
from callsheet._record.fingerprint.taking import Fingerprint, Table
from callsheet._record.judging import Judgement
from callsheet._record.recorder import Answer, Consult, Returned
from callsheet._record.resuming import Reason
from callsheet._record.store import Earlier
from callsheet.actors.dependencies import Dependencies
from callsheet.actors.observer import Observer
from callsheet.actors.result_cache import Call
from callsheet.actors.view import TaskDetails, TaskView
from callsheet.testing._simulator.application.calls import call
from callsheet.testing._simulator.application.engine import SimulatedEngine
from callsheet.testing._simulator.stage import Step

_EMPTY = Table({})
_EMPTY.digest  # noqa: B018 (it is worked out now, or a walk would take that for a change of state)
_FINGERPRINT = Fingerprint(None, _EMPTY, _EMPTY, _EMPTY, "", "")
_EARLIER = Earlier(1, 1, "DONE", (), None, None)


def stored_value(task: TaskDetails) -> list[Any]:
    """It suits a generator too, with or without ranks."""
    return [[f"stored value of {task.options.key}"]] * task.options.size


class Record(Observer):
    """It is also the cache's recorder, its keys and its backlog. No code changes, so no fingerprint does."""

    has_stalled = False

    def __init__(
        self, engine: SimulatedEngine, file_checks: FileChecks, keys: Collection[str | None]
    ) -> None:
        self._engine = engine
        self._keys = keys
        self._asked: deque[Consult] = deque()
        self.stored: dict[int, object] = {}
        """The values that this run has handed over, by task."""
        self.backlog = self.hurry = self
        stand_in: Any = self
        store: Any = SimpleNamespace(folder=Path(), has_keys=bool(keys))
        self.cache = RecordCache(stand_in, cast(Engine, engine), stand_in, file_checks, store, False)

    def enter(self, task: TaskDetails) -> tuple[Entry, bool]:
        return self.cache.enter(task, Call(Subject(task.name, task.options), task.options.key), (), ())

    def calm_steps(self) -> list[Step]:
        return [call("hears from its record"), call("hears all from its record")][: len(self._asked)]

    def answer(self, every: bool) -> None:
        answers = []
        for _ in range(len(self._asked) if every else 1):
            consult = self._asked.popleft()
            task = self._engine.find(consult.task)
            if consult.key in self._keys:
                answers.append(Answer(consult.task, Judgement(None), _EARLIER, task and stored_value(task)))
            else:
                answers.append(Answer(consult.task, Judgement(Reason.NEW)))
        self.cache.deliver(answers)

    def changed(self, task: TaskView) -> None:
        if task.options.key is not None:
            self.cache.note_change(cast(TaskDetails, task))

    # For the cache

    def tell(self, message: object) -> None:
        if isinstance(message, Consult):
            self._asked.append(message)
        elif isinstance(message, Returned):
            self.stored[message.task] = pickle.loads(message.pickled)

    def with_arguments(self, call: Call, inputs: object) -> tuple[Fingerprint, None]:
        return _FINGERPRINT, None

    def with_inputs(self, entry: Entry, waits: Dependencies) -> Entry:
        return entry

    def is_set(self) -> bool:
        return True

    def add(self, size: int) -> None:
        pass
