"""The task actor of a service: its own life, and the sending of its calls. `call.py` has the call's side.

A call books nothing, so it does not pass through the submitter. Its service launches it on its own ranks, and
from there on the monitor, the collector and the reaper treat it as any other attempt. The two kinds of actor
live in one table and call each other directly, so no message can come between a decision and its effect.

**Sending ahead.** Brief calls are sent before their turn, as brief tasks are, and wait in the worker. Those
that turn out to wait behind a slow one are taken back, since a host that is lost takes with it all knowledge
of which had started. A service with ranks gets none ahead: one rank might begin a call that another has
just given back.

**When an attempt of the service ends,** its calls may hear of that before or after it does. One that had not
started goes back in the queue. One that had waits for the service's verdict, and fails with that.
"""

from __future__ import annotations

from dataclasses import replace

from callsheet._model.diagnosis.blame import Verdict
from callsheet._model.diagnosis.wording import cause_key
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.requests import Job, Launch, Withdraw, make
from callsheet._model.resources import Slot
from callsheet._model.serving import CallsOf, ServiceLocation, ServiceSpec
from callsheet.actors.actor import Stage
from callsheet.actors.call import CallActor
from callsheet.actors.call_order import CallOrder
from callsheet.actors.dependencies import KeptValue
from callsheet.actors.messages import (
    BecameReady,
    Began,
    CallsReturned,
    Cancel,
    Ended,
    EndService,
    Halt,
    ReviewCalls,
    StopService,
    UpstreamEnded,
)
from callsheet.actors.sending_ahead import DURATION_MEMORY, window
from callsheet.actors.servers import left_unasked, never_ready, unclean_stops
from callsheet.actors.task import Table, TaskActor, may_still_run
from callsheet.statemachine.lifecycle import TERMINAL, State, Trigger


