"""A subclass's policy for groups of jobs: how many of each may run, and whose turn it is.

A limit becomes a counted resource that each of the group's jobs needs one of. So all that is known about
waiting for a resource holds for it too: a service or a waiting parent that has used it up fails the job
that needs it, and never leaves that waiting for ever.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from heapq import heapify

from callsheet._model import checks
from callsheet._model.options import FrozenCounts
from callsheet._model.requests import Job, Launch
from callsheet._model.resources import demand_of
from callsheet.actors.submitter.counted import Limit
from callsheet.actors.submitter.nesting import is_nested
from callsheet.actors.submitter.queues import Heads, Waiting


def in_group(job: Job, group: Hashable, limit: int | None) -> Job:
    plan = replace(job.plan, group=group)
    if limit is not None:
        place = Limit(f"places of the group {group}", checks.whole("The limit", limit, 1))
        options = plan.options._replace(resources=FrozenCounts({**(plan.options.resources or {}), place: 1}))
        plan = replace(plan, options=options, demand=demand_of(options))
    return job._replace(plan=plan)


class Turns:
    """Orders the groups by their priority, and those of one priority by how long ago each was served."""

    def __init__(
        self,
        waiting: Waiting,
        priority: Callable[[Hashable, Sequence[Job]], float],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._waiting = waiting
        self._priority = priority
        self._on_error = on_error
        self.running: dict[Hashable, dict[int, Job]] = {}
        """Each group's jobs that have a place, by launch id."""
        self._served: dict[Hashable, None] = {}
        """The group that was served longest ago is first."""

    def add(self, launch: Launch) -> None:
        group = launch.job.plan.group
        self.running.setdefault(group, {})[launch.attempt] = launch.job
        self._served.pop(group, None)
        self._served[group] = None

    def remove(self, launch: Launch) -> None:
        group = launch.job.plan.group
        del self.running[group][launch.attempt]
        if not self.running[group]:
            del self.running[group]

    def ranked(self, heads: Heads) -> Heads:
        """Return them as a heap, by whose turn it is now."""
        at_work = self.running.keys() | {queue.group for queue in self._waiting.queues.values()}
        self._served = {group: None for group in self._served if group in at_work}
        groups = dict.fromkeys(queue.group for _, _, queue in heads)
        turns = {group: turn for turn, group in enumerate(self._served, 1)}
        ranks = {group: (-self._priority_of(group), turns.get(group, 0)) for group in groups}
        # Running tasks are waiting for the nested jobs, so those go first whatever their group.
        heads = [
            (() if is_nested(entry[-1]) else ranks[queue.group], entry, queue) for _, entry, queue in heads
        ]
        heapify(heads)
        return heads

    def _priority_of(self, group: Hashable) -> float:
        try:
            priority = self._priority(group, tuple(self.running.get(group, {}).values()))
            if math.isnan(priority):
                raise ValueError("it must return a number, not NaN")
        except Exception as error:
            self._on_error(error)
            return 0
        return priority
