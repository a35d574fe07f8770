"""For the feature "hooks": actors whose hooks raise, or return nonsense, for some of the tasks.

They go by the first letter of a task's name, so a story needs no step for it, and a walk no state.
"""

import math
from collections.abc import Hashable, Sequence
from signal import SIGTERM
from typing import Any

from callsheet._model.facts import StreamName
from callsheet._model.failures import Failure
from callsheet._model.requests import Job
from callsheet.actors import Collector, Monitor, Reaper, Submitter
from callsheet.actors.observer import Observer
from callsheet.actors.view import TaskView
from callsheet.testing._simulator.stage import HookFault, SimulatedStage

_NO_SIGNAL = 999
_GROUPS = {"e": "with a limit of 0", "h": "whose limit raises"}


class HookError(Exception):
    pass


class Failing:
    def __init__(self, stage: SimulatedStage) -> None:
        self._noted_on = stage

    def _raise(self, hook: str, name: str = "") -> None:
        self._nonsense(hook, name, HookError, None)
        raise HookError("simulated")

    def _nonsense(self, hook: str, name: str, error: type[Exception], value: object) -> Any:
        """`error` is what the runtime is to make of the value."""
        self._noted_on.hook_faults.append(HookFault(type(self).__name__, hook, name, error))
        return value

    def _answer(self, hook: str, job: Job, raises: str, errs: str, wrong: object, right: object) -> Any:
        if job.id > 0 and job.name[0] == raises:
            self._raise(hook, job.name)
        if job.id > 0 and job.name[0] == errs:
            error = ValueError if isinstance(wrong, int | float) else TypeError
            return self._nonsense(hook, job.name, error, wrong)
        return right


class FailingSubmitter(Failing, Submitter):
    def priority(self, job: Job) -> Any:
        return self._answer("priority", job, "c", "f", math.nan, job.options.priority)

    def group_of(self, job: Job) -> Any:
        group = _GROUPS.get(job.name[0], ord(job.name[0]) % 3)
        self._asked_about = job.name
        return self._answer("group_of", job, "g", "i", [], group)

    def group_limit(self, group: Hashable) -> Any:
        if group == _GROUPS["h"]:
            self._raise("group_limit", self._asked_about)
        if group == _GROUPS["e"]:
            return self._nonsense("group_limit", self._asked_about, ValueError, 0)
        return 2 if group == 1 else None

    def group_priority(self, group: Hashable, running: Sequence[Job]) -> Any:
        if group == 1 and running:
            self._raise("group_priority")
        return self._nonsense("group_priority", "", ValueError, math.nan) if group == 2 else 0.5 * group  # type: ignore[operator]


class FailingMonitor(Failing, Monitor):
    def blame(self, job: Job, failures: Sequence[Failure]) -> Any:
        return self._answer("blame", job, "a", "b", "rank 0", failures[0])


class FailingCollector(Failing, Collector):
    def keep(self, job: Job, rank: int, stream: StreamName, data: bytes) -> Any:
        return self._answer("keep", job, "a", "b", data.decode(), b"" if job.name[0] == "d" else data)


class FailingReaper(Failing, Reaper):
    def stop_signal(self, job: Job) -> Any:
        return self._answer("stop_signal", job, "a", "b", _NO_SIGNAL, SIGTERM)


class FailingObserver(Failing, Observer):
    def changed(self, task: TaskView) -> None:
        self._raise("changed", task.name)


FAILING = {
    "submitter": FailingSubmitter,
    "monitor": FailingMonitor,
    "collector": FailingCollector,
    "reaper": FailingReaper,
}
