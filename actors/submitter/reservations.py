"""What a job that has to wait keeps from the later jobs of a pass.

If small jobs could always overtake one that does not fit yet, it might never find enough cores free at once.
So a job that has to wait keeps later jobs off every host that it could use. Cores are no use to a job that is
short of an *extra* (a resource of the user's, GPUs or memory), so that holds up only the later jobs that want
the extra.
"""

from callsheet.actors.submitter.bookings import Bookings
from callsheet.actors.submitter.counted import counts_of
from callsheet.actors.submitter.queues import GPUS, MEMORY, Entry, JobQueue, Waiting
from callsheet.actors.submitter.supply import Supply


class Reservations:
    def __init__(self, bookings: Bookings, waiting: Waiting, supply: Supply | None, may_park: bool) -> None:
        self._bookings = bookings
        self._waiting = waiting
        self._supply = supply
        self._may_park = may_park
        self.claimed: set[str] = set()
        """The extras that no later job of this pass may take, on any host."""
        self._hosts_of_this_pass: list[str] = []

    def make(self, queue: JobQueue, first: Entry) -> bool:
        """Reserve for the first job of a queue. Return whether it waits for the cores of any host at all."""
        waiting, supply = self._waiting, self._supply
        if supply is not None and supply.is_stranded(queue):
            return False
        extras = self._extras_to_reserve(queue) if queue.extras or queue.is_coreless else None
        resources = [name for name, _ in counts_of(queue.demand)]
        if supply is not None and supply.too_brief(queue):
            lasting = supply.lasting_hosts(queue)
            waiting.reserve(lasting, only=extras)
            self.claimed.update(resources)
            self._hosts_of_this_pass += lasting
        elif queue.has_unpinned_ranks:
            if extras is None:
                return True
            self.claimed.update(extras)
        elif extras != ():
            waiting.reserve(queue.pinned_hosts, only=extras)
            self.claimed.update(resources)
            # A queue is parked under one host. One that waits for more, or whose place in the order may
            # change, is tried in every pass.
            if len(queue.pinned_hosts) == 1 and not resources and self._may_park:
                waiting.park(queue, first)
            else:
                self._hosts_of_this_pass += queue.pinned_hosts
        return False

    def end_pass(self) -> None:
        """Lift all but those of the parked queues."""
        if self._hosts_of_this_pass:
            self._waiting.unpark(self._hosts_of_this_pass)
            self._hosts_of_this_pass.clear()
        self.claimed.clear()

    def _extras_to_reserve(self, queue: JobQueue) -> tuple[str, ...] | None:
        """Return a waiting job's extras up to the first that it lacks, or None if it lacks only cores.

        It keeps those that it could have, or it might lose each by turns while it waits for the next.
        """
        bookings, demand, extras = self._bookings, queue.demand, queue.extras
        if not bookings.counted.has_room_for(demand):
            return tuple(name for name, _ in counts_of(demand))
        for extra, lacks in ((GPUS, bookings.lacks_gpus), (MEMORY, bookings.lacks_memory)):
            if extra in extras:
                reserved = self._waiting.reserved_for[extra]
                if not reserved.isdisjoint(queue.pinned_hosts) or lacks(demand, reserved):
                    return extras[: extras.index(extra) + 1]
        return extras if queue.is_coreless else None
