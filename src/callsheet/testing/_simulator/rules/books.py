"""What the submitter has been told and has said, in the plainest form. The rules on scheduling go by it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from callsheet._model import facts
from callsheet._model.options import Options
from callsheet._model.requests import Job, Launch, Withdraw
from callsheet._model.resources import Host, Slot
from callsheet.actors import messages as m
from callsheet.testing._simulator.rules.room import Room, without_cores
from callsheet.testing._simulator.stage import SimulatedStage


class Books:
    def __init__(self, stage: SimulatedStage) -> None:
        self.stage, self.settings = stage, stage.settings
        self.hosts = {host.name: host for host in stage.hosts}
        self.up = dict(self.hosts)
        self.lost: set[str] = set()
        """For good."""
        self.ends: dict[str, float] = {}
        self.fresh_seconds = 0.0
        self.waiting: dict[int, Job] = {}
        self.priorities: dict[int, float] = {}
        """What a hook of the user's has said."""
        self.launches: dict[int, Launch] = {}
        self._latest: dict[int, int] = {}  # each task's launch
        self.loans: dict[int, m.Loan] = {}
        self.quarantined: set[int] = set()
        self.withdrawing: set[int] = set()
        self.holds = self.is_closing = self.expects_hosts = False
        self.passes_due = 0

    def hear(self, message: Any) -> None:
        match message:
            case Job() if message.id > 0:
                self.waiting[message.id] = message
                self._latest.pop(message.id, None)
            case m.Schedule():
                self.passes_due -= 1
            case m.Released():
                self._forget(message.launch_id)
            case facts.Withdrawn():
                self.withdrawing.discard(message.core_queue or 0)
                jobs = (launch.job for launch in map(self._forget, message.attempts) if launch)
                self.waiting.update((job.id, job) for job in jobs)
            case m.Quarantined() if message.launch_id in self.launches:
                self.quarantined.add(message.launch_id)
                self.loans.pop(message.launch_id, None)
            case m.Lend() if (
                launch_id := self._latest.get(message.task)
            ) in self.launches.keys() - self.quarantined:
                assert launch_id is not None
                self.loans.pop(launch_id, None) if message.loan is None else self.loans.update(
                    {launch_id: message.loan}
                )
            case m.Hold():
                self.holds = message.holds
            case m.FailHeldUp():
                self.is_closing = True
            case facts.HostsExpected():
                self.expects_hosts = message.expected
            case facts.HostEnds():
                self.ends[message.host] = self.stage.time + message.seconds
                self.fresh_seconds = message.seconds if message.is_fresh else self.fresh_seconds
            case facts.HostLost():
                self.up.pop(message.host, None)
                if not message.returning:
                    self.lost.add(message.host)
                    self.ends.pop(message.host, None)
            case facts.HostUp() | facts.HostJoined():
                host = message.host if isinstance(message.host, Host) else self.hosts[message.host]
                self.hosts[host.name] = host
                self.up = {name: each for name, each in self.hosts.items() if name in (*self.up, host.name)}
                self.lost.discard(host.name)

    def say(self, message: Any) -> None:
        match message:
            case Launch() if message.job.id > 0:
                del self.waiting[message.job.id]
                self.launches[message.attempt], self._latest[message.job.id] = message, message.attempt
            case m.Dropped():
                self.waiting.pop(message.task, None)
            case m.Schedule():
                self.passes_due += 1
            case Withdraw() if isinstance(message.core_queue, int):
                self.withdrawing.add(message.core_queue)

    def _forget(self, launch_id: int) -> Launch | None:
        self.loans.pop(launch_id, None)
        self.quarantined.discard(launch_id)
        return self.launches.pop(launch_id, None)

    def urgency(self, job: Job) -> tuple[int, float]:
        """The least goes first: what services need, then sub-tasks, the deepest first, then by priority."""
        depth = 0 if job.lineage is None else job.lineage.depth
        depth += (self.settings.sub_task_depth + 1) * is_for_a_service(job)
        return -depth, -self.priorities.get(job.id, job.options.priority)

    def in_order(self) -> list[Job]:
        return sorted(self.waiting.values(), key=lambda job: (self.urgency(job), job.id))

    def core_queues(self) -> dict[int, list[Launch]]:
        queues: dict[int, list[Launch]] = {}
        for launch in self.launches.values():
            if launch.core_queue is not None:
                queues.setdefault(launch.core_queue, []).append(launch)
        return queues

    @property
    def services(self) -> list[Launch]:
        latest = {each.job.id: each for each in self.launches.values() if each.job.plan.service is not None}
        return list(latest.values())

    @property
    def unconfirmed(self) -> list[Launch]:
        return [self.launches[launch_id] for launch_id in sorted(self.quarantined)]

    def slots(self, launches: Iterable[Launch], lent: Iterable[int] = ()) -> list[Slot]:
        """The launches of a core queue hold one core between them. Each that is `lent` frees its cores."""
        held = {each.core_queue or (each.attempt,): each for each in launches}
        slots = [slot for each in held.values() for slot in each.slots]
        lent_slots = (slot for launch_id in lent for slot in self.launches[launch_id].slots)
        return slots + [Slot(0, slot.host, -slot.cores) for slot in lent_slots]

    def room(self, lent: Iterable[int] = ()) -> Room:
        return Room(self.up.values(), self.slots(self.launches.values(), lent))

    def room_beside(self, holders: Iterable[Launch], lenders: Iterable[Launch] = ()) -> Room:
        """Return what there would be if all else had ended, on the hosts that are not lost for good."""
        lending = {each.attempt: each for each in lenders if each.attempt not in self.quarantined}
        held = {each.attempt: each for each in (*holders, *self.unconfirmed) if each.attempt not in lending}
        slots = self.slots(held.values()) + without_cores(self.slots(lending.values()))
        return Room((host for host in self.hosts.values() if host.name not in self.lost), slots)

    def has_resources(self, job: Job, launches: Iterable[Launch]) -> bool:
        taken: Counter[str] = Counter()
        for launch in {each.attempt: each for each in launches}.values():
            taken.update(resources_of(launch.job))
        totals = self.stage.resources
        return all(
            taken[n] + count <= (getattr(n, "total", 0) or totals[n])
            for n, count in resources_of(job).items()
        )

    def too_brief(self, job: Job, margin: float) -> set[str]:
        """Return the hosts that end within the job's timeout, if a fresh one would not."""
        timeout = job.options.timeout
        if (
            not timeout
            or job.lineage
            or any(need.host for need in job.plan.demand)
            or 2 * timeout > self.fresh_seconds
        ):
            return set()
        return {name for name, end in self.ends.items() if end < self.stage.time + timeout * margin}


def resources_of(job: Job) -> dict[str, int]:
    return {name: count for name, count in (job.options.resources or {}).items() if count}


def is_for_a_service(job: Job) -> bool:
    return job.lineage.for_service if job.lineage else job.plan.service is not None and job.attempt > 1


def takes_any_core(job: Job) -> bool:
    """Whether it may wait in a core queue."""
    options, usual = job.options, Options()
    names = ("ranks", "cores", "gpus", "fresh", "mpi", "dragon", "memory")
    is_usual = all(getattr(options, name) == getattr(usual, name) for name in names) and not options.resources
    return is_usual and job.lineage is None and job.plan.service is None
