"""A run's failures, grouped by cause."""

from collections.abc import Hashable
from typing import NamedTuple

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
        frames = self.failure.traceback.split("\nThread ")[0].splitlines()
        return next((line.strip() for line in reversed(frames) if line.lstrip().startswith('File "')), "")


def causes_of(record: Record, run: Run) -> list[Cause]:
    """The commonest comes first, but failed dependencies last, since they are only effects."""
    causes: dict[Hashable, Cause] = {}
    for task, failure in record.root_causes(run):
        causes.setdefault(cause_key(failure), Cause(failure, [])).tasks.append(task)
    return sorted(causes.values(), key=lambda c: (c.failure.kind is FailureKind.DEPENDENCY, -len(c.tasks)))
