"""One run: the actors, the FIFOs between them and the timers, moved on one step at a time.

There is a FIFO for each pair of sender and receiver, since that is all the order that actors may rely on.
The real dispatcher keeps more order than that, so a run that is safe here is safe there.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, Self

from callsheet._model.requests import Launch
from callsheet.actors import messages as m
from callsheet.actors.mailbox import Dispatcher
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.application.executing import Executing
from callsheet.testing._simulator.clusters.base import Cluster
from callsheet.testing._simulator.clusters.machine import AgentTimer
from callsheet.testing._simulator.clusters.ranks import Elapsed
from callsheet.testing._simulator.rules import lending, waiting
from callsheet.testing._simulator.rules.calls import Calls
from callsheet.testing._simulator.rules.hooks import Hooks
from callsheet.testing._simulator.rules.moments import check_users
from callsheet.testing._simulator.rules.observing import Observing
from callsheet.testing._simulator.rules.scheduling import Scheduling
from callsheet.testing._simulator.rules.tasks import check_task
from callsheet.testing._simulator.rules.timing import Timing
from callsheet.testing._simulator.rules.warnings import Warnings
from callsheet.testing._simulator.rules.well_formed import check_well_formed
from callsheet.testing._simulator.scenario import Scenario
from callsheet.testing._simulator.stage import Broken, SimulatedStage, Step, Unset
from callsheet.testing._simulator.subject import PARTIES, Subject, perform

_IDLE_ROUNDS = 100
_STEPS_PER_TASK = 1000
_SECONDS_PER_STEP = 2.0**-20  # so that no two things happen at one time


def launch_id_of(message: Any) -> int | None:
    """Return the attempt that a message is about. Public facts and requests call that field `attempt`."""
    return getattr(message, "launch_id", None) or getattr(message, "attempt", None)


def elapsed(step: Step) -> Elapsed | None:
    """Return what the cluster must know of a timer, to judge the failures that it may cause."""
    if step.fault != "late" and step.kind in (
        m.TimeoutExpired,
        m.StallExpired,
        m.ReadyExpired,
        m.StopExpired,
    ):
        return Elapsed(step.message.launch_id)
    return Elapsed(None) if step.fault in ("unconfirmed_kill", "silence") else None


def when_quiet(timers: Iterable[Step], app: Application, cluster: Cluster) -> list[Step]:
    """Return what happens when no message is on its way and no process is about to move, soonest first."""
    due = sorted((timer._replace(fault=None) for timer in timers), key=lambda timer: timer.due)
    if others := [timer for timer in due if not timer.is_periodic]:
        return others
    if slow := cluster.slow_steps() + app.slow_steps():
        waiting.check_stops_are_enforced(app, cluster)
        waiting.check_nothing_stranded(app, cluster)
        waiting.check_no_call_stranded(app, cluster)
    # An agent goes on looking at a worker that cannot be killed, long after its task has ended.
    return slow or [timer for timer in due if app.table.live or timer.kind is not AgentTimer]


def check_rest(subject: Subject, parties: Mapping[str, Any]) -> None:
    app, cluster = parties["tasks"], parties["backend"]
    if app.was_torn_down:
        return  # the other actors have gone with the engine
    waiting.check_rest(app, {name: party._leftovers() for name, party in parties.items()})
    # A host that is out of reach cannot answer, and then the real wait ends by its timeout.
    if isinstance(app.submitting, Executing) and not (cluster.troubled or app.closed):
        app.submitting.check_answered()
    if subject.invariants:
        check_users(subject.invariants, app, cluster, at_rest=True)


def never_rests(app: Application) -> Broken:
    stuck = ", ".join(f"{task.job.name} stays {task.state}" for task in app.table.live.values())
    return Broken("Every task ends", f"{stuck or 'the timers go on'} for ever")


class World:
    """Use it in a `with` block, since a cluster of real code has descriptors and threads."""

    def __init__(self, scenario: Scenario, subject: Subject) -> None:
        self.scenario = scenario
        self.subject = subject
        self._stage = stage = SimulatedStage(scenario)
        self._parties = {name: subject.make(name, stage, scenario) for name in PARTIES}
        self.app: Application = self._parties["tasks"]
        self.cluster: Cluster = self._parties["backend"]
        self._hooks = Hooks(stage, self.app)
        self._calls = Calls(stage, self.app, scenario.warm)
        self._warnings = Warnings(self.app)
        self._timing = Timing(stage, self.app)
        self._scheduling = Scheduling(stage, self._parties["submitter"], scenario.warm)
        self._observing = Observing(stage, self.app, self.cluster)
        self._dispatcher = Dispatcher(self._note_waking)
        self._mailboxes = {name: self._dispatcher.mailbox(party) for name, party in self._parties.items()}
        self._dispatcher.open()
        self._was_woken = False
        self.channels: dict[tuple[str, str], deque[Step]] = {}
        self.timers: list[Step] = []
        self.stale: list[Step] = []
        """Timers that were cancelled, but whose message may have been on its way by then."""
        self.launches: dict[int, Launch] = {}
        self.taken: list[Step] = []
        self._ends_checked = 0
        self._own_accord = {"tasks": self.app.calm_steps(), "backend": self.cluster.calm_steps()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._dispatcher.close()
        self.app.close()
        self.cluster.close()

    def calm_steps(self) -> list[Step]:
        """Return what can happen next if nothing goes wrong. Nothing means that the world is at rest."""
        if self.app.was_torn_down:
            return []
        steps = [channel[0] for channel in self.channels.values()]
        steps += self._own_accord["tasks"]
        steps += self._own_accord["backend"]
        return steps or self.cluster.brief_waits() or self._when_quiet()

    def other_steps(self) -> list[Step]:
        return (
            []
            if self.app.was_torn_down
            else [*self.timers, *self.stale, *self.app.faults(), *self.cluster.faults()]
        )

    def take(self, step: Step) -> None:
        self.taken.append(step)
        sender, receiver = step[:2]
        self._stage.time += _SECONDS_PER_STEP
        if sender == "clock":
            held = self.stale if step.fault == "late" else self.timers
            # Of two that say the same, the sooner fires first.
            timer = min((each for each in held if each[:4] == step[:4]), key=lambda each: each.due)
            held.pop(next(at for at, each in enumerate(held) if each is timer))
            self._stage.time = max(self._stage.time, timer.due)
            if (news := elapsed(step)) is not None:
                self.cluster.receive(news)
        elif channel := self.channels.get((sender, receiver)):
            channel.popleft()
            if not channel:
                del self.channels[sender, receiver]
        party = self._parties[receiver]
        outbox = perform(self._stage, receiver, self._deliver, step.message)
        for each in outbox:
            self._post(each)
        if self.app.was_torn_down:
            return
        sent = [each for each in outbox if isinstance(each, Step)]
        for each in sent if receiver != "backend" else ():  # which may report nonsense on purpose
            check_well_formed(each.message)
        for rules in (
            self._hooks,
            self._calls,
            self._warnings,
            self._timing,
            self._scheduling,
            self._observing,
        ):
            rules.see(step, sent)
        if receiver in self._own_accord:
            self._own_accord[receiver] = party.calm_steps()
            self._check(step)

    def settle(self) -> None:
        """Go on without further faults until nothing is left to happen."""
        idle: list[int] = []
        most_steps = len(self.taken) + _STEPS_PER_TASK * (1 + len(self.scenario.tasks))
        first = len(self.taken)
        while steps := self.calm_steps():
            if steps[0].is_periodic or steps[0].kind in (m.ReviewCoreQueues, m.ReviewCalls):
                idle.append(len(self.taken))
            if len(idle) > _IDLE_ROUNDS or len(self.taken) > most_steps:
                del self.taken[
                    idle[0] if len(idle) > _IDLE_ROUNDS else first :
                ]  # a replay settles in the same way
                raise never_rests(self.app)
            self.take(steps[0])
        for task in self.app.tasks:
            check_task(task, self.app, self.cluster)
        check_rest(self.subject, self._parties)
        workload = self._scheduling.last_workload
        if workload is not None and (workload.busy or workload.waiting) and not self.app.was_torn_down:
            raise Broken("An elastic backend is told the true workload", "it never hears that all has ended")
        if not self.app.was_torn_down:
            self.cluster.stop()

    def _deliver(self, message: object) -> None:
        """The order is the simulator's, so the real dispatcher gets one message at a time."""
        mailbox, self._was_woken = self._mailboxes[self._stage.acting], False
        mailbox.tell(message)
        if self._was_woken:
            self._dispatcher.deliver(until=math.inf)
        if mailbox.outbox or self._dispatcher.has_mail:
            raise Broken("Every message is delivered", f"{type(message).__name__} is not")

    def _note_waking(self) -> None:
        self._was_woken = True

    def _when_quiet(self) -> list[Step]:
        timer = min(
            (each for each in self.timers if not each.is_periodic), key=lambda each: each.due, default=None
        )
        books = self._scheduling.books
        self._timing.check(math.inf if timer is None else timer.due)
        self._observing.check(timer, books)
        has_work = books.waiting or books.launches.keys() - books.quarantined
        is_reviewed = any(each.kind is m.ReviewWorkload for each in self.timers)
        if self._stage.elastic and has_work and not is_reviewed:
            raise Broken("An elastic backend is told the true workload", "it will hear no more of it")
        steps = when_quiet(self.timers, self.app, self.cluster)
        if timer is None:
            self._scheduling.check_at_leisure(self.cluster.troubled or self.cluster.is_short)
            self._calls.check_at_leisure(self.cluster)
            lending.check_loans(books, self.app, self.cluster)
            lending.check_hold_ups(books, self.app, self._observing.unread)
        return steps

    def _post(self, sent: Step | Unset) -> None:
        if isinstance(sent, Unset):
            if sent.timer in self.timers:
                self.timers.remove(sent.timer)
                if sent.timer.kind is not AgentTimer:  # which is a call, and so is never on its way
                    self.stale.append(sent.timer._replace(fault="late"))
        elif sent.sender == "clock":
            self.timers.append(sent)
        else:
            if sent.kind is Launch:
                self.launches[sent.message.attempt] = sent.message
            self.channels.setdefault(sent[:2], deque()).append(sent)

    def _check(self, step: Step) -> None:
        """Check the task that the step was about. The application checks every task's history itself."""
        if step.receiver == "tasks":
            number = getattr(step.message, "task", None)
        else:
            launch = self.launches.get(launch_id_of(step.message) or 0)
            number = launch and launch.job.id
        # The end of a service ends its calls in the same step.
        ended = list(self.app.woken)[self._ends_checked :]
        self._ends_checked += len(ended)
        for each in dict.fromkeys([number, *ended] if number and number > 0 else ended):
            check_task(self.app.tasks[each - 1], self.app, self.cluster)
        if self.subject.invariants:
            check_users(self.subject.invariants, self.app, self.cluster, at_rest=False)
