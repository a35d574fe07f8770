"""The submitter: what runs next, and where.

News, such as a new job or a freed core, starts nothing by itself. It asks for a *pass* (`on_schedule`), which
goes through the waiting jobs in order and starts those that fit. One pass thus serves a whole batch of news.

**Reservations.** If small jobs could always overtake one that does not fit yet, it might never find enough
cores free at once. So a job that has to wait keeps later jobs off every host that it could use. A job that is
short of GPUs holds up only the later jobs that want GPUs.

**Sending ahead.** A brief task takes less time than a message to its worker and back. So once no core is
free, one-core tasks are sent ahead to a *core queue*, where they wait behind the task that has the core. How
many go depends on how long recent tasks took, which is only a guess about the next ones. The submitter
therefore withdraws a core queue's waiting tasks when

- a core that they could use is free,
- a more urgent job arrives, or
- a periodic review finds that the core queue has stopped moving, or holds far too much.

Only the backend knows which of them have started, so they stay booked until it answers `Withdrawn`.

The handlers here run for every task. That is why some of them test a flag before a call that would test it
again, and why a few steps are written out instead of being methods.
"""

import math
from heapq import heapify, heappop, heapreplace

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.diagnosis.evidence import with_error
from callsheet._model.facts import HostLost, HostUp, Withdrawn
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.options import NO_OPTIONS, Options
from callsheet._model.packing import text_of
from callsheet._model.requests import Job, Launch, Withdraw, make
from callsheet._model.resources import Demand, Slot
from callsheet.actors.actor import Actor, Stage
from callsheet.actors.messages import Cancel, Dropped, Halt, Quarantined, Released, ReviewCoreQueues, Schedule
from callsheet.actors.submitter.bookings import Bookings, CoreQueue
from callsheet.actors.submitter.placement import obstacle
from callsheet.actors.submitter.queues import Entry, JobQueue, Waiting

# After this many launches a pass gives way, so that the first of them need not wait for the last.
_LAUNCHES_PER_PASS = 256
# The most jobs that follow one to its core queue before the next core queue has its turn.
_MOST_FOLLOWERS = 31
# A core queue holds work for this share of the backend's lookahead, so a healthy one is never found stuck.
_CORE_QUEUE_SHARE = 0.5
# The typical duration is a moving average over about this many tasks.
_DURATION_MEMORY = 8
_SECONDS_AROUND_A_TASK = 0.0002  # generously, what it costs to run one that does nothing