class ServiceActor(TaskActor):
    def __init__(self, table: Table, job: Job, now: float) -> None:
        super().__init__(table, job, now)
        assert job.plan.service is not None
        self.spec: ServiceSpec = job.plan.service
        self.is_program = job.plan.program is not None
        self.location: ServiceLocation | None = None
        """Set from the time that it is first ready."""
        self.stop_requested = False
        self._shared_location = KeptValue()
        self._ready: Launch | None = None  # the attempt that has become ready, until it ends
        self._slots_of_calls: tuple[Slot, ...] = ()
        self._failing = False  # whether a call has found that attempt gone
        self._dismissed = False
        self.is_a_world = job.options.mpi
        """Whether its ranks are known to exchange messages."""
        self._imposed: Verdict | None = None  # why that attempt is being stopped, if it was decided here
        self._last_end: tuple[int, Verdict] | None = None  # a launch id, and what its calls fail with

        self._calls: dict[int, CallActor] = {}  # all that have not ended
        self._order = CallOrder()
        self._sent: dict[int, CallActor] = {}  # by launch id
        self._orphans: list[CallActor] = []  # they wait for its verdict
        self._typical_seconds: float | None = None
        self._window = self.spec.concurrency
        self._withdrawing = self._review_due = self._progressed = False

    # What others see

    @property
    def is_serving(self) -> bool:
        return self._ready is not None and not (self._failing or self.cancel_requested)

    @property
    def works_for_a_service(self) -> bool:
        return True

    @property
    def running_calls(self) -> list[CallActor]:
        return [call for call in self._sent.values() if call.began is not None]

    @property
    def keeps_calls_waiting(self) -> bool:
        """Whether all its places are taken, and a call waits for one."""
        is_full = len(self.running_calls) >= self.spec.concurrency
        return is_full and any(call.is_queued for call in self._calls.values())

    def call_before(self, call: CallActor) -> CallActor | None:
        """Return the call that holds this one back, because it has the same caller and has dependencies."""
        return self._order.call_before(call)

    # As a dependency

    @property
    def satisfies_dependents(self) -> bool:
        return self.location is not None and self.state not in TERMINAL

    def _tell_at_end(self, message: UpstreamEnded, stage: Stage) -> None:
        if self.is_serving:
            stage.tasks.tell(message)
        else:
            super()._tell_at_end(message, stage)

    def _keep_value(self) -> KeptValue:
        return self._shared_location

    # Its own life

    def on_began(self, message: Began) -> None:
        super().on_began(message)
        self._advance()

    def on_became_ready(self, message: BecameReady) -> None:
        _, launch, address, transcript = message
        self.transcript = transcript or self.transcript
        self._ready = launch
        self._slots_of_calls = tuple(Slot(slot.rank, slot.host, cores=0) for slot in launch.slots)
        self.location = self._shared_location.value = ServiceLocation(self.id, self.name, address)
        if address is not None:
            _, port = address
            plan = replace(self.job.plan, service=self.spec._replace(port=port))
            self.job = self.job._replace(plan=plan)
        observers = self.table.stage.observers
        observers.call(observers.on_service_ready, self, address)
        dependents, self._dependents = self._dependents or [], None
        for each in dependents:
            self.table.stage.tasks.tell(each)
        self.table.waiters.output_changed(self)
        self._advance()

    def on_stop_service(self, message: StopService) -> None:
        self.stop_requested = True
        self._advance()

    def note_held_up(self) -> None:
        """Other services keep it from starting. If it is to stop anyway, there is no point in waiting."""
        if self.stop_requested and not self._calls:
            self.on_cancel(Cancel(self.id))

    def _end_attempt(self, message: Ended) -> None:
        launch, verdict = message.launch, message.verdict
        was_ready, dismissed, imposed = self._ready is not None, self._dismissed, self._imposed
        self._ready = self._imposed = None
        self._failing = self._withdrawing = self._dismissed = False
        if self.is_program and not (was_ready or dismissed):
            verdict = never_ready(
                launch, verdict, message.transcript, self.table.stage.settings.stderr_tail_bytes
            )
        elif self.is_program and not dismissed and verdict is None:
            verdict = left_unasked(launch)
        elif self.is_program and verdict is None:
            for warning in unclean_stops(self.name, message.value):
                self.table.waiters.warn(f"stop of {self.name}", warning)
        elif imposed is not None and verdict is not None and verdict.failures[0].kind is FailureKind.STOPPED:
            verdict = imposed
        super()._end_attempt(message._replace(verdict=verdict))
        cause = self._cause() if self.cancel_requested or verdict is None else verdict
        self._last_end = launch.attempt, cause
        while self._orphans:
            self._orphans.pop(0).share_fate(cause)
        if may_still_run(verdict):  # then nothing may ever be heard of its calls
            for launch_id in self._sent:
                self.table.stage.monitor.tell(Halt(launch_id, 0.0))

    def _may_retry(self) -> bool:
        is_wanted = not self.stop_requested or bool(self._calls)
        return is_wanted and super()._may_retry()

    def finish(self, trigger: Trigger, time: float | None = None) -> None:
        self.table.services.pop(self.id, None)
        super().finish(trigger, time)
        self._order.clear()
        for call in list(self._calls.values()):
            if call.is_queued and call.launch is None:
                call.fail_with_service(self._cause())

    def _cause(self) -> Verdict:
        """Return what a call fails with that it can no longer take."""
        if self.state is State.FAILED and self.verdict is not None:
            return self.verdict
        fate = "was canceled" if self.cancel_requested or self.state is State.CANCELED else "was stopped"
        return Verdict.of(Failure(FailureKind.DEPENDENCY, f'Its service "{self.name}" {fate}'))

    # Its calls

    def accept(self, call: CallActor) -> bool:
        """Take in a new call, or fail it and return False."""
        if self.stop_requested or self.state in TERMINAL:
            call.fail_with_service(self._cause())
            return False
        self._calls[call.job.id] = call
        return True

    def hold(self, call: CallActor) -> None:
        """Keep the place of a call with dependencies, which its caller's later ones must not take."""
        self._order.hold(call)

    def queue_call(self, call: CallActor) -> None:
        if self.state in TERMINAL:
            call.fail_with_service(self._cause())
            return
        self._order.add(call)
        self._advance()

    def forget(self, call: CallActor) -> None:
        """The call has ended."""
        if self._calls.pop(call.job.id, None) is not None:
            if self._order.held:
                self._order.release(call.caller)
            if call in self._orphans:
                self._orphans.remove(call)
            self._advance()

    def note_returned(self, launch: Launch, seconds: float | None) -> None:
        """An attempt of a call is over. The call must then end, be retried, or be put back."""
        del self._sent[launch.attempt]
        self._progressed = True
        if seconds is not None and len(launch.slots) == 1:
            typical = seconds if self._typical_seconds is None else self._typical_seconds
            self._typical_seconds = typical = typical + (seconds - typical) / DURATION_MEMORY
            self._window = self.spec.concurrency - 1 + window(typical, self.table.stage)

    def note_failed(self, call: CallActor, launch: Launch, verdict: Verdict) -> None:
        """A call has run and failed. If that may have left a world out of step, end the attempt.

        A message that one rank has sent and another never took would go to a later call, as a wrong value.
        """
        ready, failures = self._ready, verdict.failures
        if not self.is_a_world or len(launch.slots) == 1 or ready is None or ready.attempt != launch.service:
            return
        cause = failures[0]
        is_on_all = len(failures) == len(launch.slots) and len(set(map(cause_key, failures))) == 1
        if self._imposed or (is_on_all and cause.kind in (FailureKind.RAISED, FailureKind.SERIALIZATION)):
            return
        fate = "was canceled" if call.cancel_requested else f"failed on rank {cause.rank} ({cause})"
        reason = f'Its call "{call.name}" {fate}, which may have left its ranks out of step, so it was ended'
        self._imposed = Verdict.of(Failure(FailureKind.CRASHED, reason, cause.rank, cause.host))
        self._failing = True
        self.table.stage.monitor.tell(Halt(ready.attempt, None))

    def has_ended(self, launch: Launch) -> bool:
        """Whether the attempt to which a call was sent is known to be over."""
        assert launch.service is not None
        return self._last_end is not None and self._last_end[0] >= launch.service

    def found_gone(self, launch: Launch) -> Verdict | None:
        """A call has found the service's attempt gone. Return that attempt's verdict, if it is known."""
        if self._last_end is not None and self.has_ended(launch):
            return self._last_end[1]
        self._failing = True
        return None

    def await_verdict(self, call: CallActor) -> None:
        self._orphans.append(call)

    def put_back(self, calls: list[CallActor]) -> None:
        """Queue calls again that were sent and did not start, each in its old place."""
        if self.state in TERMINAL:
            for call in calls:
                call.fail_with_service(self._cause())
            return
        self._order.put_back(calls)
        self._advance()

    def on_review_calls(self, message: ReviewCalls) -> None:
        self._review_due = False
        ready = self._ready
        if ready is None or self._withdrawing or len(self._sent) <= self.spec.concurrency:
            return
        if self._progressed and len(self._sent) <= 2 * self._window:
            self._plan_review()
            return
        self._withdrawing = True
        self._typical_seconds = None
        self._window = self.spec.concurrency
        self.table.stage.monitor.tell(Withdraw(ready.slots[0].host, CallsOf(self.id, ready.attempt, 0)))

    def on_calls_returned(self, message: CallsReturned) -> None:
        calls = []
        for launch_id in message.launch_ids:
            call = self._sent.pop(launch_id)
            if call.came_back():
                calls.append(call)
        if self._ready is not None and self._ready.attempt == message.service:
            self._withdrawing = False
        self.put_back(calls)

    def _advance(self) -> None:
        """Send the calls for which there is room, or end the service if it is to stop and none is left."""
        queue, sent, ready = self._order.due, self._sent, self._ready
        if not queue or ready is None or self._failing or self._withdrawing or self.cancel_requested:
            if self.stop_requested and not self._calls:
                self._dismiss()
            return
        if sent and next(iter(sent.values())).sent_to != ready.attempt:
            return  # calls from before a restart may yet come back, and they go first
        table, concurrency = self.table, self.spec.concurrency
        while queue and len(sent) < self._window:
            call = queue[0]
            if len(sent) >= concurrency and call.size > table.stage.settings.send_ahead_bytes:
                break
            queue.popleft()
            if call.state not in TERMINAL:
                table.last_call_launch = launch_id = table.last_call_launch + 1
                call.launch = launch = make(
                    Launch, (launch_id, call.job, self._slots_of_calls, None, ready.attempt)
                )
                call.turn, call.sent_to = call.turn or launch_id, ready.attempt
                sent[launch_id] = call
                table.stage.monitor.tell(launch)
        if not self._review_due and len(sent) > concurrency:
            self._plan_review()
        if self.stop_requested and not self._calls:
            self._dismiss()

    def _plan_review(self) -> None:
        self._review_due, self._progressed = True, False
        stage = self.table.stage
        stage.after(stage.lookahead, stage.tasks, ReviewCalls(self.id))

    def _dismiss(self) -> None:
        if self._dismissed or self._imposed or self.cancel_requested or self.state in TERMINAL:
            return
        # A program need not be ready to be stopped, unless tasks are waiting for that.
        can_stop = self._ready is not None or (self.is_program and not self._dependents)
        if self.launch_id is not None and self.finished is None and can_stop:
            self._dismissed = True
            self.table.stage.monitor.tell(EndService(self.launch_id))
        elif self.job.id in self.table.live and self.job.plan.demand in self.table.held_up and not self.slots:
            self.note_held_up()
