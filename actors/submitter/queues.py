"""The order in which waiting jobs are served."""

import math
from collections import deque
from collections.abc import Iterable
from heapq import heapify, heappop, heappush
from typing import TypeAlias

from callsheet._model.requests import Job, Plan
from callsheet._model.resources import Demand

Entry: TypeAlias = tuple[float, int, Job]
"""Negated priority, task id and job: the least goes first."""


class JobQueue:
    """Jobs with one demand. Those that arrive in order, as nearly all do, cost O(1)."""

    __slots__ = ("_in_order", "_out_of_order", "_removed", "demand", "pins", "roams", "size", "wants_gpus")

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self.pins: tuple[str, ...] = ()
        self.roams = self.wants_gpus = False
        for need in demand:
            if need.host is None:
                self.roams = True
            elif need.host not in self.pins:
                self.pins += (need.host,)
            if need.gpus:
                self.wants_gpus = True
        self.size = 0
        self._in_order: deque[Entry] = deque()
        self._out_of_order: list[Entry] = []
        self._removed: set[int] = set()

    def push(self, entry: Entry) -> None:
        self.size += 1
        if not self._in_order or self._in_order[-1] < entry:
            self._in_order.append(entry)
        else:
            heappush(self._out_of_order, entry)

    def first(self) -> Entry:
        if not (self._out_of_order or self._removed):
            return self._in_order[0]
        while True:
            entry = self._out_of_order[0] if self._out_of_order and self._heap_leads() else self._in_order[0]
            if entry[1] not in self._removed:
                return entry
            self._removed.remove(entry[1])
            self.size += 1
            self.pop()

    def pop(self) -> None:
        """Remove what `first` returned."""
        self.size -= 1
        if self._out_of_order and self._heap_leads():
            heappop(self._out_of_order)
        else:
            self._in_order.popleft()

    def pop_alike(self, order: float, plan: Plan, most_bytes: int, most: int) -> list[Entry]:
        """Remove and return the first few jobs, for as long as they have that order, plan and size."""
        line, taken = self._in_order, []
        for _ in range(0 if self._out_of_order or self._removed else min(most, self.size)):
            its_order, _, job = line[0]
            if (
                its_order != order
                or job.plan is not plan
                or len(job.arguments) + len(job.inputs) > most_bytes
            ):
                break
            taken.append(line.popleft())
        self.size -= len(taken)
        return taken

    def remove(self, task: int) -> None:
        self.size -= 1
        self._removed.add(task)
        if len(self._removed) > self.size:
            self._in_order = deque(entry for entry in self._in_order if entry[1] not in self._removed)
            self._out_of_order = [entry for entry in self._out_of_order if entry[1] not in self._removed]
            heapify(self._out_of_order)
            self._removed.clear()

    def _heap_leads(self) -> bool:
        return not self._in_order or self._out_of_order[0] < self._in_order[0]


class Waiting:
    """The queues, and the hosts that are kept for those that wait.

    A queue that is pinned to one host and cannot move is parked until something changes there, so a pass
    over the active queues does not grow with the number of hosts.
    """

    def __init__(self) -> None:
        self.queues: dict[Demand, JobQueue] = {}
        self.active: dict[JobQueue, None] = {}
        self.parked: dict[str, list[JobQueue]] = {}
        self.reserved: set[str] = set()
        """Hosts whose cores are kept."""
        self.reserved_for_gpus: set[str] = set()
        """Those, and the hosts whose GPUs are kept."""
        self.last_parked: tuple[float, int] = (-math.inf, 0)
        """No parked queue starts with a later entry than this."""

    def add(self, demand: Demand) -> JobQueue:
        queue = self.queues[demand] = JobQueue(demand)
        self.active[queue] = None
        return queue

    def remove(self, queue: JobQueue) -> None:
        if queue not in self.active:
            self.unpark(queue.pins)
        del self.queues[queue.demand], self.active[queue]

    def reserve(self, queue: JobQueue, cores: bool) -> None:
        """Keep the hosts that a queue is pinned to, or only their GPUs, until they are unparked."""
        for host in queue.pins:
            self.parked.setdefault(host, [])
        self.reserved_for_gpus.update(queue.pins)
        if cores:
            self.reserved.update(queue.pins)

    def park(self, queue: JobQueue, first: Entry) -> None:
        del self.active[queue]
        self.parked[queue.pins[0]].append(queue)
        self.last_parked = max(self.last_parked, first[:2])

    def unpark(self, hosts: Iterable[str]) -> None:
        for host in hosts:
            if (queues := self.parked.pop(host, None)) is not None:
                self.active.update(dict.fromkeys(queues))
                self.reserved.discard(host)
                self.reserved_for_gpus.discard(host)

    def unpark_all(self) -> None:
        self.unpark(list(self.parked))
        self.last_parked = (-math.inf, 0)
