"""The submitter: what runs next, and where.

News, such as a new job or a freed core, starts nothing by itself. It asks for a *pass* (`on_schedule`), which
goes through the waiting jobs in order and starts those that fit. One pass thus serves a whole batch of news.

**Reservations.** A job that has to wait keeps later jobs from what it needs (`reservations.py`).
Later jobs may still have the cores that it could not use anyway (`backfill.py`), and a job that services keep
from starting reserves nothing (`blocked.py`).

**Sub-tasks** go before all other jobs (`nesting.py`), and use the cores that their waiting parents lend
(`loans.py`).

**Hosts that come and go** are the matter of `supply.py`, and a subclass's **groups** that of `groups.py`.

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
import sys
from collections.abc import Hashable, Sequence
from functools import partial
from heapq import heapify, heappop, heapreplace

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.diagnosis.evidence import with_error
from callsheet._model.facts import (
    HostEnds,
    HostJoined,
    HostLost,
    HostsExpected,
    HostUp,
    Unplaceable,
    Withdrawn,
)
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.options import NO_OPTIONS, Options
from callsheet._model.packing import text_of
from callsheet._model.requests import Job, Launch, Withdraw, make
from callsheet._model.resources import Slot
from callsheet.actors.actor import Actor, Stage
from callsheet.actors.messages import (
    BreakDeadlock,
    Cancel,
    Dropped,
    FailHeldUp,
    Halt,
    Hold,
    Lend,
    Quarantined,
    Released,
    ReviewCoreQueues,
    ReviewWorkload,
    Schedule,
)
from callsheet.actors.sending_ahead import DURATION_MEMORY
from callsheet.actors.sending_ahead import window as window_for
from callsheet.actors.submitter import nesting
from callsheet.actors.submitter.backfill import Backfill
from callsheet.actors.submitter.blocked import Blocked
from callsheet.actors.submitter.bookings import Bookings, CoreQueue
from callsheet.actors.submitter.groups import Turns, in_group
from callsheet.actors.submitter.holders import Holders
from callsheet.actors.submitter.loans import Loans
from callsheet.actors.submitter.losses import Losses
from callsheet.actors.submitter.queues import GPUS, MEMORY, Entry, Heads, JobQueue, Waiting
from callsheet.actors.submitter.reservations import Reservations
from callsheet.actors.submitter.supply import Supply

# After this many launches a pass gives way, so that the first of them need not wait for the last.
_LAUNCHES_PER_PASS = 256
# The most jobs that follow one to its core queue before the next core queue has its turn.
_MOST_FOLLOWERS = 31


class Submitter(Actor):
    """Places jobs by priority, then in order of `spawn`: all of a job's ranks at once, or none.

    A job that has to wait reserves the hosts that it could use, so smaller ones cannot starve it.
    Brief one-core tasks are sent ahead to core queues, and taken back if they would do better elsewhere.
    """

    # The last launch id that was given out. `_join` does not reset it at a restart, so that a backend's late
    # fact about an old launch cannot be taken for one about a new launch.
    _last_launch_id = 0

    def priority(self, job: Job) -> float:
        """Hook: among waiting jobs, those with a higher priority start first. By default it is the option."""
        return job.plan.options.priority

    def group_of(self, job: Job) -> Hashable:
        """Hook: the group that a task belongs to, such as its user or its kind. It is asked once."""
        return None

    def group_limit(self, group: Hashable) -> int | None:
        """Hook: the most jobs of a group that may run at once, or None. It must not change."""
        return None

    def group_priority(self, group: Hashable, running: Sequence[Job]) -> float:
        """Hook: the group with the highest goes next, and equals take turns. `running` has its jobs."""
        return 0

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Submitter, hook)

    @property
    def _has_groups(self) -> bool:
        return self._overrides("group_of") or self._overrides("group_limit")

    def _grouped(self, job: Job) -> Job | Verdict:
        """The task table calls this as it admits a task, since a limit is part of what the task needs."""
        hook = "group_of"
        try:
            hash(group := self.group_of(job))
            hook = "group_limit"
            return in_group(job, group, self.group_limit(group))
        except Exception as error:
            return self._blame_hook(hook, error)

    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        self._hosts = hosts = list(stage.hosts)
        """Those that it has heard of."""
        self._bookings = Bookings(hosts, stage.resources, packs=stage.elastic, most_cores=stage.most_cores)
        self._waiting = Waiting()
        self._where: dict[int, JobQueue | Launch] = {}
        """By task id: the queue in which its job waits, or its launch."""
        self._launches: dict[int, Launch] = {}
        """By launch id: every launch that holds a booking."""
        self._canceled: set[int] = set()
        """The ids of launches that must be dropped, not queued again, if they are withdrawn."""
        self._losses = Losses(self._bookings, stage.elastic, stage.most_cores)
        cores = sum(host.cores for host in hosts)
        self._loans = Loans(self._bookings, stage.settings.waiting_tasks_per_core * cores)
        self._holders = Holders(hosts, self._losses, self._bookings.counted)
        self._blocked = Blocked(
            stage, self._waiting, self._launches, self._holders, self._loans, self._losses
        )
        self._backfill = Backfill(hosts, self._bookings, self._waiting, self._holders)
        self._supply: Supply | None = None
        if stage.elastic:
            self._supply = Supply(stage, self._bookings, self._waiting, self._losses, self._launches)
        self._turns: Turns | None = None
        if self._overrides("group_priority"):
            on_error = partial(self._hook_failed, "group_priority", consequence="it counts as 0")
            self._turns = Turns(self._waiting, self.group_priority, on_error)
        self._reservations = Reservations(self._bookings, self._waiting, self._supply, self._turns is None)
        self._is_plain = self._supply is None and self._turns is None
        self._holds = False
        self._pass_due = False
        self._review_due = False
        self._typical_seconds: float | None = None
        self._least_urgent_sent_ahead = -math.inf
        """The greatest `order` of a job that may be waiting in a core queue."""
        self._reordering: dict[int, str] = {}
        """The core queues, with their hosts, that have yet to give their jobs back for a more urgent one."""

    def _leftovers(self) -> list[object]:
        held_by_quarantined = {launch.core_queue for launch in self._losses.quarantined.values()}
        launch_ids = (self._launches.keys() | self._canceled) - self._losses.quarantined.keys()
        core_queue_ids = self._bookings.core_queues.keys() - held_by_quarantined
        launch_ids |= self._loans.lenders.keys() - self._losses.quarantined.keys()
        holders = {each.attempt for each in self._holders.services.values()} | self._backfill.launches.keys()
        holders = holders.union(*self._turns.running.values()) if self._turns else holders
        launch_ids |= holders - self._losses.quarantined.keys()
        in_use = [] if self._launches else [*self._bookings.hosts_in_use(), *+self._bookings.counted.taken]
        waiting = [*self._waiting.queues, *self._waiting.parked, *self._blocked.held_up]
        return [*waiting, *self._where, *launch_ids, *core_queue_ids, *in_use]

    def on_job(self, job: Job) -> None:
        if (task := job.id) < 0:
            self._start_own(job)
            return
        try:
            order = -self.priority(job)
            if order and not math.isfinite(order):
                if math.isnan(order):
                    raise ValueError("it must return a number, not NaN")
                order = math.copysign(sys.float_info.max, order)
        except Exception as error:
            self._drop(task, self._blame_hook("priority", error))
            return
        waiting = self._waiting
        if job.lineage is None and job.plan.service is None and self._is_plain:
            queue = waiting.queues.get(job.plan.demand) or waiting.queue_for(job.plan.demand)
        elif verdict := self._blocked_by_ancestors(job):
            self._drop(task, verdict)
            return
        else:
            order = nesting.order_of(job, order, self.settings.sub_task_depth)
            seconds = 0 if self._supply is None else self._supply.seconds_for(job)
            group = None if self._turns is None else job.plan.group
            queue = waiting.queue_for(job.plan.demand, self._holders.services_above(job), seconds, group)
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
                if self._bookings.is_up(core_queue.host):
                    self._reordering[core_queue.id] = core_queue.host
        if not self._pass_due:
            self._request_pass()

    def on_cancel(self, message: Cancel) -> None:
        where = self._where.get(message.task)
        if isinstance(where, Launch):
            # By way of the monitor, so that the stop cannot overtake the launch.
            self._canceled.add(where.attempt)
            self._stage.monitor.tell(Halt(where.attempt, message.grace))
        elif where is not None:
            self._unqueue(message.task, where, None)
        # Otherwise its attempt has ended, and the task is about to hear of that.

    def on_lend(self, message: Lend) -> None:
        launch = self._where.get(message.task)
        if not isinstance(launch, Launch):
            return  # its attempt has ended
        if message.loan is None:
            self._loans.end(launch.attempt)
        else:
            self._loans.begin(launch, message.loan)
            if launch.core_queue is not None:  # it is no brief task, and nothing may wait behind it
                core_queue = self._bookings.core_queues[launch.core_queue]
                core_queue.stuck = True
                if core_queue.size > 1:
                    self._withdraw(core_queue)
        self._waiting.unpark_all()
        self._request_pass()

    def on_hold(self, message: Hold) -> None:
        self._holds = message.holds
        if self._holds:
            for core_queue in self._bookings.backed_up.values():
                self._withdraw(core_queue)
        else:
            self._request_pass()

    def on_fail_held_up(self, message: FailHeldUp) -> None:
        self._blocked.fails_held_up = True
        self._request_pass()

    def on_break_deadlock(self, message: BreakDeadlock) -> None:
        for failing, verdict in self._blocked.review():  # since a holder may have ended after the last pass
            self._drop_all(failing, verdict)
        queue = self._where.get(message.task)
        verdicts = self._blocked.confirm(message.situation)
        if isinstance(queue, JobQueue) and queue.demand in verdicts:
            self._unqueue(message.task, queue, verdicts[queue.demand])
        self._request_pass()

    def on_released(self, message: Released) -> None:
        core_queue = self._unbook(self._launches.pop(message.launch_id))
        if core_queue is not None:
            core_queue.progressed = True
            core_queue.stuck = False
            seconds = message.seconds
            typical = seconds if self._typical_seconds is None else self._typical_seconds
            self._typical_seconds = typical + (seconds - typical) / DURATION_MEMORY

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
        if self._reordering.pop(message.core_queue, None):
            self._request_pass()
        # A core queue that this has emptied is gone already. Any other may take tasks again.
        if core_queue := self._bookings.core_queues.get(message.core_queue):
            core_queue.withdrawing = False
            self._bookings.movable.pop(core_queue.id, None)
            self._bookings.note_room(core_queue)
            self._waiting.unpark((core_queue.host,))
            self._request_pass()

    def on_quarantined(self, message: Quarantined) -> None:
        if (launch := self._launches.get(message.launch_id)) is None:
            return  # the release of a sub-task comes by way of the task table, and can overtake this
        self._loans.end(launch.attempt)  # nothing says that it still waits
        self._losses.quarantined[message.launch_id] = launch
        if self._where.get(launch.job.id) is launch:
            del self._where[launch.job.id]
        if launch.core_queue is not None:
            self._bookings.core_queues[launch.core_queue].stuck = True
        self._note_loss()

    def on_host_lost(self, message: HostLost) -> None:
        self._bookings.set_host_up(message.host, False)
        self._reordering = {key: host for key, host in self._reordering.items() if host != message.host}
        if not message.returning:
            self._losses.hosts[message.host] = message.reason
            self._note_loss()
        elif self._waiting.active:
            self._request_pass()  # a job that lacks that host's GPUs no longer keeps cores from later ones
        if self._supply is not None:
            self._supply.forget_answers()
            if not message.returning:
                self._supply.forget_host(message.host)
            self._review_workload()

    def on_host_up(self, message: HostUp) -> None:
        self._bookings.set_host_up(message.host, True)
        self._losses.hosts.pop(message.host, None)
        self._forget_answers()
        self._waiting.unpark((message.host,))
        self._request_pass()

    def on_host_joined(self, message: HostJoined) -> None:
        host = message.host
        if not self._bookings.knows(host.name):
            self._hosts.append(host)
            self._bookings.add_host(host)
        self.on_host_up(HostUp(host.name))
        cores = sum(each.cores for each in self._bookings.hosts_up())
        self._loans.most_open = self.settings.waiting_tasks_per_core * cores
        self._review_workload()

    def on_host_ends(self, message: HostEnds) -> None:
        assert self._supply is not None
        self._supply.note_end(message)
        self._request_pass()

    def on_hosts_expected(self, message: HostsExpected) -> None:
        self._blocked.expects_hosts = message.expected
        self._request_pass()

    def on_unplaceable(self, message: Unplaceable) -> None:
        assert self._supply is not None
        for queue in self._supply.stranded(message.demand):
            self._drop_all(queue, Verdict.of(Failure(FailureKind.LAUNCH, message.reason)))
            self._review_workload()  # so that the next such job is not kept waiting either

    def on_review_workload(self, message: ReviewWorkload) -> None:
        self._review_workload()

    def _review_workload(self) -> None:
        assert self._supply is not None
        self._supply.review_soon()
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
        if self._holds:
            return
        if self._losses.hosts or self._losses.quarantined:
            for queue, verdict in self._losses.impossible(self._waiting.active):
                self._drop_all(queue, verdict)
        waiting, blocked, supply, turns = self._waiting, self._blocked, self._supply, self._turns
        if supply is not None:
            supply.begin_pass()
        if self._holders.services or self._loans.lenders or blocked.has_any:
            for queue, verdict in blocked.review():
                self._drop_all(queue, verdict)
        # Jobs that are still on their way back may be more urgent, and would undo any sending ahead again.
        window = 1 if self._reordering else self._window()
        last_launch_of_pass = self._last_launch_id + _LAUNCHES_PER_PASS
        reservations = self._reservations
        claimed = reservations.claimed
        # A queue's jobs all need the same, so only its first is tried. The heap merges the queues in order.
        heads: Heads = [((), queue.first(), queue) for queue in waiting.active]
        if blocked.has_any:
            heads = blocked.rearranged(heads)
        heapify(heads)
        if turns is not None:
            heads = turns.ranked(heads)
        while heads:
            turn, entry, queue = heads[0]
            if claimed and not claimed.isdisjoint(queue.extras):
                heappop(heads)
                continue
            reserved = waiting.reserved_against(queue) if queue.extras else waiting.reserved
            if (launch := self._start(entry, queue, reserved, window)) is None:
                heappop(heads)
                if not reservations.make(queue, entry):
                    continue
                if heads:  # it could use any host, so later jobs get only what it leaves over
                    self._backfill.start_beside(queue, heads, turns, claimed, self._start)
                break
            queue.pop()
            # With other queues in the heap, taking several jobs at once could overtake one of theirs.
            if launch.core_queue is not None and queue.size and len(heads) == 1:
                order, _, _ = entry
                self._follow_with_alike(launch, order, queue, window)
            if not queue.size:
                heappop(heads)
                waiting.remove(queue)
            else:
                heapreplace(heads, (turn, queue.first(), queue))
            if turns is not None:  # its group has had a turn
                heads = turns.ranked(heads)
            if self._last_launch_id >= last_launch_of_pass:
                self._request_pass()
                break
        else:
            # The pass was not cut short, so no waiting job has a claim on a free core of an unreserved host.
            if self._bookings.backed_up:
                self._feed_idle_cores(waiting.reserved)
        reservations.end_pass()
        self._plan_review()
        if supply is not None and not self._pass_due:  # else some of the jobs that wait are about to start
            supply.end_pass()

    def _blocked_by_ancestors(self, job: Job) -> Verdict | None:
        if job.lineage is None or self._blocked.may_go_elsewhere(job.plan.demand):
            return None
        return nesting.blocked_by_ancestors(job, self._where, self._holders)

    def _unqueue(self, task: int, queue: JobQueue, verdict: Verdict | None) -> None:
        queue.remove(task)
        self._waiting.unpark(queue.pinned_hosts)
        if not queue.size:
            self._waiting.remove(queue)
        self._drop(task, verdict)
        self._request_pass()  # it may have held a reservation

    def _drop_all(self, queue: JobQueue, verdict: Verdict) -> None:
        self._waiting.remove(queue)
        while queue.size:
            _, task, _ = queue.first()
            queue.pop()
            self._drop(task, verdict)

    def _drop(self, task: int, verdict: Verdict | None) -> None:
        self._where.pop(task, None)
        self._stage.tasks.tell(Dropped(task, verdict))

    def _blame_hook(self, hook: str, error: Exception) -> Verdict:
        lead = f"{type(self).__name__}.{hook}() failed, not the task"
        return Verdict.of(with_error(Failure(FailureKind.LAUNCH, ""), text_of(error), lead))

    def _start(self, entry: Entry, queue: JobQueue, reserved: set[str], window: int) -> Launch | None:
        """Book a place for a job and launch it, or return None. With a window of 0 it gets no core queue."""
        order, task, job = entry
        bookings = self._bookings
        plan = job.plan
        options = plan.options
        if queue.seconds and self._supply is not None and (too_brief := self._supply.too_brief(queue)):
            reserved, window = reserved | too_brief, 0  # since a core queue would make it wait
        # A backend without a lookahead has no core queues.
        is_plain = window and job.lineage is None and plan.service is None
        if is_plain and (options is NO_OPTIONS or _fits_a_core_queue(options)) and self._stage.lookahead:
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
            launch = make(Launch, (self._last_launch_id + 1, job, core_queue.slots, core_queue.id, None))
        elif slots := self._book(job, queue, reserved):
            launch = Launch(self._last_launch_id + 1, job, slots)
            self._count(launch, 1)
        else:
            return None
        self._last_launch_id += 1
        self._launches[self._last_launch_id] = launch
        self._where[task] = launch
        if self._turns is not None:
            self._turns.add(launch)
        self._stage.monitor.tell(launch)
        return launch

    def _book(self, job: Job, queue: JobQueue, reserved: set[str]) -> tuple[Slot, ...] | None:
        bookings, demand = self._bookings, job.plan.demand
        if not bookings.counted.has_room_for(demand):
            return None
        if queue.is_coreless:
            # It takes no core from anyone.
            left_out = set(reserved) if GPUS in queue.extras or MEMORY in queue.extras else set()
            if self._supply is not None:
                left_out |= self._supply.too_brief(queue)
            # Services and sub-tasks have no limit, since the tasks that wait for them may have filled it.
            if job.plan.service is None and job.lineage is None:
                most = self.settings.coreless_ranks
                # Ranks that were never confirmed dead may stay for ever, and must not keep others out.
                ending = bookings.coreless - self._losses.coreless_ranks()
                left_out.update(name for name, count in ending.items() if count >= most)
            return bookings.book_coreless(demand, left_out)
        slots = bookings.book(demand, reserved)
        if slots is None and self._loans.has_withheld:
            with self._loans.opened_for(job):
                return bookings.book(demand, reserved)
        return slots

    def _count(self, launch: Launch, change: int) -> None:
        """Note that a launch outside the core queues has been booked, or with -1 that it is gone."""
        demand = launch.job.plan.demand
        self._bookings.counted.count(demand, change)
        if launch.job.plan.service is None:
            for slot in launch.slots:
                if not slot.cores:
                    self._bookings.coreless[slot.host] += change
        elif not any(need.cores or need.gpus or need.memory or need.resources for need in demand):
            self._blocked.coreless_services += change
        elif change > 0:
            self._holders.add(launch)
            self._request_pass()  # a job that has reserved what this one took must let go
        else:
            self._holders.remove(launch)
            self._request_pass()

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
            launch = make(Launch, (launch_id, job, core_queue.slots, core_queue.id, None))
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
        if self._canceled or self._losses.quarantined:
            self._canceled.discard(launch.attempt)
            if self._losses.quarantined.pop(launch.attempt, None):
                self._forget_answers()
        if not self._pass_due and (self._waiting.queues or self._bookings.backed_up or self._supply):
            self._request_pass()
        if self._waiting.parked and self._stage.most_cores:
            self._waiting.unpark_all()  # a job on any host may have waited for that limit
        elif self._waiting.parked:
            self._waiting.unpark([slot.host for slot in launch.slots])
        if self._loans.lenders:
            self._loans.end(launch.attempt)
        if self._turns is not None and task > 0:
            self._turns.remove(launch)
        if core_queue_id is None:
            if task > 0:
                self._count(launch, -1)
                self._backfill.launches.pop(launch.attempt, None)
            self._bookings.release(launch.slots)
            return None
        core_queue = self._bookings.core_queues[core_queue_id]
        self._bookings.leave_core_queue(core_queue)
        return core_queue

    def _window(self) -> int:
        """Return how many tasks a core queue may hold, going by how long recent ones took."""
        # Whose turn it is depends on what runs, and so cannot be settled ahead.
        return window_for(self._typical_seconds, self._stage) if self._turns is None else 1

    def _feed_idle_cores(self, reserved: set[str]) -> None:
        """Take back tasks that wait behind another while a core that they could use is free."""
        for core_queue in self._bookings.core_queues_to_relieve(reserved):
            self._withdraw(core_queue)

    def _withdraw(self, core_queue: CoreQueue) -> None:
        if not core_queue.withdrawing:
            core_queue.withdrawing = True
            self._stage.monitor.tell(Withdraw(core_queue.host, core_queue.id))

    def _note_loss(self) -> None:
        """Have the next pass ask of every waiting job, parked or not, whether it can still run."""
        self._losses.forget_answers()
        self._forget_answers()
        self._waiting.unpark_all()
        self._request_pass()

    def _forget_answers(self) -> None:
        self._holders.forget_answers()
        if self._supply is not None:
            self._supply.forget_answers()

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
    return one_core and not (
        options.fresh or options.mpi or options.dragon or options.memory or options.resources
    )
