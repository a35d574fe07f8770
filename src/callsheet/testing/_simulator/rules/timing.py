"""Timers fire neither early nor never.

This follows the messages, and notes each limit as it begins to run. To act on a limit before its time is
early. A timer may always be late, since a busy machine delays it. So "never" means that the limit has not
been acted on, and no timer is left that is due by then.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from signal import SIGKILL
from typing import Any

from callsheet._model import facts
from callsheet._model.inside import MayYield
from callsheet._model.requests import Answer, Dismiss, Inspect, Launch, Ping, Signal
from callsheet.actors import messages as m
from callsheet.testing._simulator.application.application import Application
from callsheet.testing._simulator.clusters.base import LONG
from callsheet.testing._simulator.clusters.ranks import label
from callsheet.testing._simulator.stage import Broken, SimulatedStage, Step

_ROUNDING = 1e-7
_LIMIT_OF = {
    m.TimeoutExpired: "timeout",
    m.StallExpired: "stall_timeout",
    m.ReadyExpired: "start_timeout",
    m.StopExpired: "stop_timeout",
    m.LingerExpired: "linger",
    m.InspectionExpired: "inspection",
    m.GraceExpired: "grace",
    m.KillExpired: "kill_timeout",
}
_OF_THE_MONITOR = ("timeout", "stall_timeout", "start_timeout", "stop_timeout")
_OF_THE_REAPER = ("linger", "inspection", "grace", "kill_timeout")
_SWEEPS_TO_NOTICE = 1.25  # of a timeout, since a silence begins between two sweeps


class Limits:
    """The limits that are running, by their name and whose they are."""

    def __init__(self, stage: SimulatedStage) -> None:
        self._stage = stage
        self._due: dict[tuple[str, Hashable], float] = {}
        self.names: dict[Hashable, str] = {}

    def __contains__(self, key: tuple[str, Hashable]) -> bool:
        return key in self._due

    def begin(self, name: str, whose: Hashable, seconds: float | None, keep_sooner: bool = False) -> None:
        if seconds is not None:
            earlier = self._due.get((name, whose), math.inf) if keep_sooner else math.inf
            self._due[name, whose] = min(self._stage.time + seconds, earlier)

    def end(self, whose: Hashable, *names: str) -> None:
        for name in names:
            self._due.pop((name, whose), None)

    def act_on(self, name: str, whose: Hashable) -> None:
        left = self._due.pop((name, whose), math.inf) - self._stage.time
        if left > _ROUNDING:
            how = "which is not running" if left == math.inf else f"{left:g} s before its end"
            raise Broken("No timer fires early", f"the {name} of {self.names[whose]} is acted on, {how}")

    def check(self, next_timer: float) -> None:
        for (name, whose), due in self._due.items():
            if due < next_timer - _ROUNDING:
                rule = (
                    "SIGKILL follows once the grace is over"
                    if name == "grace"
                    else "Every limit is enforced in time"
                )
                raise Broken(
                    rule, f"nothing is set to happen at the end of the {name} of {self.names[whose]}"
                )


class Timing:
    def __init__(self, stage: SimulatedStage, app: Application) -> None:
        self._stage, self._settings, self._app = stage, stage.settings, app
        self._limits = Limits(stage)
        self._launched: dict[int, float] = {}
        self._timed: dict[int, Launch] = {}  # those that have begun, and are neither over nor being stopped
        self._stopped: set[int] = set()
        self._known_to_run: defaultdict[int, set[int]] = defaultdict(set)  # the ranks of each launch
        self._held_back: dict[int, set[int]] = {}
        self._stops: dict[int, m.Stop] = {}  # as the reaper has them
        self._heard = dict.fromkeys((host.name for host in stage.hosts), stage.time)
        self._returning: dict[str, float] = {}
        self._swept: defaultdict[str, float] = defaultdict(
            float
        )  # the seconds of the sweeps since each of those times
        self._sweep_seconds = 0.0
        self._sweeps: Counter[int] = Counter()  # since each launch
        self._retries: dict[int, int] = {}  # the attempt of each task whose delay has been noted
        self._last_read: dict[int, float] = {}

    def see(self, step: Step, sent: Sequence[Step]) -> None:
        if step.receiver == "monitor":
            self._see_monitor(step.message, sent)
            self._see_hosts(step.message, sent)
        elif step.receiver == "reaper":
            self._see_reaper(
                step.message, [each.message for each in sent if each.receiver == "monitor" != each.sender]
            )
        elif step.receiver == "tasks":
            self._see_tasks(step.message, sent)
        for each in sent:
            if (
                each.kind is m.Halt
                and type(step.message) is m.Cancel
                and each.message.grace != step.message.grace
            ):
                raise Broken(
                    "A stop has the grace that was asked for", f"{step.message.grace} is not passed on"
                )

    def check(self, next_timer: float) -> None:
        """Call it when nothing can happen until the next timer."""
        self._limits.check(next_timer)

    # An attempt's own limits

    def _see_monitor(self, message: Any, sent: Sequence[Step]) -> None:
        limits = self._limits
        if type(message) is facts.Progressed:
            self._note_life(message.attempt)
        elif type(message) is facts.Started:
            self._known_to_run[message.attempt].add(message.rank)
        for step in (each for each in sent if each.sender == "monitor"):
            match said := step.message:
                case Launch():
                    self._launched[said.attempt], limits.names[said.attempt] = self._stage.time, label(said)
                case m.Began() if said.launch.attempt not in self._stopped:
                    self._begin(said.launch)
                case m.Collect():
                    self._note_life(said.launch.attempt)
                case m.ItemArrived():
                    if said.fact.waits:
                        self._held_back.setdefault(said.launch.attempt, set()).add(said.fact.rank)
                    self._note_life(said.launch.attempt)
                case Answer() if isinstance(said.answer, MayYield):
                    self._held_back.get(said.launch.attempt, set()).discard(said.rank)
                    self._note_life(said.launch.attempt)
                case m.BecameReady():
                    limits.end(said.launch.attempt, "start_timeout")
                case Dismiss() if said.launch.attempt not in self._stopped:
                    limits.begin("stop_timeout", said.launch.attempt, self._settings.stop_timeout)
                case m.Stop():
                    self._check_stop(said, message)
                    self._end(said.launch.attempt)
                case m.Ended():
                    self._check_duration(said)
                    self._end(said.launch.attempt)

    def _check_duration(self, ended: m.Ended) -> None:
        since = self._launched.get(ended.launch.attempt, self._stage.time)
        longest = self._stage.time - since + LONG + (ended.launch.job.options.timeout or 0)
        if ended.seconds is not None and not 0 <= ended.seconds <= longest:
            raise Broken("An attempt's account is true", f"{label(ended.launch)} ran for {ended.seconds} s")

    def _begin(self, launch: Launch) -> None:
        self._timed[launch.attempt] = launch
        self._limits.begin("timeout", launch.attempt, launch.job.options.timeout)
        if (service := launch.job.plan.service) is not None:
            usual = launch.program and self._settings.start_timeout
            self._limits.begin("start_timeout", launch.attempt, service.start_timeout or usual)
        self._note_life(launch.attempt)

    def _note_life(self, launch_id: int) -> None:
        if self._held_back.get(launch_id):
            self._limits.end(launch_id, "stall_timeout")
        elif launch := self._timed.get(launch_id):
            self._limits.begin("stall_timeout", launch_id, launch.job.options.stall_timeout)

    def _end(self, launch_id: int) -> None:
        self._timed.pop(launch_id, None)
        self._stopped.add(launch_id)
        self._limits.end(launch_id, *_OF_THE_MONITOR)

    def _check_stop(self, stop: m.Stop, cause: Any) -> None:
        stage, has_stacks = self._stage, "stacks" in self._stage.features
        if type(cause) in _LIMIT_OF:
            self._limits.act_on(_LIMIT_OF[type(cause)], stop.launch.attempt)
            expected = stage.grace, has_stacks, False
        elif type(cause) is m.Halt:
            expected = stage.grace if cause.grace is None else cause.grace, False, False
        elif type(cause) is m.EndService:
            expected = self._settings.stop_timeout, False, False
        elif type(cause) is facts.HostLeaving:
            expected = stage.grace, False, False
        else:  # a rank has failed, and the others may be about to say why
            expected = stage.grace, has_stacks, True
        if stop[1:] != expected:
            raise Broken(
                "A stop has the grace that was asked for", f"that of {label(stop.launch)} has {stop[1:]}"
            )

    # The steps of a stop

    def _see_reaper(self, message: Any, said: list[Any]) -> None:
        limits, kind = self._limits, type(message)
        launch_id = message.launch.attempt if kind is m.Stop else message.launch_id
        if kind is m.Gone:
            limits.end(launch_id, *_OF_THE_REAPER)
            self._stops.pop(launch_id, None)
            return
        is_gathering = ("linger", launch_id) in limits or ("inspection", launch_id) in limits
        if kind is m.Stop:
            expected = self._note_stop(message, is_gathering)
        elif kind is m.Answered:
            expected = Signal if ("inspection", launch_id) in limits else None
        elif said:
            limits.act_on(_LIMIT_OF[kind], launch_id)
            inspects = kind is m.LingerExpired and self._stops[launch_id].inspect
            expected = Inspect if inspects else m.KillUnconfirmed if kind is m.KillExpired else Signal
        else:
            expected = None
        if [type(each) for each in said] != ([expected] if expected else []):
            kinds = [type(each).__name__ for each in said]
            detail = f"for {limits.names[launch_id]}, {kind.__name__} leads to {kinds}"
            raise Broken("A stop lingers, inspects, asks and kills, in that order", detail)
        if expected is Inspect:
            limits.begin("inspection", launch_id, self._settings.stack_timeout)
        elif expected is Signal:
            self._note_signal(said[0], grace_is_over=kind is m.GraceExpired)

    def _note_stop(self, stop: m.Stop, is_gathering: bool) -> type | None:
        """Return what the reaper must send at once."""
        launch_id = stop.launch.attempt
        if (first := self._stops.get(launch_id)) is None:
            self._stops[launch_id] = stop
            self._limits.begin("linger", launch_id, self._settings.linger_seconds if stop.linger else None)
            return None if stop.linger else Inspect if stop.inspect else Signal
        self._stops[launch_id] = first._replace(grace=min(first.grace, stop.grace))
        if ("grace", launch_id) in self._limits:
            self._limits.begin("grace", launch_id, stop.grace, keep_sooner=True)
        return Signal if is_gathering else None

    def _note_signal(self, sent: Signal, grace_is_over: bool) -> None:
        grace = self._stops[sent.attempt].grace
        self._limits.end(sent.attempt, "linger", "inspection")
        if grace and not grace_is_over:
            self._limits.begin("grace", sent.attempt, grace)
            if sent.number == SIGKILL and self._stage.asks_with_sigterm:
                raise Broken("No timer fires early", f"{label(sent.launch)} is killed without its grace")
        elif sent.number == SIGKILL and sent.stopping:
            self._limits.begin("kill_timeout", sent.attempt, self._settings.kill_timeout)
        else:
            raise Broken("SIGKILL follows once the grace is over", f"{label(sent.launch)} gets {sent.number}")

    # Hosts, whose time is counted in sweeps

    def _see_hosts(self, message: Any, sent: Sequence[Step]) -> None:
        now, is_sweep = self._stage.time, type(message) is m.Sweep
        if type(message) is facts.Alive and message.host in self._heard:
            self._heard[message.host], self._swept[message.host] = now, 0
        if is_sweep:
            self._sweeps.update(self._launched.keys())
            for host in (*self._returning, *(each.message.host for each in sent if each.kind is Ping)):
                self._swept[host] += self._sweep_seconds
        for step in sent:
            said = step.message
            if step.kind is m.Sweep:
                self._sweep_seconds = step.due - now
            elif step.kind is facts.HostUp or step.kind is facts.HostJoined:
                host = said.host if step.kind is facts.HostUp else said.host.name
                self._returning.pop(host, None)
                self._heard[host], self._swept[host] = now, 0
            elif step.kind is facts.HostLost and type(message) is not facts.HostLeaving:
                self._note_loss(said, is_sweep and not said.reason.endswith("simulated"))
            elif is_sweep and step.kind is Signal and not any(each.kind is facts.HostLost for each in sent):
                self._check_unstarted(said.launch)
        for host in (*self._returning, *self._heard) if is_sweep else ():
            limit = self._settings.start_timeout if host in self._returning else self._settings.host_timeout
            if (
                self._swept[host]
                >= _SWEEPS_TO_NOTICE * limit + self._sweep_seconds * (host in self._returning) - _ROUNDING
            ):
                raise Broken("Every limit is enforced in time", f"host {host} is still waited for")

    def _check_unstarted(self, launch: Launch) -> None:
        limit = self._settings.start_timeout
        self._check_wait(label(launch), self._launched[launch.attempt], limit)
        if self._known_to_run[launch.attempt] >= {slot.rank for slot in launch.slots}:
            raise Broken("A task fails only for its own, real cause", f"{label(launch)} has started")
        if self._sweeps[launch.attempt] * self._sweep_seconds > _SWEEPS_TO_NOTICE * limit + _ROUNDING:
            raise Broken("Every limit is enforced in time", f"{label(launch)} is given up late")

    def _note_loss(self, loss: facts.HostLost, for_silence: bool) -> None:
        if for_silence and loss.host in self._returning:
            self._check_wait(f"host {loss.host}", self._returning[loss.host], self._settings.start_timeout)
        elif for_silence:
            if not loss.returning:
                raise Broken("A silent host gets its time to come back", f"{loss.host} does not")
            self._check_wait(f"host {loss.host}", self._heard[loss.host], self._settings.host_timeout)
            if self._swept[loss.host] < self._settings.host_timeout - _ROUNDING:
                raise Broken("No timer fires early", f"host {loss.host} is given up, and was hardly asked")
        self._heard.pop(loss.host, None)
        self._returning.pop(loss.host, None)
        if loss.returning:
            self._returning[loss.host], self._swept[loss.host] = self._stage.time, 0

    def _check_wait(self, whom: str, since: float, limit: float) -> None:
        if (waited := self._stage.time - since) < limit - _ROUNDING:
            raise Broken("No timer fires early", f"{whom} is given up after {waited:g} s, and not {limit:g}")

    # Retries and readers

    def _see_tasks(self, message: Any, sent: Sequence[Step]) -> None:
        limits, now = self._limits, self._stage.time
        for task in self._app.tasks:
            whose, retry = ("task", task.id), task.options.retry
            if task.state.terminal:
                limits.end(whose, "delay")
            elif self._retries.get(task.id, task.job.attempt) < task.job.attempt:
                del self._retries[task.id]
                limits.act_on("delay", whose)
            elif retry and task.verdict and task._delay is not None and task.id not in self._retries:
                self._retries[task.id], limits.names[whose] = task.job.attempt, task.name
                limits.begin("delay", whose, retry.delay)
        if type(message) is m.ItemArrived and message.fact.waits:
            self._last_read.setdefault(message.task, now)
        elif type(message) is m.ItemsRead and any(each.kind is Answer for each in sent):
            self._last_read.pop(message.task, None)
        elif type(message) is m.ReaderIdle and message.task in self._last_read:
            name, since = self._app.tasks[message.task - 1].name, self._last_read[message.task]
            if any(each.kind in (m.Cancel, m.Halt) for each in sent):
                self._check_wait(f"the reader of {name}", since, self._stage.grace)
            elif any(each.kind is m.Lend for each in sent):
                self._check_wait(f"the reader of {name}", since, self._settings.stream_idle_seconds)
