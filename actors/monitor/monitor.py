"""The monitor: facts from the backend, deadlines, and the verdict on each attempt."""

from collections.abc import Sequence
from signal import SIGKILL

from callsheet._model import facts
from callsheet._model.diagnosis.blame import Deadline
from callsheet._model.diagnosis.evidence import succeeded
from callsheet._model.facts import Exited, Problem
from callsheet._model.failures import Failure, FailureKind
from callsheet._model.packing import text_of
from callsheet._model.requests import Abandon, Inspect, Job, Launch, Ping, Signal, Withdraw, make
from callsheet.actors import messages as m
from callsheet.actors.actor import Actor, Stage, expect
from callsheet.actors.messages import Ended, Released
from callsheet.actors.monitor.attempt import AttemptState
from callsheet.actors.monitor.liveness import SWEEPS_PER_TIMEOUT, Liveness


class Monitor(Actor):
    """Follows each attempt from its launch to its end. A fact that is late, repeated or about an
    unknown attempt changes nothing. All requests reach the backend from here, and so in order."""

    def blame(self, job: Job, failures: Sequence[Failure]) -> Failure:
        """Hook: choose the root cause among the ranks' failures. The runtime's own choice comes first."""
        return failures[0]

    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        self._launches: dict[int, Launch] = {}
        self._watches: dict[int, AttemptState] = {}  # made only when there is more to it than a clean exit
        self._liveness = Liveness((host.name for host in stage.hosts), stage.settings)
        self._pinging = "ping" in stage.features
        self._sweep_due = False

    def _leftovers(self) -> list[object]:
        quarantined = {attempt for attempt, watch in self._watches.items() if watch.unconfirmed}
        return list((self._launches.keys() | self._watches.keys()) - quarantined)

    # Requests

    def on_launch(self, launch: Launch) -> None:
        hosts = self._liveness
        if (hosts.returning or hosts.gone) and any(slot.host not in hosts.silence for slot in launch.slots):
            self._stage.submitter.tell(facts.Withdrawn((launch.attempt,)))
            return
        self._launches[launch.attempt] = launch
        self._stage.backend.tell(launch)
        if not self._sweep_due:
            self._plan_sweep()

    def on_withdraw(self, message: Withdraw) -> None:
        if message.host in self._liveness.silence:
            self._stage.backend.tell(message)

    def on_halt(self, message: m.Halt) -> None:
        if watch := self._live(message.attempt):
            watch.stopping = True
            grace = self._stage.grace if message.grace is None else message.grace
            self._stage.reaper.tell(m.Stop(watch.launch, grace))

    def on_signal(self, message: Signal) -> None:
        if watch := self._live(message.attempt):
            watch.signalled |= message.stopping
            self._stage.backend.tell(message)

    def on_forward(self, message: m.Forward) -> None:
        for watch in self._watches.values():
            if watch.began is not None:
                self.on_signal(Signal(watch.launch, message.number, stopping=False))

    def on_inspect(self, message: Inspect) -> None:
        if watch := self._live(message.attempt):
            watch.unanswered = set(watch.live_ranks)
            self._stage.backend.tell(message)

    def on_survey(self, message: m.Survey) -> None:
        if (watch := self._live(message.attempt)) is None:
            message.reply({})
            return
        watch.surveys.append(message.reply)
        if watch.unanswered is None:
            watch.inspected = watch.inspected if watch.stopping else {}
            self.on_inspect(Inspect(watch.launch))
        if len(watch.surveys) == 1:
            self._set_timer(watch, self.settings.stack_timeout, m.SurveyExpired(message.attempt))

    # Facts

    def on_started(self, fact: facts.Started) -> None:
        if watch := self._live(fact.attempt, fact.rank):
            watch.started.add(fact.rank)
            self._begin(watch)

    def on_output(self, fact: facts.Output) -> None:
        if watch := self._live(fact.attempt, fact.rank):
            watch.has_output = True
            watch.started.add(fact.rank)  # output that overtakes its start implies the start
            self._begin(watch)
            self._stage.collector.tell(m.Collect(watch.launch, fact.rank, fact.stream, fact.data))
            self._note_sign_of_life(watch)

    def on_progressed(self, fact: facts.Progressed) -> None:
        if watch := self._live(fact.attempt):
            self._note_sign_of_life(watch)

    def on_inspected(self, fact: facts.Inspected) -> None:
        if watch := self._live(fact.attempt, fact.rank):
            if not watch.signalled or fact.rank not in watch.inspected:  # later it shows only our doing
                watch.inspected[fact.rank] = fact
            self._note_answer(watch, fact.rank)

    def on_exited(self, fact: Exited) -> None:
        attempt = fact.attempt
        launch = self._launches.get(attempt)
        if launch is None:
            return
        job = launch.job
        plan = job.plan
        one_call = plan.options.ranks is None and plan.program is None and fact.rank == 0
        if one_call and attempt not in self._watches and succeeded(fact):
            del self._launches[attempt]
            stage, seconds = self._stage, fact.seconds
            stage.submitter.tell(make(Released, (attempt, seconds)))
            stage.tasks.tell(make(Ended, (job.id, launch, seconds, fact.value, None, None, fact.usage)))
        elif (watch := self._watches.get(attempt)) and fact.rank in watch.unconfirmed:
            self._confirm(watch, fact.rank)
        elif watch := self._live(attempt, fact.rank):
            self._record(watch, fact._replace(stopped=watch.signalled) if fact.stopped is None else fact)

    def on_launch_failed(self, fact: facts.LaunchFailed) -> None:
        if given_up := self._watches.get(fact.attempt):  # what never started cannot still be running
            for rank in given_up.unconfirmed - given_up.started:
                if fact.rank in (None, rank):
                    self._confirm(given_up, rank)
        if (watch := self._live(fact.attempt, fact.rank)) is None:
            return
        problem = _problem(FailureKind.LAUNCH, "It could not be started", fact.error)
        unstarted = [rank for rank in watch.live_ranks if rank not in watch.started]
        for rank in unstarted if fact.rank is None else [fact.rank]:
            self._record(watch, Exited(fact.attempt, rank, None, problem=problem, started=False))

    def on_lost(self, fact: facts.Lost) -> None:
        if watch := self._live(fact.attempt):
            self._give_up(watch, _problem(FailureKind.LOST, "The backend failed, not the task", fact.error))

    def on_backend_broke(self, message: m.BackendBroke) -> None:
        for attempt in list(self._launches):
            self.on_lost(facts.Lost(attempt, message.error))

    def on_withdrawn(self, fact: facts.Withdrawn) -> None:
        returned = []
        for attempt in fact.attempts:
            watch = self._watches.get(attempt)
            if watch is not None and watch.unconfirmed:
                for rank in list(watch.unconfirmed):
                    self._confirm(watch, rank)
            elif attempt in self._launches and not (
                watch and (watch.started or watch.exits or watch.has_output)
            ):
                del self._launches[attempt]
                returned.append(attempt)
                if self._watches.pop(attempt, None) and watch and watch.stopping:
                    self._stage.reaper.tell(m.Gone(attempt))
        self._stage.submitter.tell(facts.Withdrawn(tuple(returned), fact.core_queue))

    def on_alive(self, fact: facts.Alive) -> None:
        self._liveness.heard(fact.host)

    def on_host_lost(self, fact: facts.HostLost) -> None:
        was_up = fact.host in self._liveness.silence
        if not self._liveness.lose(fact.host, fact.returning):
            return
        self._stage.submitter.tell(fact)
        if was_up:
            self._stage.backend.tell(Abandon(fact.host))
        problem = Problem(FailureKind.LOST, f"Host {fact.host} was lost: {fact.reason}")
        for launch in list(self._launches.values()):
            for rank in [slot.rank for slot in launch.slots if slot.host == fact.host]:
                if (watch := self._watches.get(launch.attempt)) and rank in watch.unconfirmed:
                    self._confirm(watch, rank)  # the host is out of use as a whole
                elif watch := self._live(launch.attempt, rank):
                    self._lose_rank(watch, rank, problem)
        self._plan_sweep()

    def on_host_up(self, fact: facts.HostUp) -> None:
        if self._liveness.regain(fact.host):
            self._stage.submitter.tell(fact)

    # Deadlines

    def on_timeout_expired(self, message: m.TimeoutExpired) -> None:
        if watch := self._live(message.attempt):
            reason = f"Timed out after {watch.launch.job.options.timeout:g} s"
            self._stop(watch, Deadline(FailureKind.TIMEOUT, reason))

    def on_stall_expired(self, message: m.StallExpired) -> None:
        if (watch := self._live(message.attempt)) and watch.signs_of_life == message.signs_of_life:
            reason = f"Stalled: no output or heartbeat for {watch.launch.job.options.stall_timeout:g} s"
            self._stop(watch, Deadline(FailureKind.STALLED, reason))

    def on_survey_expired(self, message: m.SurveyExpired) -> None:
        if watch := self._live(message.attempt):
            watch.unanswered = watch.unanswered if watch.stopping else None
            watch.answer_surveys()

    def on_kill_unconfirmed(self, message: m.KillUnconfirmed) -> None:
        if (watch := self._watches.get(message.attempt)) is None or watch.kill_overdue:
            return
        watch.kill_overdue = True
        if not watch.over:
            limit = self.settings.kill_timeout
            reason = f"SIGKILL was not confirmed within {limit:g} s; it may still be running"
            self._give_up(watch, Problem(FailureKind.LOST, reason))
        elif watch.unconfirmed:
            self._stage.submitter.tell(m.Quarantined(message.attempt))

    def on_sweep(self, message: m.Sweep) -> None:
        self._sweep_due = False
        busy = len(self._launches) > sum(watch.over for watch in self._watches.values())
        for loss in self._liveness.sweep(self._sweep_period(), self._pinging and busy):
            self.on_host_lost(loss)
        if self._pinging:
            for host in self._liveness.silence if busy else ():
                self._stage.backend.tell(Ping(host))
        if not self._stage.lookahead:  # in a core queue, a launch may rightly wait
            self._lose_unstarted()
        if busy or self._liveness.returning:
            self._plan_sweep()

    def on_sealed(self, message: m.Sealed) -> None:
        watch, transcript = self._watches[message.attempt], message.transcript
        launch, value = watch.launch, None
        verdict = watch.verdict(transcript, message.hints, self.settings.stderr_tail_bytes)
        if verdict is None:
            value = watch.value(transcript)
        else:
            verdict = verdict._replace(failures=self._cause_first(launch.job, verdict.failures))
        seconds = watch.seconds(self._stage.now())
        self._stage.tasks.tell(
            Ended(launch.job.id, launch, seconds, value, verdict, transcript, watch.usage())
        )
        watch.reported = True
        self._release(watch)

    def _cause_first(self, job: Job, failures: tuple[Failure, ...]) -> tuple[Failure, ...]:
        try:
            cause = expect(self.blame(job, failures), Failure)
        except Exception as error:
            self._hook_failed("blame", error, "the runtime's own choice stands")
            return failures
        return cause, *(failure for failure in failures if failure.rank != cause.rank)

    def _live(self, attempt: int, rank: int | None = None) -> AttemptState | None:
        """Return the watch on an attempt, if it, and the given rank of it, has not ended."""
        watch = self._watches.get(attempt)
        if watch is None and attempt in self._launches:
            watch = self._watches[attempt] = AttemptState(self._launches[attempt])
        if watch is None or watch.over:
            return None
        if rank is not None and rank not in range(size := len(watch.launch.slots)):
            # What it meant to say, perhaps the exit itself, will never be heard.
            self.on_lost(
                facts.Lost(attempt, f"it reported on rank {rank} of a task with ranks 0 to {size - 1}")
            )
            return None
        return None if rank in watch.exits else watch

    def _begin(self, watch: AttemptState) -> None:
        if watch.began is None:
            watch.began = self._stage.now()
            self._stage.tasks.tell(m.Began(watch.launch.job.id, watch.launch))
            if timeout := watch.launch.job.options.timeout:
                self._set_timer(watch, timeout, m.TimeoutExpired(watch.launch.attempt))
            self._note_sign_of_life(watch)

    def _record(self, watch: AttemptState, exited: Exited) -> None:
        watch.exits[exited.rank] = exited
        self._note_answer(watch, exited.rank)
        if not watch.over:
            if exited.started:
                self._begin(watch)
            if not succeeded(exited):
                self._stop(watch, None)
            return
        watch.answer_surveys()
        watch.cancel_timers()
        if watch.stopping:
            self._stage.reaper.tell(m.Gone(exited.attempt))
        if watch.unconfirmed and watch.kill_overdue:
            self._stage.submitter.tell(m.Quarantined(exited.attempt))
        elif watch.unconfirmed:  # the kill gets its time before tasks that need its cores are failed
            self._set_timer(watch, self.settings.kill_timeout, m.KillUnconfirmed(exited.attempt))
        if watch.has_output:
            self._stage.collector.tell(m.Seal(exited.attempt))
        else:
            self.on_sealed(m.Sealed(exited.attempt, None, {}))

    def _stop(self, watch: AttemptState, deadline: Deadline | None) -> None:
        if not watch.stopping:
            watch.stopping, watch.deadline, watch.inspected = True, deadline, {}
            inspect = "stacks" in self._stage.features
            self._stage.reaper.tell(m.Stop(watch.launch, self._stage.grace, inspect, linger=deadline is None))

    def _give_up(self, watch: AttemptState, problem: Problem) -> None:
        self._stage.backend.tell(Signal(watch.launch, SIGKILL))
        watch.unconfirmed.update(watch.live_ranks)
        for rank in watch.live_ranks:
            self._lose_rank(watch, rank, problem)

    def _lose_rank(self, watch: AttemptState, rank: int, problem: Problem) -> None:
        self._record(
            watch, Exited(watch.launch.attempt, rank, None, problem=problem, started=rank in watch.started)
        )

    def _lose_unstarted(self) -> None:
        reason = f"The backend did not start it within {self.settings.start_timeout:g} s"
        for attempt in list(self._launches):
            if (watch := self._live(attempt)) and not watch.started.issuperset(watch.live_ranks):
                watch.sweeps += 1
                if (watch.sweeps - 1) * self._sweep_period() >= self.settings.start_timeout:
                    self._give_up(watch, Problem(FailureKind.LOST, reason))

    def _confirm(self, watch: AttemptState, rank: int) -> None:
        watch.unconfirmed.remove(rank)
        self._release(watch)

    def _release(self, watch: AttemptState) -> None:
        if watch.reported and not watch.unconfirmed:
            attempt = watch.launch.attempt
            del self._launches[attempt], self._watches[attempt]
            watch.cancel_timers()
            self._stage.submitter.tell(Released(attempt, watch.seconds(self._stage.now()) or 0.0))

    def _note_sign_of_life(self, watch: AttemptState) -> None:
        if watch.began is not None and (limit := watch.launch.job.options.stall_timeout):
            watch.signs_of_life += 1
            self._set_timer(watch, limit, m.StallExpired(watch.launch.attempt, watch.signs_of_life))

    def _note_answer(self, watch: AttemptState, rank: int) -> None:
        if watch.unanswered is not None:
            watch.unanswered.discard(rank)
            if not watch.unanswered:
                watch.unanswered = None
                watch.answer_surveys()
                if watch.stopping:
                    self._stage.reaper.tell(m.Answered(watch.launch.attempt))

    def _set_timer(self, watch: AttemptState, seconds: float, message: object) -> None:
        if earlier := watch.timers.get(type(message)):
            earlier.cancel()
        watch.timers[type(message)] = self._stage.after(seconds, self._stage.monitor, message)

    def _sweep_period(self) -> float:
        return (
            self.settings.host_timeout if self._pinging else self.settings.start_timeout
        ) / SWEEPS_PER_TIMEOUT

    def _plan_sweep(self) -> None:
        if not self._sweep_due:
            self._sweep_due = True
            self._stage.after(self._sweep_period(), self._stage.monitor, m.Sweep())


def _problem(kind: FailureKind, lead: str, error: BaseException | str) -> Problem:
    return (
        Problem(kind, f"{lead}: {error}") if isinstance(error, str) else Problem(kind, lead, text_of(error))
    )
