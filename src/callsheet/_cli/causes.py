"""A run's failures, grouped by cause.

One bug can fail thousands of tasks. `status`, `why` and `report` all show it once, with a count.
"""

from collections.abc import Hashable
from typing import NamedTuple

from callsheet._model.diagnosis.evidence import first_thread
from callsheet._model.diagnosis.wording import cause_key
from callsheet._model.failures import Failure, FailureKind
from callsheet._record.reader import Record, Run, TaskRow


class Cause(NamedTuple):
    failure: Failure
    """That of the first task."""
    tasks: list[TaskRow]

    @property
    def place(self) -> str:
        """The innermost frame, if there is a traceback."""
        for line in reversed(first_thread(self.failure.traceback).splitlines()):
            if line.lstrip().startswith('File "'):
                return line.strip()
        return ""


def causes_of(record: Record, run: Run) -> list[Cause]:
    """The commonest comes first, but failed dependencies last, since they are only effects."""
    causes: dict[Hashable, Cause] = {}
    for task, failure in record.root_causes(run):
        cause = causes.setdefault(cause_key(failure), Cause(failure, []))
        cause.tasks.append(task)
    return sorted(causes.values(), key=_commonest_first)


def _commonest_first(cause: Cause) -> tuple[bool, int]:
    is_an_effect = cause.failure.kind is FailureKind.DEPENDENCY
    return is_an_effect, -len(cause.tasks)