class Submitter(Actor):
    """Places jobs by priority, then in order of `spawn`: all of a job's ranks at once, or none.

    A job that has to wait reserves the hosts that it could use, so smaller ones cannot starve it.
    Brief one-core tasks are sent ahead to core queues, and taken back if they would do better elsewhere.
    """

    # The last launch id that was given out. `_join` does not reset it at a restart, so that a backend's late
    # fact about an old launch cannot be taken for one about a new launch.
    _last_launch_id = 0

    def priority(self, job: Job) -> float:
        """Hook: among waiting jobs, those with a higher priority start first."""
        return 0

    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        self._bookings = Bookings(stage.hosts)
        self._waiting = Waiting()
        self._where: dict[int, JobQueue | Launch] = {}
        """By task id: the queue in which its job waits, or its launch."""
        self._launches: dict[int, Launch] = {}
        """By launch id: every launch that holds a booking."""
        self._canceled: set[int] = set()
        """The ids of launches that must be dropped, not queued again, if they are withdrawn."""
        self._quarantined: dict[int, Launch] = {}
        """Launches whose death was never confirmed. They keep their cores, since they may still run."""
        self._lost_hosts: dict[str, str] = {}
        """Hosts that are not expected back, each with the reason."""
        self._still_possible: set[Demand] = set()
        """Demands that were found to fit on what is left since the last loss."""
        self._pass_due = False
        self._review_due = False
        self._typical_seconds: float | None = None
        self._least_urgent_sent_ahead = -math.inf
        """The greatest `order` of a job that may be waiting in a core queue."""

    def _leftovers(self) -> list[object]:
        held_by_quarantined = {launch.core_queue for launch in self._quarantined.values()}
        launch_ids = (self._launches.keys() | self._canceled) - self._quarantined.keys()
        core_queue_ids = self._bookings.core_queues.keys() - held_by_quarantined
        return [*self._waiting.queues, *self._waiting.parked, *self._where, *launch_ids, *core_queue_ids]

    def on_job(self, job: Job) -> None:
        if (task := job.id) < 0:
            self._start_own(job)
            return
        try:
            order = -self.priority(job)
            if order and math.isnan(order):
                raise ValueError("it must return a number, not NaN")
        except Exception as error:
            self._refuse(job, error)
            return
        waiting = self._waiting
        queue = waiting.queues.get(job.plan.demand) or waiting.add(job.plan.demand)
        queue.push((order, task, job))
        self._where[task] = queue
        # A host may be reserved only against later jobs. If this one comes before a parked job, lift the
        # reservations that could hold it up. The next pass makes them again, in the right order.
        if waiting.parked and (order, task) < waiting.last_parked:
            if queue.has_unpinned_ranks:
                waiting.unpark_all()
            else:
                waiting.unpark(queue.pinned_hosts)
        # Nor should it wait for less urgent jobs that were sent ahead.
        if order < self._least_urgent_sent_ahead:
            self._least_urgent_sent_ahead = -math.inf
            for core_queue in self._bookings.backed_up.values():
                self._withdraw(core_queue)
        if not self._pass_due:
            self._request_pass()

    def on_cancel(self, message: Cancel) -> None:
        where = self._where.get(message.task)
        if isinstance(where, Launch):
            # By way of the monitor, so that the stop cannot overtake the launch.
            self._canceled.add(where.attempt)
            self._stage.monitor.tell(Halt(where.attempt, message.grace))
        elif where is not None:
            del self._where[message.task]
            where.remove(message.task)
            self._waiting.unpark(where.pinned_hosts)
            if not where.size:
                self._waiting.remove(where)
            self._stage.tasks.tell(Dropped(message.task))
            self._request_pass()  # it may have held a reservation
        # Otherwise its attempt has ended, and the task is about to hear of that.

    def on_released(self, message: Released) -> None:
        core_queue = self._unbook(self._launches.pop(message.launch_id))
        if core_queue is not None:
            core_queue.progressed = True
            core_queue.stuck = False
            seconds = message.seconds
            typical = seconds if self._typical_seconds is None else self._typical_seconds
            self._typical_seconds = typical + (seconds - typical) / _DURATION_MEMORY

    def on_withdrawn(self, message: Withdrawn) -> None:
        for launch_id in message.attempts:
            launch = self._launches.pop(launch_id)
            was_canceled = launch_id in self._canceled  # read first, since `_unbook` forgets it
            self._unbook(launch)
            if was_canceled:
                self._stage.tasks.tell(Dropped(launch.job.id))
            else:
                self.on_job(launch.job)  # its task id gives it its old place in the order
        if message.core_queue is None:
            return
        # A core queue that this has emptied is gone already. Any other may take tasks again.
        if core_queue := self._bookings.core_queues.get(message.core_queue):
            core_queue.withdrawing = False
            self._bookings.movable.pop(core_queue.id, None)
            self._bookings.note_room(core_queue)
            self._waiting.unpark((core_queue.host,))
            self._request_pass()

    def on_quarantined(self, message: Quarantined) -> None:
        launch = self._launches[message.launch_id]
        self._quarantined[message.launch_id] = launch
        if self._where.get(launch.job.id) is launch:
            del self._where[launch.job.id]
        if launch.core_queue is not None:
            self._bookings.core_queues[launch.core_queue].stuck = True
        self._note_loss()

    def on_host_lost(self, message: HostLost) -> None:
        self._bookings.set_host_up(message.host, False)
        if not message.returning:
            self._lost_hosts[message.host] = message.reason
            self._note_loss()

    def on_host_up(self, message: HostUp) -> None:
        self._bookings.set_host_up(message.host, True)
        self._lost_hosts.pop(message.host, None)
        self._waiting.unpark((message.host,))
        self._request_pass()

    def on_review_core_queues(self, message: ReviewCoreQueues) -> None:
        self._review_due = False
        window = self._window()
        for core_queue in self._bookings.backed_up.values():
            # One that holds twice the window was filled when tasks were much briefer than they are.
            if not core_queue.progressed or core_queue.size > 2 * window:
                core_queue.stuck = True
                self._withdraw(core_queue)
            core_queue.progressed = False
        # If all of them are being withdrawn, an answer starts the reviews again. A dead host never answers,
        # and its core queues must not keep the timer going.
        if not all(core_queue.withdrawing for core_queue in self._bookings.backed_up.values()):
            self._plan_review()

    def on_schedule(self, message: Schedule) -> None:
        """Make a pass: start the waiting jobs in order, and reserve hosts for those that cannot start."""
        self._pass_due = False
        if self._lost_hosts or self._quarantined:
            self._fail_impossible_jobs()
        waiting = self._waiting
        window = self._window()
        last_launch_of_pass = self._last_launch_id + _LAUNCHES_PER_PASS
        all_gpus_reserved = False
        reserved_for_this_pass: list[str] = []
        # A queue's jobs all need the same, so only its first is tried. The heap merges the queues in order.
        heads = [(queue.first(), queue) for queue in waiting.active]
        heapify(heads)
        while heads:
            entry, queue = heads[0]
            if all_gpus_reserved and queue.wants_gpus:
                heappop(heads)
                continue

            reserved = waiting.reserved_for_gpus if queue.wants_gpus else waiting.reserved
            if launch := self._start(entry, reserved, window):
                queue.pop()
                # With other queues in the heap, taking several jobs at once could overtake one of theirs.
                if launch.core_queue is not None and queue.size and len(heads) == 1:
                    order, _, _ = entry
                    self._follow_with_alike(launch, order, queue, window)
                if queue.size:
                    heapreplace(heads, (queue.first(), queue))
                else:
                    heappop(heads)
                    waiting.remove(queue)
                if self._last_launch_id >= last_launch_of_pass:
                    self._request_pass()
                    break
                continue

            # The job has to wait, so it reserves what it could use. Cores are no use to a job that has no
            # GPUs yet, so such a job reserves only GPUs, and tasks without GPUs go on.
            heappop(heads)
            lacks_gpus = queue.wants_gpus and self._lacks_gpus(queue)
            if queue.has_unpinned_ranks:
                if not lacks_gpus:
                    break  # it could use any core, so no later job may start
                all_gpus_reserved = True
            else:
                waiting.reserve(queue, cores=not lacks_gpus)
                # A queue is parked under one host. One that is pinned to several is tried in every pass.
                if len(queue.pinned_hosts) == 1:
                    waiting.park(queue, entry)
                else:
                    reserved_for_this_pass += queue.pinned_hosts
        else:
            # The pass was not cut short, so no waiting job has a claim on a free core of an unreserved host.
            self._feed_idle_cores(waiting.reserved)
        waiting.unpark(reserved_for_this_pass)
        self._plan_review()

    def _lacks_gpus(self, queue: JobQueue) -> bool:
        reserved = self._waiting.reserved_for_gpus
        if any(host in reserved for host in queue.pinned_hosts):
            return True
        return self._bookings.lacks_gpus(queue.demand, reserved)

    def _refuse(self, job: Job, error: Exception) -> None:
        lead = f"{type(self).__name__}.priority() failed, not the task"
        failure = with_error(Failure(FailureKind.LAUNCH, ""), text_of(error), lead)
        self._where.pop(job.id, None)
        self._stage.tasks.tell(Dropped(job.id, Verdict.of(failure)))

    def _start(self, entry: Entry, reserved: set[str], window: int) -> Launch | None:
        """Book a place for a job and launch it. Return None if it has to wait."""
        order, task, job = entry
        bookings = self._bookings
        plan = job.plan
        options = plan.options
        # A backend without a lookahead has no core queues.
        if (options is NO_OPTIONS or _fits_a_core_queue(options)) and self._stage.lookahead:
            # A free core is always better than a place behind another task.
            core_queue = bookings.open_core_queue(options.host, reserved) if bookings.free else None
            if core_queue is None:
                # A large job would take up memory while it waits there, and travel again if it is withdrawn.
                size = len(job.arguments) + len(job.inputs) + len(plan.function or b"")
                if size > self._stage.settings.send_ahead_bytes:
                    return None
                core_queue = bookings.core_queue_with_room(options.host, reserved, window)
                if core_queue is None:
                    return None
                bookings.backed_up[core_queue.id] = core_queue
                if options.host is None:
                    bookings.movable[core_queue.id] = core_queue
                if order > self._least_urgent_sent_ahead:
                    self._least_urgent_sent_ahead = order
            core_queue.size += 1
            launch = make(Launch, (self._last_launch_id + 1, job, core_queue.slots, core_queue.id))
        elif slots := bookings.book(plan.demand, reserved):
            launch = Launch(self._last_launch_id + 1, job, slots)
        else:
            return None
        self._last_launch_id += 1
        self._launches[self._last_launch_id] = launch
        self._where[task] = launch
        self._stage.monitor.tell(launch)
        return launch

    def _start_own(self, job: Job) -> None:
        """Launch a job of the runtime's own at once. It books no core, since tasks are waiting for it."""
        (need,) = job.plan.demand
        assert need.host is not None
        if not self._bookings.is_up(need.host):
            failure = Failure(FailureKind.LOST, f"Host {need.host} was lost", host=need.host)
            self._stage.tasks.tell(Dropped(job.id, Verdict.of(failure)))
            return
        self._last_launch_id += 1
        launch = Launch(self._last_launch_id, job, (Slot(0, need.host, cores=0),))
        self._launches[launch.attempt] = launch
        self._stage.monitor.tell(launch)

    def _follow_with_alike(self, first: Launch, order: float, queue: JobQueue, window: int) -> None:
        """After a job was sent ahead, give its core queue a share of those that differ only in arguments.

        What `_start` decided for the first holds for these too, so they are spared its checks.
        """
        bookings = self._bookings
        core_queue = bookings.backed_up.get(first.core_queue or 0)
        if core_queue is None:
            return  # it got a free core, and there may be more of those
        plan = first.job.plan
        fair_share = queue.size // len(bookings.core_queues)
        most_jobs = min(window - core_queue.size, fair_share, _MOST_FOLLOWERS)
        most_bytes = self._stage.settings.send_ahead_bytes - len(plan.function or b"")
        monitor = self._stage.monitor
        launch_id = self._last_launch_id
        for _, task, job in queue.pop_alike(order, plan, most_bytes, most_jobs):
            launch_id += 1
            launch = make(Launch, (launch_id, job, core_queue.slots, core_queue.id))
            self._launches[launch_id] = launch
            self._where[task] = launch
            monitor.tell(launch)
        core_queue.size += launch_id - self._last_launch_id
        self._last_launch_id = launch_id

    def _unbook(self, launch: Launch) -> CoreQueue | None:
        """Give back what a launch held, and return its core queue if it was in one."""
        task = launch.job.id
        core_queue_id = launch.core_queue
        if self._where.get(task) is launch:  # otherwise the task's retry got here first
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
        """Return how many tasks a core queue may hold, going by how long recent ones took."""
        if self._typical_seconds is None:
            return 1  # nothing is sent ahead until a task has shown how long they take
        seconds_of_work = self._stage.lookahead * _CORE_QUEUE_SHARE
        behind_the_first = int(seconds_of_work / (self._typical_seconds + _SECONDS_AROUND_A_TASK))
        return min(self._stage.settings.send_ahead, 1 + behind_the_first)

    def _feed_idle_cores(self, reserved: set[str]) -> None:
        """Take back tasks that wait behind another while a core that they could use is free."""
        for core_queue in self._bookings.core_queues_to_relieve(reserved):
            self._withdraw(core_queue)

    def _withdraw(self, core_queue: CoreQueue) -> None:
        if not core_queue.withdrawing:
            core_queue.withdrawing = True
            self._stage.monitor.tell(Withdraw(core_queue.host, core_queue.id))

    def _fail_impossible_jobs(self) -> None:
        """Fail the jobs that need what has been lost, rather than let them wait for ever."""
        unchecked = [queue for queue in self._waiting.active if queue.demand not in self._still_possible]
        if not unchecked:
            return
        usable = self._bookings.without(self._lost_hosts, self._quarantined.values())
        for queue in unchecked:
            if queue.has_unpinned_ranks:
                hosts = list(usable.values())
            else:
                hosts = [usable[name] for name in queue.pinned_hosts]
            if obstacle(queue.demand, hosts) is None:
                self._still_possible.add(queue.demand)
            else:
                self._fail_queue(queue)

    def _note_loss(self) -> None:
        """Have the next pass ask of every waiting job, parked or not, whether it can still run."""
        self._still_possible.clear()
        self._waiting.unpark_all()
        self._request_pass()

    def _fail_queue(self, queue: JobQueue) -> None:
        # If the job is pinned to a lost host, that is the whole reason. Otherwise every loss is part of it.
        lost_pins = [need.host for need in queue.demand if need.host and need.host in self._lost_hosts]
        losses = [f"host {name} was lost: {self._lost_hosts[name]}" for name in lost_pins or self._lost_hosts]
        if self._quarantined and not lost_pins:
            losses.append("cores or GPUs that it needs are held by a task that was never confirmed dead")
        host = lost_pins[0] if lost_pins else None
        failure = Failure(FailureKind.LOST, f"It cannot run: {'; '.join(losses)}", host=host)
        self._waiting.remove(queue)
        while queue.size:
            _, task, _ = queue.first()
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
    """Whether any single core will do for the task, and it needs no special process."""
    one_core = options.ranks is None and options.cores == 1 and options.gpus is None
    return one_core and not (options.fresh or options.mpi or options.dragon)
