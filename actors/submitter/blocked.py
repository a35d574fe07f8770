"""The queues that no running task's end will let start, found anew before each pass.

**Held up by services.** Such a queue is passed over, so it reserves nothing. Once the runtime is closing, its
jobs fail, since services are stopped only after the other tasks have ended.

**Held by streams.** A generator that waits for its reader lends only its cores. A job that needs the rest is
reported, since the reader may be waiting for that very job. It keeps its turn, since the reader may be slow.

**Held by waiters.** When every task waits for children, a nested job may need a GPU or a CPU that they hold.
It then lets the other nested jobs go first, since a waiter may need only those. Whether any has a way out is
for the task table to say (`circles.py`), which answers `BreakDeadlock` if none has.
"""

from collections.abc import Mapping

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.requests import Launch
from callsheet._model.resources import Demand
from callsheet.actors.actor import Stage
from callsheet.actors.messages import HeldByStreams, HeldByWaiters, HeldUp, Loan
from callsheet.actors.submitter.holders import Holders
from callsheet.actors.submitter.loans import Loans
from callsheet.actors.submitter.losses import Losses
from callsheet.actors.submitter.nesting import AFTER_NESTED, has_more_than_cores, is_nested, never_starts
from callsheet.actors.submitter.queues import Heads, JobQueue, Waiting


class Blocked:
    def __init__(
        self,
        stage: Stage,
        waiting: Waiting,
        launches: Mapping[int, Launch],
        holders: Holders,
        loans: Loans,
        losses: Losses,
    ) -> None:
        self._stage = stage
        self._waiting = waiting
        self._launches = launches
        self._holders = holders
        self._lenders = loans.lenders
        self._quarantined = losses.quarantined
        self.coreless_services = 0
        """How many services hold nothing, and so are not among the holders."""
        self.fails_held_up = False
        self.expects_hosts = False
        """While more hosts can be had, no job fails for what is held on the present ones."""
        self.has_any = False
        self._passed_over: set[JobQueue] = set()
        self._held_by_waiters: dict[Demand, str] = {}

        # As the task table was last told
        self.held_up: dict[Demand, str] = {}
        self._situation = HeldByWaiters()
        self._by_streams = HeldByStreams()

    def review(self) -> list[tuple[JobQueue, Verdict]]:
        """Bring all this up to date. Return the queues whose jobs must fail, each with why."""
        failing = self._review_services() if self._holders.services or self._passed_over else []
        self._review_waiters()
        self._review_streams()
        self.has_any = bool(self._passed_over or self._held_by_waiters or self._by_streams.demands)
        return failing

    def rearranged(self, heads: Heads) -> Heads:
        """Return the first job of each queue as a pass is to see them."""
        seen: Heads = []
        for turn, (order, task, job), queue in heads:
            if queue not in self._passed_over:
                steps_back = queue.demand in self._held_by_waiters and is_nested(job)
                seen.append((turn, (AFTER_NESTED if steps_back else order, task, job), queue))
        return seen

    def may_go_elsewhere(self, demand: Demand) -> bool:
        """Whether a host that is yet to come could give it what it lacks."""
        return self.expects_hosts and not any(need.host or need.resources for need in demand)

    def confirm(self, situation: HeldByWaiters) -> dict[Demand, Verdict]:
        """Return what a job of each demand fails with, if this is still the situation."""
        if situation != self._situation:
            return {}
        self._tell(HeldByWaiters())  # so that the table is told again, if anything is still held
        return {demand: never_starts(names) for demand, names in self._held_by_waiters.items()}

    def _review_services(self) -> list[tuple[JobQueue, Verdict]]:
        holders, held_up, passed_over, failing = self._holders, {}, set(), []
        lending = frozenset(
            each.job.id for each in holders.services.values() if each.attempt in self._lenders
        )
        for queue in self._waiting.queues.values():
            if (names := holders.services_in_the_way(queue.demand, queue.lenders)) is None:
                # It may need a loan that is not made yet, or never: a service need not wait for its sub-task.
                if queue.lenders and holders.services_in_the_way(queue.demand, lending):
                    passed_over.add(queue)
                continue
            passed_over.add(queue)
            if self.may_go_elsewhere(queue.demand):
                continue
            if self.fails_held_up:
                reason = f"It cannot start, since the runtime is closing and {names}"
                failing.append((queue, Verdict.of(Failure(FailureKind.LAUNCH, reason))))
            else:
                held_up[queue.demand] = names
        if passed_over != self._passed_over:
            self._passed_over = passed_over
            self._waiting.unpark_all()  # some of their reservations may be needless now
        if held_up != self.held_up:
            self.held_up = held_up
            placed = frozenset(holders.services)
            self._stage.tasks.tell(HeldUp(tuple(held_up.items()), placed))
        return failing

    def _review_streams(self) -> None:
        services = self._holders.services
        generators = [
            each.launch
            for each in self._lenders.values()
            if each.loan is Loan.TO_ALL and each.launch.job.id not in services
            if has_more_than_cores(each.launch.job.plan.demand)
        ]
        demands, ids = {}, tuple(each.job.id for each in generators)
        if generators:
            launches = [*services.values(), *generators]
            for queue in self._waiting.queues.values():
                if queue not in self._passed_over and has_more_than_cores(queue.demand):
                    lending = (*ids, *queue.lenders)
                    if names := self._holders.in_the_way(queue.demand, launches, lending, "paused generator"):
                        demands[queue.demand] = names
        news = HeldByStreams(tuple(demands.items()), ids) if demands else HeldByStreams()
        if news != self._by_streams:
            self._by_streams = news
            self._stage.tasks.tell(news)

    def _review_waiters(self) -> None:
        self._held_by_waiters, situation = {}, HeldByWaiters()
        if launches := self._launches_if_all_wait():
            lending = [each.launch.job.id for each in self._lenders.values()]
            for queue in self._waiting.queues.values():
                _, _, job = queue.first()
                if queue in self._passed_over or not is_nested(job) or self.may_go_elsewhere(queue.demand):
                    continue
                if names := self._holders.in_the_way(queue.demand, launches, lending, "waiting task"):
                    self._held_by_waiters[queue.demand] = names
        if self._held_by_waiters:
            situation = HeldByWaiters(tuple(self._held_by_waiters), tuple(each.job.id for each in launches))
        if situation != self._situation:
            self._waiting.unpark_all()  # their places in the order have changed
            self._tell(situation)

    def _launches_if_all_wait(self) -> list[Launch]:
        lenders, services = self._lenders, len(self._holders.services) + self.coreless_services
        if not lenders or not self._waiting.queues:
            return []
        if len(self._launches) > len(lenders) + len(self._quarantined) + services:
            return []  # the usual case, seen without looking at each
        launches = [each for each in self._launches.values() if each.attempt not in self._quarantined]
        tasks = (each.attempt for each in launches if each.job.plan.service is None)
        # A generator that lends goes on when its reader does.
        return (
            launches
            if all(task in lenders and lenders[task].loan is not Loan.TO_ALL for task in tasks)
            else []
        )

    def _tell(self, situation: HeldByWaiters) -> None:
        self._situation = situation
        self._stage.tasks.tell(situation)
