"""The jobs that wait, and the order in which they are served.

There is one queue for each distinct demand. If a queue's first job does not fit, none of the others would, so
the cost of a pass depends on how many kinds of job are waiting and not on how many jobs. A service's
sub-tasks have queues of their own, since they may fit where others do not: on the cores of that service.
So have jobs that need their hosts to last for a certain time (`supply.py`), and each group (`groups.py`).
"""

import math
from collections import deque
from collections.abc import Collection, Container, Hashable, Iterable
from heapq import heapify, heappop, heappush
from typing import TypeAlias

from callsheet._model.requests import Job, Plan
from callsheet._model.resources import Demand

Entry: TypeAlias = tuple[float, int, Job]
"""The job's `order` (its priority, negated), its task id, and the job. The least entry goes first.

It is a plain tuple because one is made and compared for every task.
"""
Heads: TypeAlias = list[tuple[tuple[float, ...], Entry, "JobQueue"]]
"""Each queue with its group's turn, if groups take turns, and its first entry. The least is served first."""
NO_LENDERS: frozenset[int] = frozenset()

GPUS, MEMORY = "gpus", "memory"
"""The extras that belong to hosts. Any other is the name of one of the user's resources."""


class JobQueue:
    """The waiting jobs that have one demand.

    Nearly all jobs arrive in order, and go on a deque at a constant cost. The others, such as retries and
    withdrawn jobs, go on a heap. A cancelled job is only marked, since finding it would take a search.
    """

    __slots__ = (
        "_in_order",
        "_out_of_order",
        "_removed",
        "demand",
        "extras",
        "group",
        "has_unpinned_ranks",
        "is_coreless",
        "lenders",
        "pinned_hosts",
        "seconds",
        "size",
    )

    def __init__(self, demand: Demand, lenders: frozenset[int], seconds: float, group: Hashable) -> None:
        self.demand = demand
        self.group = group
        self.seconds = seconds
        """How long its jobs' hosts should still have, or 0."""
        self.lenders = lenders
        """The ids of the services that are among its jobs' ancestors."""
        self.pinned_hosts: tuple[str, ...] = ()
        self.has_unpinned_ranks = False
        self.is_coreless = True
        for need in demand:
            if need.cores:
                self.is_coreless = False
            if need.host is None:
                self.has_unpinned_ranks = True
            elif need.host not in self.pinned_hosts:
                self.pinned_hosts += (need.host,)
        self.extras = tuple(name for name, _ in demand[0].resources)
        """What it needs besides cores, in the order in which a job that has to wait secures them."""
        if any(need.gpus for need in demand):
            self.extras += (GPUS,)
        if demand[0].memory:
            self.extras += (MEMORY,)
        self.size = 0
        """How many jobs wait, not counting those that are marked as removed."""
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
        """Return the entry that is next, and discard the removed ones that were before it."""
        if not (self._out_of_order or self._removed):
            return self._in_order[0]
        while True:
            if self._out_of_order and self._heap_is_first():
                entry = self._out_of_order[0]
            else:
                entry = self._in_order[0]
            _, task, _ = entry
            if task not in self._removed:
                return entry
            self._removed.remove(task)
            self.size += 1  # `remove` has counted it out already, and `pop` is about to do so again
            self.pop()

    def pop(self) -> None:
        """Remove what `first` returned."""
        self.size -= 1
        if self._out_of_order and self._heap_is_first():
            heappop(self._out_of_order)
        else:
            self._in_order.popleft()

    def pop_alike(self, order: float, plan: Plan, most_bytes: int, most: int) -> list[Entry]:
        """Remove and return the first few jobs, for as long as they have that order, plan and size."""
        if self._out_of_order or self._removed:
            return []  # this short cut is for the usual case, in which the deque alone gives the order
        in_order = self._in_order
        taken = []
        for _ in range(min(most, self.size)):
            its_order, _, job = in_order[0]
            if its_order != order or job.plan is not plan:
                break
            if len(job.arguments) + len(job.inputs) > most_bytes:
                break
            taken.append(in_order.popleft())
        self.size -= len(taken)
        return taken

    def remove(self, task: int) -> None:
        self.size -= 1
        self._removed.add(task)
        # Clearing out when the removed outnumber the rest frees their arguments at a constant cost for each.
        if len(self._removed) > self.size:
            self._in_order = deque(self._without_removed(self._in_order))
            self._out_of_order = self._without_removed(self._out_of_order)
            heapify(self._out_of_order)
            self._removed.clear()

    def _without_removed(self, entries: Iterable[Entry]) -> list[Entry]:
        return [(order, task, job) for order, task, job in entries if task not in self._removed]

    def _heap_is_first(self) -> bool:
        return not self._in_order or self._out_of_order[0] < self._in_order[0]


