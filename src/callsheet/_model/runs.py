"""A *run*: brief items of a `map` that travel as one task, and that one worker calls one after another.

A run goes on only while its items do nothing but return a small value. The first item that does more, or that
is under way when the run's time is up, is its last. So the task's output, stack, sub-tasks and outcome are
always those of just one item. The values before that one come as `ItemsDone`, and the map spawns the items
after it again.
"""

from typing import NamedTuple

BATCHES_PER_RUN = 1.75
"""A run's time, in `Settings.batch_seconds`. No result may wait for two of those."""


class Run:
    """It stands in for a job's arguments. The items' task ids follow that of the job."""

    __slots__ = ("items", "size")

    def __init__(self, items: list[bytes]) -> None:
        self.items = items
        """The pickled arguments of each."""
        self.size = sum(map(len, items))

    def __len__(self) -> int:
        return self.size


class ItemsDone(NamedTuple):
    """Each run says this once: these items have returned, and the next is the last that it starts."""

    values: list[bytes]
    """Pickled."""
    seconds: float
    """How long the run has taken so far."""
