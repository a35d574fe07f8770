"""The monitor: facts from the backend, deadlines, and the verdict on each attempt.

Backends report facts, never states, and may report them late, twice or out of order. The monitor gathers
them for each attempt, moves it through the phases of `statemachine/attempt.py`, and tells the task the
outcome exactly once.

Every request to the backend goes through here, even the reaper's. Only messages from one sender keep their
order, and a signal that overtook its launch would miss the process that it was meant for.
"""

import logging
from collections.abc import Sequence
from signal import SIGKILL

from callsheet._model import facts
from callsheet._model.diagnosis.blame import Deadline, Verdict
from callsheet._model.diagnosis.evidence import succeeded
from callsheet._model.facts import Exited, Problem
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.inside import MayYield
from callsheet._model.packing import text_of
from callsheet._model.requests import (
    Abandon,
    Answer,
    Dismiss,
    Inspect,
    Job,
    Launch,
    Ping,
    Signal,
    Withdraw,
    Workload,
    make,
)
from callsheet._model.serving import SERVICE_ENDED
from callsheet.actors import messages as m
from callsheet.actors.actor import Actor, Stage, expect
from callsheet.actors.messages import Ended, Released
from callsheet.actors.monitor.attempt import AttemptState
from callsheet.actors.monitor.departures import Departures
from callsheet.actors.monitor.liveness import SWEEPS_PER_TIMEOUT, Liveness
from callsheet.actors.monitor.readiness import Readiness
from callsheet.actors.observer import HostChange
from callsheet.statemachine.attempt import Event, Phase