class Waiting:
    """All the queues, and the hosts that are reserved for jobs which cannot start yet.

    A queue that is pinned to one host and cannot move is *parked*: passes leave it out, and its reservation
    stands, until something changes on that host. Otherwise a cluster with a queue for each host would cost
    every pass a visit to each of them. Unparking a host makes its queues active and lifts its reservation.
    That is always safe, since the next pass reserves and parks again whatever still cannot start.
    """

    def __init__(self) -> None:
        self.queues: dict[Hashable, JobQueue] = {}
        """By demand, together with the lenders, the seconds and the group if there are any."""
        self.active: dict[JobQueue, None] = {}
        """The queues that are not parked, as an ordered set."""
        self.parked: dict[str, list[JobQueue]] = {}
        """Every host that has a reservation, with the queues that are parked there, if any."""
        self.reserved: set[str] = set()
        """Hosts on which no later job may start."""
        self.reserved_for: dict[str, set[str]] = {GPUS: set(), MEMORY: set()}
        """Hosts on which no later job with that extra may start. These include all of `reserved`."""
        self.last_parked: tuple[float, int] = (-math.inf, 0)
        """An order and a task id. No parked queue starts with a later job than that."""

    def queue_for(
        self, demand: Demand, lenders: frozenset[int] = NO_LENDERS, seconds: float = 0, group: Hashable = None
    ) -> JobQueue:
        key = _key(demand, lenders, seconds, group)
        if (queue := self.queues.get(key)) is None:
            queue = self.queues[key] = JobQueue(demand, lenders, seconds, group)
            self.active[queue] = None
        return queue

    def remove(self, queue: JobQueue) -> None:
        if queue not in self.active:
            self.unpark(queue.pinned_hosts)
        del self.queues[_key(queue.demand, queue.lenders, queue.seconds, queue.group)]
        del self.active[queue]

    def reserved_against(self, queue: JobQueue) -> set[str]:
        found = [self.reserved_for[extra] for extra in queue.extras if extra in self.reserved_for]
        return found[0] if len(found) == 1 else self.reserved.union(*found)

    def reserve(self, hosts: Collection[str], only: Container[str] | None) -> None:
        """Reserve hosts, or only some extras there, until they are unparked."""
        for host in hosts:
            self.parked.setdefault(host, [])
        for extra, reserved in self.reserved_for.items():
            if only is None or extra in only:
                reserved.update(hosts)
        if only is None:
            self.reserved.update(hosts)

    def park(self, queue: JobQueue, first: Entry) -> None:
        (host,) = queue.pinned_hosts
        order, task, _ = first
        del self.active[queue]
        self.parked[host].append(queue)
        self.last_parked = max(self.last_parked, (order, task))

    def unpark(self, hosts: Iterable[str]) -> None:
        for host in hosts:
            if (queues := self.parked.pop(host, None)) is not None:
                self.active.update(dict.fromkeys(queues))
                self.reserved.discard(host)
                for reserved in self.reserved_for.values():
                    reserved.discard(host)

    def unpark_all(self) -> None:
        self.unpark(list(self.parked))
        self.last_parked = (-math.inf, 0)


def _key(demand: Demand, lenders: frozenset[int], seconds: float, group: Hashable) -> Hashable:
    return (demand, lenders, seconds, group) if lenders or seconds or group is not None else demand
