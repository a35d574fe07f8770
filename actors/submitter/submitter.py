"""The submitter: what runs next, and where."""

import math
from heapq import heapify, heappop, heapreplace

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.diagnosis.evidence import with_error
from callsheet._model.facts import HostLost, HostUp, Withdrawn
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.options import NO_OPTIONS, Options
from callsheet._model.packing import text_of
from callsheet._model.requests import Job, Launch, Withdraw, make
from callsheet._model.resources import Demand
from callsheet.actors.actor import Actor, Stage
from callsheet.actors.messages import Cancel, Dropped, Halt, Quarantined, Released, ReviewCoreQueues, Schedule
from callsheet.actors.submitter.bookings import Bookings, CoreQueue
from callsheet.actors.submitter.placement import obstacle
from callsheet.actors.submitter.queues import Entry, JobQueue, Waiting

_LAUNCHES_PER_PASS = 256
_LONGEST_RUN = 31
# A core queue holds work for this share of the backend's lookahead, so a healthy one is never found stuck.
_CORE_QUEUE_SHARE = 0.5
_DURATION_MEMORY = 8
_SECONDS_AROUND_A_TASK = 0.0002  # generously, what it costs to run one that does nothing


class Submitter(Actor):
    """Starts jobs by priority, then in order of `spawn`: all of a job's ranks at once, or none.

    A job that has to wait reserves the hosts that it could use, so smaller ones cannot starve it.
    Brief one-core tasks are sent ahead to core queues, and taken back if they would do better elsewhere.
    """

    _last_attempt = 0  # outlives a restart, so that a backend's late word cannot hit a new attempt

    def priority(self, job: Job) -> float:
        """Hook: among waiting jobs, those with a higher priority start first."""
        return 0

    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        self._bookings = Bookings(stage.hosts)
        self._waiting = Waiting()
        self._where: dict[int, JobQueue | Launch] = {}
        self._launches: dict[int, Launch] = {}
        self._canceled: set[int] = set()
        self._quarantined: dict[int, Launch] = {}
        self._lost_hosts: dict[str, str] = {}
        self._still_possible: set[Demand] = set()
        self._pass_due = self._review_due = False
        self._typical_seconds: float | None = None
        self._last_sent_ahead = -math.inf

    def _leftovers(self) -> list[object]:
        held = {launch.core_queue for launch in self._quarantined.values()}
        return [
            *self._waiting.queues,
            *self._waiting.parked,
            *self._where,
            *(self._launches.keys() | self._canceled) - self._quarantined.keys(),
            *self._bookings.core_queues.keys() - held,
        ]

    def on_job(self, job: Job) -> None:
        try:
            order = -self.priority(job)
            if order and math.isnan(order):
                raise ValueError("it must return a number, not NaN")
        except Exception as error:
            self._refuse(job, error)
            return
        waiting, task = self._waiting, job.id
        entry = (order, task, job)
        queue = waiting.queues.get(job.plan.demand) or waiting.add(job.plan.demand)
        queue.push(entry)
        # Nothing is kept for a job at the cost of an earlier one.
        if waiting.parked and entry[:2] < waiting.last_parked:
            waiting.unpark_all() if queue.roams else waiting.unpark(queue.pins)
        self._where[task] = queue
        if order < self._last_sent_ahead:
            self._last_sent_ahead = -math.inf
            for core_queue in self._bookings.backed_up.values():
                self._withdraw(core_queue)
        if not self._pass_due:
            self._request_pass()

    def on_cancel(self, message: Cancel) -> None:
        where = self._where.get(message.task)
        if isinstance(where, Launch):
            self._canceled.add(where.attempt)
            self._stage.monitor.tell(Halt(where.attempt, message.grace))
        elif where is not None:
            del self._where[message.task]
            where.remove(message.task)
            self._waiting.unpark(where.pins)
            if not where.size:
                self._waiting.remove(where)
            self._stage.tasks.tell(Dropped(message.task))
            self._request_pass()  # it may have held a reservation
        # Otherwise its attempt has ended, and the task is about to hear of that.

    def on_released(self, message: Released) -> None:
        core_queue = self._unbook(self._launches.pop(message.attempt))
        if core_queue is not None:
            seconds = message.seconds
            core_queue.progressed, core_queue.stuck = True, False
            typical = seconds if self._typical_seconds is None else self._typical_seconds
            self._typical_seconds = typical + (seconds - typical) / _DURATION_MEMORY

    def on_withdrawn(self, message: Withdrawn) -> None:
        for attempt in message.attempts:
            launch, canceled = self._launches.pop(attempt), attempt in self._canceled
            self._unbook(launch)
            if canceled:
                self._stage.tasks.tell(Dropped(launch.job.id))
            else:
                self.on_job(launch.job)
        if message.core_queue is not None and (
            core_queue := self._bookings.core_queues.get(message.core_queue)
        ):
            core_queue.withdrawing = False
            self._bookings.movable.pop(core_queue.id, None)
            self._bookings.note_room(core_queue)
            self._waiting.unpark((core_queue.host,))
            self._request_pass()

    def on_quarantined(self, message: Quarantined) -> None:
        launch = self._quarantined[message.attempt] = self._launches[message.attempt]
        if self._where.get(launch.job.id) is launch:
            del self._where[launch.job.id]
        if launch.core_queue is not None:
            self._bookings.core_queues[launch.core_queue].stuck = True
        self._note_loss()

    def on_host_lost(self, message: HostLost) -> None:
        self._bookings.set_up(message.host, False)
        if not message.returning:
            self._lost_hosts[message.host] = message.reason
            self._note_loss()

    def on_host_up(self, message: HostUp) -> None:
        self._bookings.set_up(message.host, True)
        self._lost_hosts.pop(message.host, None)
        self._waiting.unpark((message.host,))
        self._request_pass()

    def on_review_core_queues(self, message: ReviewCoreQueues) -> None:
        self._review_due = False
        window = self._window()
        for core_queue in self._bookings.backed_up.values():
            if not core_queue.progressed or core_queue.size > 2 * window:
                core_queue.stuck = True
                self._withdraw(core_queue)
            core_queue.progressed = False
        # The answer to a withdraw starts the reviews again, and a dead host's core queues need none.
        if not all(core_queue.withdrawing for core_queue in self._bookings.backed_up.values()):
            self._plan_review()

    def on_schedule(self, message: Schedule) -> None:
        self._pass_due = False
        if self._lost_hosts or self._quarantined:
            self._fail_the_hopeless()
        waiting, all_gpus_reserved = self._waiting, False
        for_this_pass: list[str] = []
        window, stop_at = self._window(), self._last_attempt + _LAUNCHES_PER_PASS
        heads = [(queue.first(), queue) for queue in waiting.active]
        heapify(heads)
        while heads:
            entry, queue = heads[0]
            reserved = waiting.reserved_for_gpus if queue.wants_gpus else waiting.reserved
            behind_others = all_gpus_reserved and queue.wants_gpus
            if not behind_others and (launch := self._start(entry, reserved, window)):
                queue.pop()
                if launch.core_queue is not None and queue.size and len(heads) == 1:
                    self._follow_with_alike(launch, entry[0], queue, window)
                if queue.size:
                    heapreplace(heads, (queue.first(), queue))
                else:
                    heappop(heads)
                    waiting.remove(queue)
                if self._last_attempt >= stop_at:
                    self._request_pass()
                    break
                continue
            heappop(heads)
            # Cores are no use to a job that has no GPUs yet, so tasks without GPUs go on.
            lacks_gpus = queue.wants_gpus and (behind_others or self._lacks_gpus(queue))
            if queue.roams and not lacks_gpus:
                break
            if queue.roams:
                all_gpus_reserved = True
            elif not behind_others:
                waiting.reserve(queue, cores=not lacks_gpus)
                if len(queue.pins) == 1:
                    waiting.park(queue, entry)
                else:
                    for_this_pass += queue.pins
        else:
            self._feed_idle_cores(waiting.reserved)
        waiting.unpark(for_this_pass)
        self._plan_review()

    def _lacks_gpus(self, queue: JobQueue) -> bool:
        kept = self._waiting.reserved_for_gpus
        return any(host in kept for host in queue.pins) or self._bookings.lacks_gpus(queue.demand, kept)

    def _refuse(self, job: Job, error: Exception) -> None:
        lead = f"{type(self).__name__}.priority() failed, not the task"
        failure = with_error(Failure(FailureKind.LAUNCH, ""), text_of(error), lead)
        self._where.pop(job.id, None)
        self._stage.tasks.tell(Dropped(job.id, Verdict.of(failure)))

    def _start(self, entry: Entry, reserved: set[str], window: int) -> Launch | None:
        order, task, job = entry
        bookings, plan = self._bookings, job.plan
        options = plan.options
        if (options is NO_OPTIONS or _fits_a_core_queue(options)) and self._stage.lookahead:
            core_queue = bookings.open_core_queue(options.host, reserved) if bookings.free else None
            if core_queue is None:
                size = len(job.arguments) + len(job.inputs) + len(plan.function or b"")
                if size > self._stage.settings.send_ahead_bytes:
                    return None
                if (core_queue := bookings.core_queue_with_room(options.host, reserved, window)) is None:
                    return None
                bookings.backed_up[core_queue.id] = core_queue
                if options.host is None:
                    bookings.movable[core_queue.id] = core_queue
                if order > self._last_sent_ahead:
                    self._last_sent_ahead = order
            core_queue.size += 1
            launch = make(Launch, (self._last_attempt + 1, job, core_queue.slots, core_queue.id))
        elif slots := bookings.book(plan.demand, reserved):
            launch = Launch(self._last_attempt + 1, job, slots)
        else:
            return None
        self._last_attempt += 1
        self._where[task] = self._launches[self._last_attempt] = launch
        self._stage.monitor.tell(launch)
        return launch

    def _follow_with_alike(self, first: Launch, order: float, queue: JobQueue, window: int) -> None:
        """After a job was sent ahead, give its core queue a share of those that differ only in arguments."""
        bookings, plan = self._bookings, first.job.plan
        core_queue = bookings.backed_up.get(first.core_queue or 0)
        if core_queue is None:
            return
        most = min(window - core_queue.size, queue.size // len(bookings.core_queues), _LONGEST_RUN)
        room = self._stage.settings.send_ahead_bytes - len(plan.function or b"")
        monitor, attempt = self._stage.monitor, self._last_attempt
        for _, task, job in queue.pop_alike(order, plan, room, most):
            attempt += 1
            self._where[task] = self._launches[attempt] = launch = make(
                Launch, (attempt, job, core_queue.slots, core_queue.id)
            )
            monitor.tell(launch)
        core_queue.size += attempt - self._last_attempt
        self._last_attempt = attempt

    def _unbook(self, launch: Launch) -> CoreQueue | None:
        task, core_queue_id = launch.job.id, launch.core_queue
        if self._where.get(task) is launch:  # else its retry got here first
            del self._where[task]
        if self._canceled or self._quarantined:
            self._canceled.discard(launch.attempt)
            self._quarantined.pop(launch.attempt, None)
        if not self._pass_due and (self._waiting.queues or self._bookings.backed_up):
            self._request_pass()
        if self._waiting.parked:
            self._waiting.unpark([slot.host for slot in launch.slots])
        if core_queue_id is None:
            self._bookings.release(launch.slots)
            return None
        core_queue = self._bookings.core_queues[core_queue_id]
        self._bookings.leave_core_queue(core_queue)
        return core_queue

    def _window(self) -> int:
        """How many tasks a core queue may hold, going by how long recent ones took."""
        if self._typical_seconds is None:
            return 1
        behind_the_first = (
            self._stage.lookahead * _CORE_QUEUE_SHARE / (self._typical_seconds + _SECONDS_AROUND_A_TASK)
        )
        return min(self._stage.settings.send_ahead, 1 + int(behind_the_first))

    def _feed_idle_cores(self, reserved: set[str]) -> None:
        """Take back tasks that wait behind another while a core that they could use is free."""
        for core_queue in self._bookings.core_queues_to_relieve(reserved):
            self._withdraw(core_queue)

    def _withdraw(self, core_queue: CoreQueue) -> None:
        if not core_queue.withdrawing:
            core_queue.withdrawing = True
            self._stage.monitor.tell(Withdraw(core_queue.host, core_queue.id))

    def _fail_the_hopeless(self) -> None:
        """Fail the jobs that need what has been lost, rather than let them wait for ever."""
        if not (unchecked := [q for q in self._waiting.active if q.demand not in self._still_possible]):
            return
        usable = self._bookings.without(self._lost_hosts, self._quarantined.values())
        for queue in unchecked:
            hosts = list(usable.values()) if queue.roams else [usable[name] for name in queue.pins]
            if obstacle(queue.demand, hosts) is None:
                self._still_possible.add(queue.demand)
            else:
                self._fail_queue(queue)

    def _note_loss(self) -> None:
        self._still_possible.clear()
        self._waiting.unpark_all()
        self._request_pass()

    def _fail_queue(self, queue: JobQueue) -> None:
        pins = [need.host for need in queue.demand if need.host in self._lost_hosts]
        losses = [
            f"host {name} was lost: {self._lost_hosts[name]}" for name in pins or self._lost_hosts if name
        ]
        if self._quarantined and not pins:
            losses.append("cores or GPUs that it needs are held by a task that was never confirmed dead")
        failure = Failure(
            FailureKind.LOST, f"It cannot run: {'; '.join(losses)}", host=pins[0] if pins else None
        )
        self._waiting.remove(queue)
        while queue.size:
            task = queue.first()[1]
            queue.pop()
            del self._where[task]
            self._stage.tasks.tell(Dropped(task, Verdict.of(failure)))

    def _request_pass(self) -> None:
        # A message to itself, so that one pass serves all the news that is already in the mailbox.
        if not self._pass_due:
            self._pass_due = True
            self._stage.submitter.tell(Schedule())

    def _plan_review(self) -> None:
        if self._bookings.backed_up and not self._review_due:
            self._review_due = True
            self._stage.after(self._stage.lookahead, self._stage.submitter, ReviewCoreQueues())


def _fits_a_core_queue(options: Options) -> bool:
    one_core = options.ranks is None and options.cores == 1 and options.gpus is None
    return one_core and not (options.fresh or options.mpi or options.dragon)
