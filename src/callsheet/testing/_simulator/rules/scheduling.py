"""No job waits that could start, and none starts that delays an earlier one.

Where the submitter has a choice, these rules allow either way. They are checked after each of its steps,
against what it has been told by then.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from callsheet._model.failures import FailureKind
from callsheet._model.requests import Job, Launch, Workload
from callsheet._model.resources import Demand, Host, cores_of
from callsheet.actors import Submitter
from callsheet.actors import messages as m
from callsheet.testing._simulator.clusters.base import NO_HOST_COMES
from callsheet.testing._simulator.clusters.ranks import label
from callsheet.testing._simulator.failing_hooks import HookError
from callsheet.testing._simulator.rules.books import Books, is_for_a_service, resources_of
from callsheet.testing._simulator.rules.core_queues import CoreQueueRules
from callsheet.testing._simulator.rules.lending import check_naming
from callsheet.testing._simulator.rules.placing import check_slots
from callsheet.testing._simulator.rules.room import Room
from callsheet.testing._simulator.rules.workloads import check_workload
from callsheet.testing._simulator.stage import Broken, SimulatedStage, Step

_NO_OVERTAKING = "No job starts that delays an earlier one"
_GPUS, _MEMORY, _CORES = "gpus", "memory", "cores"
_ROUNDED_UP = 1.02


class Scheduling:
    def __init__(self, stage: SimulatedStage, submitter: Submitter, warm: bool) -> None:
        self.books = books = Books(stage)
        self._group_priority = submitter.group_priority if submitter._overrides("group_priority") else None
        self._core_queues = CoreQueueRules(books, warm, sends_ahead=self._group_priority is None)
        self._overtakers: dict[int, set[int]] = {}  # by the task that waits for cores: launch ids
        self._out_of_turn: set[int] = set()
        self._turns: dict[Hashable, int] = {}  # when each group was last served
        self.last_workload: Workload | None = None
        if submitter._overrides("priority"):
            hook = submitter.priority

            def priority(job: Job) -> float:
                books.priorities[job.id] = given = hook(job)
                return given

            submitter.priority = priority  # type: ignore[method-assign]

    def see(self, step: Step, sent: Sequence[Step]) -> None:
        if step.receiver != "submitter":
            return
        books = self.books
        self._core_queues.hear(step.message)
        books.hear(step.message)
        for said in (each.message for each in sent):
            if type(said) is Launch and said.job.id > 0:
                self._forget_idle_groups()
                self._check_launch(said)
                self._note_turn(said.job.plan.group)
            elif type(said) is m.Dropped and said.verdict is not None and said.task in books.waiting:
                self._check_drop(books.waiting[said.task], said.verdict.failures[0])
            elif type(said) is Workload:
                check_workload(said, books)
                self.last_workload = said
            books.say(said)
        if type(step.message) is m.Schedule and not books.holds:
            self._forget_idle_groups()
        self._core_queues.check_withdrawals(step.message)
        if not (books.passes_due or books.holds) and books.waiting:
            self._check_nothing_could_start()

    def check_at_leisure(self, is_troubled: bool) -> None:
        """Call it when every deadline has passed."""
        if not is_troubled:
            self._core_queues.check_none_waits_behind()

    # What starts

    def _check_launch(self, launch: Launch) -> None:
        books, job = self.books, launch.job
        if books.holds or job.id not in books.waiting:
            raise Broken(
                "Only a job that waits is launched, and none while the record is behind", label(launch)
            )
        check_slots(launch, books.up)
        if books.too_brief(job, 1) & {slot.host for slot in launch.slots}:
            raise Broken("A job keeps off a host that ends within its timeout", f"{label(launch)} does not")
        earlier = self._before(job)
        self._core_queues.check_launch(launch, is_first=not earlier)
        self._check_cores(launch)
        if not (cores_of(job.plan.demand) or _extras(job) or job.options.host or books.quarantined):
            self._check_spread(launch)
        if earlier:
            self._out_of_turn.add(launch.attempt)
        for position, other in enumerate(earlier):
            if other.plan.demand == job.plan.demand and self._is_alike(other, job):
                raise Broken(
                    _NO_OVERTAKING, f"{label(launch)} goes before {other.name}, which needs the same"
                )
            # A job that waits for an earlier one's extra has no claim of its own yet.
            if not (position and _extras(other)) and self._has_claim(other):
                self._check_overtaking(launch, other)
        self._overtakers.pop(job.id, None)

    def _check_spread(self, launch: Launch) -> None:
        books = self.books
        tasks = (each for each in books.launches.values() if each.job.plan.service is None)
        hosts = [slot.host for each in tasks for slot in each.slots if not slot.cores]
        if len(launch.slots) == 1 and hosts.count(launch.slots[0].host) > min(map(hosts.count, books.up)):
            raise Broken("Ranks without cores are spread over the hosts", f"{label(launch)} is not")

    def _before(self, job: Job) -> list[Job]:
        """Return the waiting jobs that surely come first."""
        books = self.books
        earlier = books.in_order()
        if self._group_priority is None:
            return earlier[: earlier.index(books.waiting[job.id])]

        def rank(group: Hashable) -> tuple[float, int]:
            return -self._priority_of(group), self._turns.get(group, 0)

        def is_before(other: Job) -> bool:
            if books.urgency(other)[0] or books.urgency(job)[0] or other.plan.group == job.plan.group:
                return earlier.index(other) < earlier.index(job)
            return rank(other.plan.group) < rank(job.plan.group)

        return [each for each in filter(is_before, earlier) if each.plan.demand == job.plan.demand]

    def _priority_of(self, group: Hashable) -> float:
        assert self._group_priority is not None
        running = [each.job for each in self.books.launches.values() if each.job.plan.group == group]
        try:
            priority = self._group_priority(group, running)
        except HookError:
            return 0
        return 0 if math.isnan(priority) else priority

    def _note_turn(self, group: Hashable) -> None:
        if self._group_priority is not None:
            self._turns[group] = max(self._turns.values(), default=0) + 1

    def _forget_idle_groups(self) -> None:
        """One that has had nothing to do counts as new."""
        if not self._turns:
            return
        books = self.books
        at_work = {
            job.plan.group
            for job in (*books.waiting.values(), *(each.job for each in books.launches.values()))
        }
        self._turns = {group: turn for group, turn in self._turns.items() if group in at_work}

    def _is_alike(self, one: Job, other: Job) -> bool:
        has_lenders = any(each.lineage and each.lineage.for_service for each in (one, other))
        is_timed_alike = one.options.timeout == other.options.timeout and (one.lineage is None) == (
            other.lineage is None
        )
        return not (has_lenders or self.books.loans) and (is_timed_alike or not self.books.stage.elastic)

    def _has_claim(self, job: Job) -> bool:
        """Whether the ends of the running tasks would surely let it start."""
        books = self.books
        lenders = [books.launches[launch_id] for launch_id in books.loans]
        holders = [*books.services, *lenders, *books.unconfirmed]
        closed = (books.hosts.keys() - books.up.keys()) | books.too_brief(job, _ROUNDED_UP)
        is_unhurried = not books.too_brief(job, _ROUNDED_UP)
        return (
            is_unhurried
            and books.has_resources(job, holders)
            and books.room_beside(holders).fits(job.plan.demand, closed)
        )

    def _check_overtaking(self, launch: Launch, waiting: Job) -> None:
        books, demand = self.books, waiting.plan.demand
        taken = _extras(launch.job)
        on_its_hosts = any(need.host in (None, slot.host) for need in demand for slot in launch.slots)
        claims = self._claims(waiting, books.room(books.loans))
        if taken & resources_of(waiting).keys() or (on_its_hosts and taken & claims):
            raise Broken(_NO_OVERTAKING, f"{label(launch)} takes what {waiting.name} waits for")
        if _CORES in claims and not books.loans and cores_of(launch.job.plan.demand):
            overtakers = self._overtakers.setdefault(waiting.id, set())
            overtakers.add(launch.attempt)
            holders = [
                launch,
                *books.services,
                *(books.launches[each] for each in overtakers if each in books.launches),
            ]
            if on_its_hosts and not books.room_beside(holders).may_fit(demand):
                raise Broken(_NO_OVERTAKING, f"{label(launch)} takes cores that {waiting.name} waits for")

    def _claims(self, job: Job, room: Room) -> set[str]:
        """A job that waits keeps what it needs, up to the first thing that it lacks, with cores last."""
        demand, claims = job.plan.demand, set(resources_of(job))
        if not self.books.has_resources(job, self.books.launches.values()):
            return claims
        if any(need.gpus for need in demand):
            claims.add(_GPUS)
            if not room.fits(
                tuple(need._replace(cores=0, cpus=(), memory=0) for need in demand if need.gpus)
            ):
                return claims
        if demand[0].memory:
            claims.add(_MEMORY)
            if not room.fits(tuple(need._replace(cores=0, cpus=()) for need in demand)):
                return claims
        return claims | {_CORES} if cores_of(demand) else claims

    def _check_cores(self, launch: Launch) -> None:
        """Only so many waiting tasks lend to any job. The others lend to the jobs that they may wait for."""
        books, job = self.books, launch.job
        needed = self._lent_to(job)
        others = [books.launches[each] for each in books.loans if each not in needed]
        for host in {slot.host for slot in launch.slots if slot.cores}:
            lent = sorted(
                (sum(slot.cores for slot in each.slots if slot.host == host) for each in others), reverse=True
            )
            taken = books.slots([*books.launches.values(), launch], needed)
            free = books.hosts[host].cores - sum(slot.cores for slot in taken if slot.host == host)
            is_ahead = any(
                each.core_queue == launch.core_queue is not None for each in books.launches.values()
            )
            if free + sum(lent[: self._most_open_loans(books.hosts.values())]) < 0 and not is_ahead:
                raise Broken(
                    "No core or GPU is booked twice, or freed before its process is dead", label(launch)
                )
            if (
                books.stage.most_cores
                and not (books.loans or is_ahead)
                and sum(slot.cores for slot in taken) > books.stage.most_cores
            ):
                raise Broken("No more cores are booked than max_workers", f"{label(launch)} takes more")
        if self._is_limited_without_cores(job):
            for host in self._full_without_cores() & {slot.host for slot in launch.slots}:
                raise Broken(
                    "A host runs no more than Settings.coreless_ranks", f"{host} gets {label(launch)}"
                )

    def _lent_to(self, job: Job) -> list[int]:
        least = (
            m.Loan.FOR_CALLS
            if is_for_a_service(job)
            else m.Loan.FOR_SUB_TASKS
            if job.lineage
            else m.Loan.TO_ALL
        )
        return [launch_id for launch_id, loan in self.books.loans.items() if loan >= least]

    def _most_open_loans(self, hosts: Any) -> int:
        return self.books.settings.waiting_tasks_per_core * sum(host.cores for host in hosts)

    def _is_limited_without_cores(self, job: Job) -> bool:
        return not cores_of(job.plan.demand) and job.plan.service is None and job.lineage is None

    def _full_without_cores(self) -> set[str]:
        books = self.books
        counted = (each for each in books.launches.values() if each.attempt not in books.quarantined)
        hosts = [
            slot.host
            for each in counted
            if not each.job.plan.service
            for slot in each.slots
            if not slot.cores
        ]
        return {host for host in hosts if hosts.count(host) >= books.settings.coreless_ranks}

    # What is given up

    def _check_drop(self, job: Job, failure: Any) -> None:
        books, demand = self.books, job.plan.demand
        if failure.kind is FailureKind.LOST:
            can_run = books.room_beside(()).fits(demand) and books.has_resources(job, books.unconfirmed)
            pins = [need.host for need in demand if need.host in books.lost]
            told = [f"host {name} was lost" for name in pins or books.lost]
            told += ["never confirmed dead"] * bool(books.quarantined and not pins)
            if not all(each in failure.message for each in told) or failure.host != next(iter(pins), None):
                raise Broken("A failure says why", f"that of {job.name} says {failure!r}")
            may_get_hosts = books.stage.elastic and not any(need.host for need in demand)
            can_run = can_run or (may_get_hosts and books.has_resources(job, books.unconfirmed))
            held = sum(slot.cores for slot in books.slots(books.unconfirmed))
            can_run = can_run and held + cores_of(demand) <= (books.stage.most_cores or math.inf)
        elif failure.message == NO_HOST_COMES:
            can_run = Room(books.up.values(), books.slots(books.unconfirmed)).fits(
                demand, books.too_brief(job, _ROUNDED_UP)
            )
        elif "failed, not the task" in failure.message:
            return
        else:
            can_run = not self._is_named_rightly(job, failure.message)
        if can_run:
            raise Broken("A job is given up only if it can never start", f"{job.name} is, with {failure}")

    def _is_named_rightly(self, job: Job, message: str) -> bool:
        """Whether it cannot start beside just the tasks that its failure names, and for the reason given."""
        books = self.books
        latest = {each.job.id: each for each in books.launches.values()}.values()
        named = [each for each in latest if f'"{each.job.name}"' in message]
        ancestors = job.lineage.ancestors if job.lineage else ()
        lenders = [each for each in named if each.job.id in ancestors]
        fits = books.room_beside(named, lenders).fits(job.plan.demand) and books.has_resources(
            job, [*named, *books.unconfirmed]
        )
        may_move = books.expects_hosts and not any(need.host or need.resources for need in job.plan.demand)
        has_losses = any(name in books.lost for name in books.hosts) or bool(books.quarantined)
        is_told = ("closing" not in message or books.is_closing) and (
            "not been lost" in message
        ) == has_losses
        check_naming(message, job, books)
        return bool(named) and is_told and not (fits or may_move)

    # What waits

    def _check_nothing_could_start(self) -> None:
        books = self.books
        closed: dict[str, set[str]] = {_CORES: set(), _GPUS: set(), _MEMORY: set()}
        claimed: set[str] = set()
        fewest = [Host("", 1)] if books.stage.elastic else books.hosts.values()
        all_are_open = len(books.loans) <= self._most_open_loans(fewest)
        jobs = books.in_order()
        if self._group_priority is not None or any(self._is_held_by_waiters(job) for job in jobs):
            for job in jobs:  # any of them may come first
                self._claim(job, closed, claimed, books.room(books.loans))
        for position, job in enumerate(jobs):
            room = books.room(books.loans if all_are_open else self._lent_to(job))
            # A service is not held to the limit on ranks without cores, but keeps its turn among its like.
            has_turn = cores_of(job.plan.demand) or job is next(
                each for each in jobs if each.plan.demand == job.plan.demand
            )
            if has_turn and self._could_start(job, room, closed, claimed):
                raise Broken("No job waits that could start", f"{job.name} could")
            if position == 0 and self._group_priority is None:
                self._core_queues.check_not_sent_ahead(job)
            if (
                position == 1
                and self._group_priority is None
                and self._could_use_spare_cores(job, jobs[0], room)
            ):
                raise Broken(
                    "No job waits that could start",
                    f"{job.name} could, on cores that {jobs[0].name} cannot use",
                )
            self._claim(job, closed, claimed, room)

    def _is_held_by_waiters(self, job: Job) -> bool:
        return bool(self.books.loans and self.books.urgency(job)[0] and not self._has_claim(job))

    def _could_start(self, job: Job, room: Room, closed: dict[str, set[str]], claimed: set[str]) -> bool:
        books, demand = self.books, job.plan.demand
        if claimed & resources_of(job).keys() or not books.has_resources(job, books.launches.values()):
            return False
        # The cores that a service lends are only for the jobs that it waits for.
        above = [each for each in books.services if job.lineage and each.job.id in job.lineage.ancestors]
        if books.loans and not books.room_beside(books.services, above).fits(demand):
            return False
        wants = _extras(job) & closed.keys()
        out = books.too_brief(job, _ROUNDED_UP).union(*(closed[each] for each in wants))
        if wants or cores_of(demand):
            out |= closed[_CORES]
        if self._is_limited_without_cores(job):
            out |= self._full_without_cores()
        taken = sum(slot.cores for slot in books.slots(books.launches.values()))
        is_within_most = not (books.stage.most_cores and cores_of(demand)) or taken + cores_of(demand) <= (
            books.stage.most_cores or 0
        )
        return is_within_most and room.fits(demand, out)

    def _claim(self, job: Job, closed: dict[str, set[str]], claimed: set[str], room: Room) -> None:
        books, demand = self.books, job.plan.demand
        is_behind_all = closed[_CORES] >= books.hosts.keys()
        if not is_behind_all and self._is_passed_over(job):
            return
        claims = (
            self._claims(job, room) if len(demand) == 1 and not is_behind_all else {*_extras(job), _CORES}
        )
        if books.too_brief(job, _ROUNDED_UP):
            claims |= _extras(job)
        claimed.update(resources_of(job))
        pins = {need.host for need in demand}
        for what in claims & closed.keys():
            closed[what].update(books.hosts if None in pins or is_behind_all else filter(None, pins))

    def _is_passed_over(self, job: Job) -> bool:
        """Whether it surely waits for a service to end, or for a host that is not there."""
        books, demand = self.books, job.plan.demand
        is_pinned = all(need.host for need in demand)
        if books.stage.elastic and not is_pinned and not Room(books.up.values()).may_fit(demand):
            return True
        lenders = [each for each in books.services if job.lineage and each.job.id in job.lineage.ancestors]
        is_possible = books.room_beside(()).fits(demand) and books.has_resources(job, books.unconfirmed)
        has_resources = books.has_resources(job, [*books.services, *books.unconfirmed])
        return is_possible and not (
            has_resources and books.room_beside(books.services, lenders).may_fit(demand)
        )

    def _could_use_spare_cores(self, job: Job, first: Job, room: Room) -> bool:
        books, demand = self.books, first.plan.demand
        is_simple = not (
            books.loans or books.quarantined or books.stage.elastic or _extras(first) or _extras(job)
        )
        if not is_simple or len(demand) > 1 or demand[0].host or demand[0].cpus or not demand[0].cores:
            return False
        out_of_turn = [each for key, each in books.launches.items() if key in self._out_of_turn]
        left, used = (
            books.room_beside(books.services).free,
            Room(books.hosts.values(), books.slots(out_of_turn)).free,
        )
        cores = cores_of(job.plan.demand)
        cramped = {
            name
            for name, free in left.items()
            if _left_over(demand, free.cores) - (books.hosts[name].cores - used[name].cores) < cores
        }
        return bool(cores) and not self._is_passed_over(job) and room.fits(job.plan.demand, cramped)


def _extras(job: Job) -> set[str]:
    demand = job.plan.demand
    wanted = {_GPUS: any(need.gpus for need in demand), _MEMORY: demand[0].memory}
    return {*resources_of(job), *filter(wanted.get, wanted)}


def _left_over(demand: Demand, cores: int) -> int:
    (need,) = demand
    return cores - min(need.ranks, cores // need.cores) * need.cores
