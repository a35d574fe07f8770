"""What is held for so long that waiting for it is no plan: by services, and by a sub-task's own ancestors.

A job that has to wait keeps later jobs from what it needs, since it will get its turn once the running tasks
have ended. These holders do not end by themselves. So a job that does not fit beside them reserves nothing,
and one that does reserves only what it could really use. What has been lost will not come back either, so it
counts in both.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from callsheet._model.requests import Job, Launch
from callsheet._model.resources import Demand, Host, Slot
from callsheet.actors.submitter.counted import Counted, counts_of
from callsheet.actors.submitter.losses import Losses
from callsheet.actors.submitter.placement import fits_beside

_Question: TypeAlias = tuple[Demand, frozenset[int]]
_ANSWERS_KEPT = 4096


class Holders:
    def __init__(self, hosts: Sequence[Host], losses: Losses, counted: Counted) -> None:
        self._counted = counted
        self._hosts = hosts
        self._losses = losses
        self.services: dict[int, Launch] = {}
        """By task id, those that hold anything."""
        self._in_the_way: dict[_Question, str | None] = {}
        self._spare: dict[Demand, dict[str, int]] = {}

    def add(self, launch: Launch) -> None:
        # The attempt that a retry replaces is on its way out, even if it has not been released yet.
        self.services.pop(launch.job.id, None)
        self.services[launch.job.id] = launch
        self.forget_answers()

    def remove(self, launch: Launch) -> None:
        if self.services.get(launch.job.id) is launch:
            del self.services[launch.job.id]
        self.forget_answers()

    def services_above(self, job: Job) -> frozenset[int]:
        """Return the ids of those that lend their cores when they wait for this job."""
        if job.lineage is None or not job.lineage.for_service:
            return frozenset()
        return frozenset(each for each in job.lineage.ancestors if each in self.services)

    def services_in_the_way(self, demand: Demand, lenders: frozenset[int]) -> str | None:
        """Say which services hold what is needed, if it cannot be had before one of them has ended."""
        question = demand, lenders
        if question not in self._in_the_way:
            if len(self._in_the_way) >= _ANSWERS_KEPT:
                self.forget_answers()
            services = list(self.services.values())
            self._in_the_way[question] = self.in_the_way(demand, services, lenders, "service")
        return self._in_the_way[question]

    def in_the_way(
        self, demand: Demand, launches: list[Launch], lenders: Iterable[int], noun: str
    ) -> str | None:
        """Name those of the launches beside which the demand cannot be met. `lenders` hold no cores."""
        without_cores, losses = set(lenders), self._losses
        launches = [each for each in launches if each.attempt not in losses.quarantined]
        held = {each.attempt: _held(each, each.job.id in without_cores) for each in launches}
        hosts, lost = losses.what_is_left(self._hosts), losses.slots()
        has_place = fits_beside(demand, hosts, [*lost, *(slot for slots in held.values() for slot in slots)])
        has_resources = self._counted.fits_beside(demand, [*launches, *losses.quarantined.values()])
        if has_place and has_resources:
            return None
        if not (
            fits_beside(demand, hosts, lost)
            and self._counted.fits_beside(demand, losses.quarantined.values())
        ):
            return None  # they are not the reason, and it fails for the losses
        pins = {need.host for need in demand}
        wants_gpus, wants_cpus = any(need.gpus for need in demand), any(need.cpus for need in demand)
        wants_cores = any(need.cores for need in demand)

        def matters(slot: Slot) -> bool:
            holds = (wants_cores and slot.cores) or (wants_gpus and slot.gpus) or (wants_cpus and slot.cpus)
            holds = holds or (demand[0].memory and slot.memory)
            return bool(holds) and slot.host not in losses.hosts and (None in pins or slot.host in pins)

        def is_in_the_way(launch: Launch) -> bool:
            if has_place:
                return bool(dict(counts_of(demand)).keys() & dict(counts_of(launch.job.plan.demand)))
            return any(map(matters, held[launch.attempt]))

        who = _who_holds(list(filter(is_in_the_way, launches)), noun)
        return f"{who} what it needs" + (" of what has not been lost" if losses.hosts or lost else "")

    def spare_cores(self, demand: Demand) -> dict[str, int]:
        """Return the cores of each host that a job could not use even if only services were running."""
        if demand not in self._spare:
            if len(self._spare) >= _ANSWERS_KEPT:
                self.forget_answers()
            left = {host.name: host.cores for host in self._hosts}
            services = (
                each for each in self.services.values() if each.attempt not in self._losses.quarantined
            )
            for slot in (*self._losses.slots(), *(slot for launch in services for slot in launch.slots)):
                left[slot.host] -= slot.cores
            spare = {
                host.name: left[host.name] - _most_used(demand, host, left[host.name]) for host in self._hosts
            }
            self._spare[demand] = {name: cores for name, cores in spare.items() if cores > 0}
        return self._spare[demand]

    def forget_answers(self) -> None:
        self._in_the_way.clear()
        self._spare.clear()


def _who_holds(launches: list[Launch], noun: str) -> str:
    """`noun` is for those that are not services."""
    by_noun: dict[str, list[str]] = {}
    for each in launches:
        by_noun.setdefault(noun if each.job.plan.service is None else "service", []).append(
            f'"{each.job.name}"'
        )
    groups = (f"the {kind}{'s' * (len(names) > 1)} {', '.join(names)}" for kind, names in by_noun.items())
    return f"{' and '.join(groups)} {'holds' if len(launches) == 1 else 'hold'}"


def _held(launch: Launch, lends: bool) -> Sequence[Slot]:
    return [slot._replace(cores=0) for slot in launch.slots] if lends else launch.slots


def _most_used(demand: Demand, host: Host, cores: int) -> int:
    """Return the most of a host's `cores` that the demand might take."""
    total = 0
    for need in demand:
        if need.cores and need.host in (None, host.name) and (host.gpus or not need.gpus):
            total += min(need.ranks, cores // need.cores) * need.cores
    return min(total, cores)