class Monitor(Actor):
    """Follows each attempt from its launch to its end, and decides what it came to."""

    _warned_of_shortage = False

    def blame(self, job: Job, failures: Sequence[Failure]) -> Failure:
        """Hook: choose the root cause among the ranks' failures. The runtime's own choice comes first."""
        return failures[0]

    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        # Both are by launch id. A state is made only when there is more to an attempt than a clean exit.
        self._launches: dict[int, Launch] = {}
        self._states: dict[int, AttemptState] = {}
        self._liveness = Liveness((host.name for host in stage.hosts), stage.settings)
        self._departures = Departures()
        self._pinging = "ping" in stage.features
        self._sweep_due = False

    def _leftovers(self) -> list[object]:
        quarantined = {launch_id for launch_id, state in self._states.items() if state.unconfirmed}
        return list((self._launches.keys() | self._states.keys()) - quarantined)

    # Requests

    def on_launch(self, launch: Launch) -> None:
        closed = self._liveness.closed
        if launch.service is not None:
            # Once one rank of a service is dead, a call must not start on the others, only to die with them.
            if (service := self._states.get(launch.service)) is None or service.exits or service.is_preempted:
                verdict = Verdict.of(Failure(SERVICE_ENDED.kind, SERVICE_ENDED.message))
                self._stage.tasks.tell(Ended(launch.job.id, launch, None, verdict=verdict))
                return
        elif closed and any(slot.host in closed for slot in launch.slots):
            # It was placed before the news that the host was lost, or is leaving.
            self._stage.submitter.tell(facts.Withdrawn((launch.attempt,)))
            return
        self._launches[launch.attempt] = launch
        self._stage.backend.tell(launch)
        if not self._sweep_due:
            self._plan_sweep()

    def on_withdraw(self, message: Withdraw) -> None:
        if message.host in self._liveness.silence:
            self._stage.backend.tell(message)

    def on_workload(self, message: Workload) -> None:
        self._stage.backend.tell(message)

    def on_halt(self, message: m.Halt) -> None:
        if state := self._live(message.launch_id):
            state.move(Event.STOP)  # if it is being stopped already, the reaper hurries
            grace = self._stage.grace if message.grace is None else message.grace
            self._stage.reaper.tell(m.Stop(state.launch, grace))

    def on_end_service(self, message: m.EndService) -> None:
        if (state := self._live(message.launch_id)) is None:
            return
        if state.launch.program is None:
            self._stage.backend.tell(Dismiss(state.launch))
            self._set_timer(state, self.settings.stop_timeout, m.StopExpired(message.launch_id))
        elif state.move(Event.STOP):
            state.dismissed = True
            self._stage.reaper.tell(m.Stop(state.launch, self.settings.stop_timeout))

    def on_answer(self, message: Answer) -> None:
        if state := self._live(message.launch.attempt, message.rank):
            self._stage.backend.tell(message)
            if isinstance(message.answer, MayYield):
                state.held_back.discard(message.rank)
                self._note_sign_of_life(state)

    def on_signal(self, message: Signal) -> None:
        if state := self._live(message.attempt):
            if message.stopping:
                state.move(Event.SIGNAL)
            if state.dismissed and message.number == SIGKILL:  # it may not have saved its work
                state.deadline = self._late_stop("end after SIGTERM")
            self._stage.backend.tell(message)

    def on_forward(self, message: m.Forward) -> None:
        for state in self._states.values():
            if state.began is not None:
                self.on_signal(Signal(state.launch, message.number, stopping=False))

    def on_inspect(self, message: Inspect) -> None:
        if state := self._live(message.attempt):
            state.unanswered = set(state.live_ranks)
            self._stage.backend.tell(message)

    def on_survey(self, message: m.Survey) -> None:
        if (state := self._live(message.launch_id)) is None:
            self._stage.tasks.tell(m.StacksArrived(message.task, {}))
            return
        if state.unanswered is None:  # else the ranks are being asked already
            if not state.being_stopped:  # a stop keeps the stacks that it took, as evidence
                state.inspected = {}
            self.on_inspect(Inspect(state.launch))
        if not state.stacks_wanted:
            state.stacks_wanted = True
            self._set_timer(state, self.settings.stack_timeout, m.SurveyExpired(message.launch_id))

    # Facts

    def on_started(self, fact: facts.Started) -> None:
        self._running(fact.attempt, fact.rank)

    def on_output(self, fact: facts.Output) -> None:
        if state := self._running(fact.attempt, fact.rank):  # output may overtake its start
            state.has_output = True
            self._stage.collector.tell(m.Collect(state.launch, fact.rank, fact.stream, fact.data))
            if state.readiness is not None:
                state.readiness.note_output(fact)
                self._report_if_ready(state, state.readiness)
            self._note_sign_of_life(state)

    def on_progressed(self, fact: facts.Progressed) -> None:
        if state := self._live(fact.attempt):
            self._note_sign_of_life(state)

    def on_inspected(self, fact: facts.Inspected) -> None:
        if state := self._live(fact.attempt, fact.rank):
            # After our signal a stack shows only our own doing, so an earlier one is better evidence.
            if state.phase is not Phase.SIGNALLED or fact.rank not in state.inspected:
                state.inspected[fact.rank] = fact
            self._note_answer(state, fact.rank)

    def on_ready(self, fact: facts.Ready) -> None:
        if (state := self._running(fact.attempt, fact.rank)) and state.readiness is not None:
            state.readiness.note_rank(fact)
            self._report_if_ready(state, state.readiness)

    def on_yielded(self, fact: facts.Yielded) -> None:
        if state := self._running(fact.attempt, fact.rank):
            self._stage.tasks.tell(m.ItemArrived(state.launch.job.id, state.launch, fact))
            self._note_sign_of_life(state)
            if fact.waits:
                state.held_back.add(fact.rank)

    def on_requested(self, fact: facts.Requested) -> None:
        if state := self._running(fact.attempt, fact.rank):
            self._stage.tasks.tell(
                m.RequestArrived(state.launch.job.id, state.launch, fact.rank, fact.request)
            )

    def on_calls_withdrawn(self, fact: facts.CallsWithdrawn) -> None:
        returned = self._forget_withdrawn(fact.attempts)
        self._stage.tasks.tell(m.CallsReturned(fact.task, fact.service, returned))

    def on_exited(self, fact: Exited) -> None:
        launch_id = fact.attempt
        launch = self._launches.get(launch_id)
        if launch is None:
            return
        job = launch.job
        plan = job.plan
        one_call = plan.options.ranks is None and plan.program is None and fact.rank == 0
        if one_call and launch_id not in self._states and succeeded(fact):
            # The short path, which most tasks take: a function returned, and nothing else happened.
            del self._launches[launch_id]
            stage, seconds = self._stage, fact.seconds
            stage.tasks.tell(make(Ended, (job.id, launch, seconds, fact.value, None, None, fact.usage)))
            if launch.core_queue is not None:
                stage.submitter.tell(make(Released, (launch_id, seconds)))
            elif launch.service is None:
                self._report_release(launch, seconds)
        elif (state := self._states.get(launch_id)) and fact.rank in state.unconfirmed:
            self._confirm(state, fact.rank)
        elif state := self._live(launch_id, fact.rank):
            if fact.stopped is None:  # the backend does not know whether our signal ended it
                fact = fact._replace(stopped=state.phase is Phase.SIGNALLED)
            self._note_exit(state, fact)

    def on_launch_failed(self, fact: facts.LaunchFailed) -> None:
        if given_up := self._states.get(fact.attempt):  # what never started cannot still be running
            for rank in given_up.unconfirmed - given_up.started:
                if fact.rank in (None, rank):
                    self._confirm(given_up, rank)
        if (state := self._live(fact.attempt, fact.rank)) is None:
            return
        problem = _problem(FailureKind.LAUNCH, "It could not be started", fact.error)
        unstarted = [rank for rank in state.live_ranks if rank not in state.started]
        for rank in unstarted if fact.rank is None else [fact.rank]:
            self._note_exit(state, Exited(fact.attempt, rank, None, problem=problem, started=False))

    def on_lost(self, fact: facts.Lost) -> None:
        if state := self._live(fact.attempt):
            self._give_up(state, _problem(FailureKind.LOST, "The backend failed, not the task", fact.error))

    def on_backend_broke(self, message: m.BackendBroke) -> None:
        for launch_id in list(self._launches):
            self.on_lost(facts.Lost(launch_id, message.error))

    def on_withdrawn(self, fact: facts.Withdrawn) -> None:
        returned = self._forget_withdrawn(fact.attempts)
        self._stage.submitter.tell(facts.Withdrawn(returned, fact.core_queue))

    def _forget_withdrawn(self, launch_ids: tuple[int, ...]) -> tuple[int, ...]:
        """Return those of the launches that may be made again."""
        returned = []
        for launch_id in launch_ids:
            state = self._states.get(launch_id)
            if state is not None and state.unconfirmed:  # it was given up, and now it is sure not to run
                for rank in list(state.unconfirmed):
                    self._confirm(state, rank)
            elif launch_id in self._launches and (state is None or self._withdraw(state)):
                del self._launches[launch_id]
                returned.append(launch_id)
                if self._departures.reasons:
                    self._note_departed(launch_id)
        return tuple(returned)

    def on_alive(self, fact: facts.Alive) -> None:
        self._liveness.heard(fact.host)

    def on_shortage(self, fact: facts.Shortage) -> None:
        if not self._warned_of_shortage:
            self._warned_of_shortage = True
            logging.getLogger("callsheet").warning(
                "Tasks wait although cores are free, since host %s is short of %s.", fact.host, fact.lacking
            )

    def on_host_lost(self, fact: facts.HostLost) -> None:
        was_up, has_left = fact.host in self._liveness.silence, fact.host in self._liveness.closed
        lost = known_fate = Problem(FailureKind.LOST, f"Host {fact.host} was lost: {fact.reason}")
        if (reason := self._departures.end(fact.host)) is not None:
            fact = facts.HostLost(fact.host, reason)
            known_fate = Problem(FailureKind.PREEMPTED, _preemption(fact.host, reason).message)
        if not self._liveness.lose(fact.host, fact.returning):
            return
        self._stage.submitter.tell(fact)
        if was_up:
            self._stage.backend.tell(Abandon(fact.host))
            if not has_left:
                self._note_host(fact.host, HostChange.LOST, fact.reason)
        for launch in list(self._launches.values()):
            for rank in [slot.rank for slot in launch.slots if slot.host == fact.host]:
                if (state := self._states.get(launch.attempt)) and rank in state.unconfirmed:
                    self._confirm(state, rank)  # the host is out of use as a whole
                elif state := self._live(launch.attempt, rank):
                    self._lose_rank(state, rank, known_fate if rank in state.started else lost)
        self._plan_sweep()

    def on_host_up(self, fact: facts.HostUp) -> None:
        if self._liveness.regain(fact.host):
            self._stage.submitter.tell(fact)
            self._note_host(fact.host, HostChange.JOINED)

    def on_host_joined(self, fact: facts.HostJoined) -> None:
        self._liveness.add(fact.host.name)
        self._stage.submitter.tell(fact)
        self._note_host(fact.host.name, HostChange.JOINED)

    def on_host_leaving(self, fact: facts.HostLeaving) -> None:
        host, reason = fact
        if host in self._liveness.closed:
            return
        self._liveness.closed.add(host)
        self._stage.submitter.tell(facts.HostLost(host, reason, returning=True))  # until it is gone
        self._note_host(host, HostChange.LEFT, reason)
        there = set()
        # Newest first, so that none moves up into a place that an older one has just left.
        for launch in reversed(self._launches.values()):
            ranks = [slot.rank for slot in launch.slots if slot.host == host]
            if ranks and (state := self._live(launch.attempt)) and not state.exits.keys() >= set(ranks):
                there.add(launch.attempt)
                if launch.service is None:  # a call shares the fate of its service
                    self._stop(state, _preemption(host, reason))
        self._departures.begin(host, reason, there)
        self._complete_departures()

    def on_host_ends(self, fact: facts.HostEnds | facts.HostsExpected | facts.Unplaceable) -> None:
        self._stage.submitter.tell(fact)

    on_hosts_expected = on_unplaceable = on_host_ends

    def _note_departed(self, launch_id: int) -> None:
        self._departures.note_over(launch_id)
        self._complete_departures()

    def _complete_departures(self) -> None:
        for loss in self._departures.complete():
            self.on_host_lost(loss)

    def _note_host(self, host: str, change: HostChange, reason: str = "") -> None:
        observers = self._stage.observers
        observers.call(observers.on_host_changed, host, change, reason)

    # Deadlines

    def on_timeout_expired(self, message: m.TimeoutExpired) -> None:
        if state := self._live(message.launch_id):
            reason = f"Timed out after {state.launch.job.options.timeout:g} s"
            self._stop(state, Deadline(FailureKind.TIMEOUT, reason))

    def on_stall_expired(self, message: m.StallExpired) -> None:
        state = self._live(message.launch_id)
        if state and state.signs_of_life == message.signs_of_life and not state.held_back:
            reason = f"Stalled: no output or heartbeat for {state.launch.job.options.stall_timeout:g} s"
            self._stop(state, Deadline(FailureKind.STALLED, reason))

    def on_ready_expired(self, message: m.ReadyExpired) -> None:
        if (state := self._live(message.launch_id)) and state.readiness is not None:
            missing = state.readiness.missing(is_program=state.launch.program is not None)
            reason = f"Not ready within {self._start_timeout(state.launch):g} s: {missing}"
            self._stop(state, Deadline(FailureKind.TIMEOUT, reason))

    def on_stop_expired(self, message: m.StopExpired) -> None:
        if state := self._live(message.launch_id):
            self._stop(state, self._late_stop("close"))

    def _late_stop(self, verb: str) -> Deadline:
        reason = f"It did not {verb} within {self.settings.stop_timeout:g} s (Settings.stop_timeout)"
        return Deadline(FailureKind.TIMEOUT, reason)

    def on_survey_expired(self, message: m.SurveyExpired) -> None:
        if state := self._live(message.launch_id):
            if not state.being_stopped:  # the reaper may still be waiting for the same answers
                state.unanswered = None
            self._answer_survey(state)

    def on_kill_unconfirmed(self, message: m.KillUnconfirmed) -> None:
        if (state := self._states.get(message.launch_id)) is None or state.kill_overdue:
            return
        state.kill_overdue = True
        if not state.over:
            limit = self.settings.kill_timeout
            reason = f"SIGKILL was not confirmed within {limit:g} s; it may still be running"
            if state.launch.service is not None:
                self._give_up_service(state.launch.service, state, reason)
            self._give_up(state, Problem(FailureKind.LOST, reason))
        elif state.unconfirmed:
            self._quarantine(state.launch)

    def on_sweep(self, message: m.Sweep) -> None:
        self._sweep_due = False
        # Hosts are watched only while something runs, so that an idle runtime does no work at all.
        busy = len(self._launches) > sum(state.over for state in self._states.values())
        for loss in self._liveness.sweep(self._sweep_period(), self._pinging and busy):
            # If it was leaving, what ran there is now not known to have ended.
            self._departures.end(loss.host)
            self.on_host_lost(loss)
        if self._pinging and busy:
            for host in self._liveness.silence:
                self._stage.backend.tell(Ping(host))
        if not self._stage.lookahead:  # in a core queue, a launch may rightly wait
            self._lose_unstarted()
        if busy or self._liveness.returning:
            self._plan_sweep()

    # The outcome

    def on_sealed(self, message: m.Sealed) -> None:
        state, transcript = self._states[message.launch_id], message.transcript
        launch, value = state.launch, None
        verdict = state.verdict(transcript, message.hints, self.settings.stderr_tail_bytes)
        if verdict is None:
            value = state.value(transcript)
        else:
            verdict = verdict._replace(failures=self._cause_first(launch.job, verdict.failures))
        seconds = state.seconds(self._stage.now())
        self._stage.tasks.tell(
            Ended(launch.job.id, launch, seconds, value, verdict, transcript, state.usage())
        )
        if state.unconfirmed:
            state.move(Event.REPORT_LOST)
        else:
            self._release(state)

    def _cause_first(self, job: Job, failures: tuple[Failure, ...]) -> tuple[Failure, ...]:
        try:
            cause = expect(self.blame(job, failures), Failure)
        except Exception as error:
            self._hook_failed("blame", error, "the runtime's own choice stands")
            return failures
        return cause, *(failure for failure in failures if failure.rank != cause.rank)

    # Moving an attempt on

    def _live(self, launch_id: int, rank: int | None = None) -> AttemptState | None:
        """Return the state of an attempt, unless it is over or the given rank of it has exited."""
        state = self._states.get(launch_id)
        if state is None and launch_id in self._launches:
            state = self._states[launch_id] = AttemptState(self._launches[launch_id])
        if state is None or state.over:
            return None
        if rank is not None and rank not in range(size := len(state.launch.slots)):
            # What it meant to say, perhaps the exit itself, will never be heard.
            error = f"it reported on rank {rank} of a task with ranks 0 to {size - 1}"
            self.on_lost(facts.Lost(launch_id, error))
            return None
        return None if rank in state.exits else state

    def _running(self, launch_id: int, rank: int) -> AttemptState | None:
        """Like `_live`, for a fact that only a rank which has started can give."""
        if state := self._live(launch_id, rank):
            state.started.add(rank)
            self._begin(state)
        return state

    def _begin(self, state: AttemptState) -> None:
        if state.began is None:
            state.began = self._stage.now()
            state.move(Event.START)  # one that is being stopped stays so, though its task is now RUNNING
            self._stage.tasks.tell(m.Began(state.launch.job.id, state.launch))
            if timeout := state.launch.job.options.timeout:
                self._set_timer(state, timeout, m.TimeoutExpired(state.launch.attempt))
            if spec := state.launch.job.plan.service:
                state.readiness = Readiness(spec, len(state.launch.slots), self.settings.line_bytes)
                if limit := self._start_timeout(state.launch):
                    self._set_timer(state, limit, m.ReadyExpired(state.launch.attempt))
            self._note_sign_of_life(state)

    def _start_timeout(self, launch: Launch) -> float:
        """Return 0 for no limit. An object has none by default, since loading a model may take any time."""
        assert launch.job.plan.service is not None
        default = 0.0 if launch.program is None else self.settings.start_timeout
        return launch.job.plan.service.start_timeout or default

    def _report_if_ready(self, state: AttemptState, readiness: Readiness) -> None:
        if readiness.reached and not state.being_stopped:
            state.readiness = None
            if timer := state.timers.pop(m.ReadyExpired, None):
                timer.cancel()
            ready = m.BecameReady(state.launch.job.id, state.launch, readiness.address)
            # Whoever waits for the line that says so may read it next, so it must have been collected.
            (self._stage.collector if readiness.goes_by_output else self._stage.tasks).tell(ready)

    def on_became_ready(self, message: m.BecameReady) -> None:
        if (state := self._live(message.launch.attempt)) and not state.being_stopped:
            self._stage.tasks.tell(message)

    def _note_exit(self, state: AttemptState, exited: Exited) -> None:
        state.exits[exited.rank] = exited
        self._note_answer(state, exited.rank)
        if state.every_rank_exited:
            if state.is_preempted and state.never_started:  # it has lost nothing, and can run elsewhere
                state.exits.clear()
                self.on_withdrawn(facts.Withdrawn((state.launch.attempt,)))
            else:
                self._seal(state)
            return
        if exited.started:
            self._begin(state)
        if not succeeded(exited):  # the other ranks would wait for it for ever
            self._stop(state, None)

    def _seal(self, state: AttemptState) -> None:
        launch_id = state.launch.attempt
        self._answer_survey(state)
        state.cancel_timers()
        if state.being_stopped:
            self._stage.reaper.tell(m.Gone(launch_id))
        state.move(Event.LAST_EXIT)
        if state.unconfirmed and state.kill_overdue:
            self._quarantine(state.launch)
        elif state.unconfirmed:  # the kill gets its time before tasks that need its cores are failed
            self._set_timer(state, self.settings.kill_timeout, m.KillUnconfirmed(launch_id))
        if state.has_output:
            self._stage.collector.tell(m.Seal(launch_id, wants_hints=not state.every_rank_succeeded))
        else:
            self.on_sealed(m.Sealed(launch_id, None, {}))

    def _stop(self, state: AttemptState, deadline: Deadline | None) -> None:
        """Stop an attempt for a deadline or, without one, because a rank failed. The first reason stands."""
        if state.move(Event.STOP):
            state.deadline = deadline
            state.inspected = {}  # stacks from an earlier survey say nothing about this moment
            inspect = "stacks" in self._stage.features and not state.is_preempted
            self._stage.reaper.tell(m.Stop(state.launch, self._stage.grace, inspect, linger=deadline is None))

    def _withdraw(self, state: AttemptState) -> bool:
        """Forget an attempt that the backend gave back. Refuse if any of it ran, or it would run twice."""
        reaper_has_it = state.being_stopped
        if not (state.untouched and state.move(Event.WITHDRAW)):
            return False
        del self._states[state.launch.attempt]
        if reaper_has_it:
            self._stage.reaper.tell(m.Gone(state.launch.attempt))
        return True

    def _give_up(self, state: AttemptState, problem: Problem, ranks: list[int] | None = None) -> None:
        """End an attempt for its task without word of its death. Its cores stay booked until that comes."""
        self._stage.backend.tell(Signal(state.launch, SIGKILL))
        ranks = state.live_ranks if ranks is None else ranks
        state.unconfirmed.update(ranks)
        for rank in ranks:
            self._lose_rank(state, rank, problem)

    def _give_up_service(self, launch_id: int, call: AttemptState, reason: str) -> None:
        """To kill a call is to kill its service. One that outlives that neither serves nor ends."""
        service = self._live(launch_id)
        if service and (ranks := [rank for rank in call.live_ranks if rank not in service.exits]):
            lead = f'Its call "{call.launch.job.name}" did not end when it was interrupted'
            self._give_up(service, Problem(FailureKind.LOST, f"{lead}, and then {reason}"), ranks)

    def _lose_rank(self, state: AttemptState, rank: int, problem: Problem) -> None:
        started = rank in state.started
        self._note_exit(state, Exited(state.launch.attempt, rank, None, problem=problem, started=started))

    def _lose_unstarted(self) -> None:
        reason = f"The backend did not start it within {self.settings.start_timeout:g} s"
        for launch_id in list(self._launches):
            if (state := self._live(launch_id)) and not state.started.issuperset(state.live_ranks):
                state.sweeps += 1
                # The first sweep may have come just after the launch, so it counts for no time.
                if (state.sweeps - 1) * self._sweep_period() >= self.settings.start_timeout:
                    self._give_up(state, Problem(FailureKind.LOST, reason))

    def _confirm(self, state: AttemptState, rank: int) -> None:
        """Note that a rank which was given up is really gone."""
        state.unconfirmed.remove(rank)
        if state.phase is Phase.UNCONFIRMED and not state.unconfirmed:
            self._release(state)

    def _release(self, state: AttemptState) -> None:
        state.move(Event.RELEASE)
        launch_id = state.launch.attempt
        del self._launches[launch_id], self._states[launch_id]
        state.cancel_timers()
        if state.launch.service is None:  # a call has booked nothing
            self._report_release(state.launch, state.seconds(self._stage.now()) or 0.0)
        if self._departures.reasons:
            self._note_departed(launch_id)

    def _report_release(self, launch: Launch, seconds: float) -> None:
        if launch.job.lineage is None:
            self._stage.submitter.tell(Released(launch.attempt, seconds))
        else:
            self._stage.tasks.tell(m.ReleasedChild(launch.attempt))

    def _quarantine(self, launch: Launch) -> None:
        if launch.service is None:
            self._stage.submitter.tell(m.Quarantined(launch.attempt))

    def _job_of(self, launch_id: int) -> Job | None:
        launch = self._launches.get(launch_id)
        return None if launch is None else launch.job

    # Stacks and timers

    def _note_sign_of_life(self, state: AttemptState) -> None:
        if state.began is not None and (limit := state.launch.job.options.stall_timeout):
            state.signs_of_life += 1
            self._set_timer(state, limit, m.StallExpired(state.launch.attempt, state.signs_of_life))

    def _note_answer(self, state: AttemptState, rank: int) -> None:
        """Note that a rank has said where it is, or has exited and never will."""
        if state.unanswered is None:
            return
        state.unanswered.discard(rank)
        if not state.unanswered:
            state.unanswered = None
            self._answer_survey(state)
            if state.being_stopped:
                self._stage.reaper.tell(m.Answered(state.launch.attempt))

    def _answer_survey(self, state: AttemptState) -> None:
        if state.stacks_wanted:
            state.stacks_wanted = False
            self._stage.tasks.tell(m.StacksArrived(state.launch.job.id, state.live_stacks()))

    def _set_timer(self, state: AttemptState, seconds: float, message: object) -> None:
        if earlier := state.timers.get(type(message)):
            earlier.cancel()
        state.timers[type(message)] = self._stage.after(seconds, self._stage.monitor, message)

    def _sweep_period(self) -> float:
        timeout = self.settings.host_timeout if self._pinging else self.settings.start_timeout
        return timeout / SWEEPS_PER_TIMEOUT

    def _plan_sweep(self) -> None:
        if not self._sweep_due:
            self._sweep_due = True
            self._stage.after(self._sweep_period(), self._stage.monitor, m.Sweep())


def _preemption(host: str, reason: str) -> Deadline:
    return Deadline(FailureKind.PREEMPTED, f"Host {host} was taken away: {reason}", host)


def _problem(kind: FailureKind, lead: str, error: BaseException | str) -> Problem:
    if isinstance(error, str):
        return Problem(kind, f"{lead}: {error}")
    return Problem(kind, lead, text_of(error))
