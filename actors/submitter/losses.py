"""What the runtime has lost for good, and the waiting jobs that can never run without it."""

import math
from collections import Counter
from collections.abc import Iterable

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.requests import Launch
from callsheet._model.resources import Demand, Host, Slot, cores_of
from callsheet.actors.submitter.bookings import Bookings
from callsheet.actors.submitter.placement import fits_beside
from callsheet.actors.submitter.queues import JobQueue


class Losses:
    def __init__(self, bookings: Bookings, elastic: bool, most_cores: int | None) -> None:
        self._most_cores = most_cores or math.inf
        self._bookings = bookings
        self._elastic = elastic
        self.hosts: dict[str, str] = {}
        """Hosts that are not expected back, each with the reason."""
        self.quarantined: dict[int, Launch] = {}
        """Launches whose death was never confirmed. They keep their cores, since they may still run."""
        self._still_possible: set[Demand] = set()
        """Demands that were found to fit on what is left since the last loss."""

    def forget_answers(self) -> None:
        self._still_possible.clear()

    def what_is_left(self, hosts: Iterable[Host]) -> list[Host]:
        return [Host(host.name, cores=0) if host.name in self.hosts else host for host in hosts]

    def slots(self) -> list[Slot]:
        """Return what the quarantined launches hold. Those of one core queue hold one core between them."""
        holders = {each.core_queue or (each.attempt,): each for each in self.quarantined.values()}
        return [slot for launch in holders.values() for slot in launch.slots]

    def impossible(self, queues: Iterable[JobQueue]) -> list[tuple[JobQueue, Verdict]]:
        """Return the queues whose jobs need what has been lost, each with what they are to fail with."""
        unchecked = [queue for queue in queues if queue.demand not in self._still_possible]
        if not unchecked:
            return []
        hosts = {host.name: host for host in self._bookings.all_hosts() if host.name not in self.hosts}
        held = self.slots()
        cores_left = self._most_cores - sum(slot.cores for slot in held)
        found = []
        for queue in unchecked:
            demand, usable = queue.demand, hosts
            if self._elastic or not queue.has_unpinned_ranks:  # other hosts may come for those not pinned
                demand = tuple(need for need in demand if need.host is not None)
                usable = {name: hosts[name] for name in queue.pinned_hosts if name in hosts}
            if (
                self._bookings.counted.fits_beside(queue.demand, self.quarantined.values())
                and cores_of(queue.demand) <= cores_left
                and fits_beside(demand, list(usable.values()), (slot for slot in held if slot.host in usable))
            ):
                self._still_possible.add(queue.demand)
            else:
                found.append((queue, self.verdict(queue.demand)))
        return found

    def coreless_ranks(self) -> Counter[str]:
        """Count, by host, the quarantined ranks that `Settings.coreless_ranks` would apply to."""
        tasks = (each for each in self.quarantined.values() if each.job.plan.service is None)
        return Counter(slot.host for each in tasks for slot in each.slots if not slot.cores)

    def verdict(self, demand: Demand) -> Verdict:
        # If the job is pinned to a lost host, that is the whole reason. Otherwise every loss is part of it.
        lost_pins = [need.host for need in demand if need.host and need.host in self.hosts]
        losses = [f"host {name} was lost: {self.hosts[name]}" for name in lost_pins or self.hosts]
        if self.quarantined and not lost_pins:
            losses.append("what it needs is held by a task that was never confirmed dead")
        host = lost_pins[0] if lost_pins else None
        return Verdict.of(Failure(FailureKind.LOST, f"It cannot run: {'; '.join(losses)}", host=host))
