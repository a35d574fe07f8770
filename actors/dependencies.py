"""The tasks that a task waits for, and the values that it gets from them."""

from dataclasses import dataclass

from callsheet.actors.view import TaskDetails


class KeptValue:
    """A copy of a task's value, for the tasks that wait for it.

    The application gets the original, and may change it before those tasks start. They hold the copy and the
    task that made it does not, so the copy is freed when the last of them has been queued.
    """

    __slots__ = ("__weakref__", "value")
    value: object


@dataclass(slots=True)
class Dependencies:
    """What stands between a task and the submitter's queue."""

    upstream: list[TaskDetails]
    inputs: int = 0
    """How many of `upstream`, from the first, give it their values. The others are those in `after`."""
    missing: int = 0
    """How many are not yet DONE."""
    consult_cache: bool = False
    """Whether the result cache is still to be asked, once none is missing."""
    kept: tuple[KeptValue, ...] = ()
    by_files: int = 0
    """How many of `upstream`, from the last, are there only because they write its inputs."""

    @property
    def values(self) -> list[object]:
        return [each.value for each in self.kept]
