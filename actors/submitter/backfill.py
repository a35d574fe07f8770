"""Starting later jobs on the cores that a waiting job could not use anyway.

How long a task will run is not known, so a core is spare only if the waiting job would leave it over even
once all other tasks had ended. The jobs that overtake may together hold no more than that.
"""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from heapq import heappop, heappush

from callsheet._model.requests import Launch
from callsheet._model.resources import Host, cores_of
from callsheet.actors.submitter.bookings import Bookings
from callsheet.actors.submitter.groups import Turns
from callsheet.actors.submitter.holders import Holders
from callsheet.actors.submitter.queues import Entry, Heads, JobQueue, Waiting

_NO_CORE_QUEUE = 0  # as a window, since a core queue could keep its core for any number of tasks


class Backfill:
    def __init__(self, hosts: Sequence[Host], bookings: Bookings, waiting: Waiting, holders: Holders) -> None:
        self._hosts = hosts
        self._bookings = bookings
        self._waiting = waiting
        self._holders = holders
        self.launches: dict[int, Launch] = {}
        """By launch id, those on the spare cores of a job that came before them."""

    def start_beside(
        self,
        first: JobQueue,
        later: Heads,
        turns: Turns | None,
        claimed: set[str],
        start: Callable[[Entry, JobQueue, set[str], int], Launch | None],
    ) -> None:
        """Start the later jobs that cannot delay the first of a queue, nor any other that has to wait."""
        waiting = self._waiting
        used: Counter[str] = Counter()
        for launch in self.launches.values():
            for slot in launch.slots:
                used[slot.host] += slot.cores
        spare = self._spare_beside(first, dict.fromkeys(self._bookings.free, sys.maxsize))
        claimed.update(first.extras)
        while later:  # a job at a time, so that these keep their own order too
            turn, _, queue = heappop(later)
            cores, started = cores_of(queue.demand), None
            roomy = {name for name, left in spare.items() if left - used[name] >= cores}
            if claimed.isdisjoint(queue.extras) and (roomy or not cores):
                reserved = waiting.reserved_against(queue)
                if cores:
                    reserved = reserved | {host.name for host in self._hosts if host.name not in roomy}
                started = start(queue.first(), queue, reserved, _NO_CORE_QUEUE)
            if started is None:
                spare = self._spare_beside(queue, spare)
                claimed.update(queue.extras)
                continue
            queue.pop()
            if cores:
                self.launches[started.attempt] = started
                for slot in started.slots:
                    used[slot.host] += slot.cores
            if queue.size:
                heappush(later, (turn, queue.first(), queue))
            else:
                waiting.remove(queue)
            if turns is not None:  # its group has had a turn
                later = turns.ranked(later)

    def _spare_beside(self, queue: JobQueue, spare: dict[str, int]) -> dict[str, int]:
        """Return what is left of the spare cores if this queue's first job is not to be delayed either."""
        if not spare or any(need.cpus for need in queue.demand):
            return {}
        its_spare = self._holders.spare_cores(queue.demand)
        return {name: min(cores, its_spare[name]) for name, cores in spare.items() if name in its_spare}
