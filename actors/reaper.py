"""The reaper, which stops an attempt's processes. The order of a stop is always the same:

1. Linger. When one rank has failed, the others get a moment to fail by themselves, since their own errors
   are better evidence than a signal of ours.
2. Inspect. The ranks are asked where they are, while that still shows their own doing.
3. Ask, with SIGTERM, and wait out the grace period.
4. Kill, with SIGKILL, and wait for the monitor's word that the attempt is gone.

A cancellation needs no evidence, and starts at the third step. Each step has a timer, so a stop always ends.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from signal import SIGKILL, SIGTERM, valid_signals

from callsheet._model.requests import Inspect, Job, Launch, Signal
from callsheet.actors.actor import Actor, Stage, Timer, expect
from callsheet.actors.messages import (
    Answered,
    Gone,
    GraceExpired,
    InspectionExpired,
    KillExpired,
    KillUnconfirmed,
    LingerExpired,
    Stop,
)


class _Phase(IntEnum):
    """How far a stop has come. It only moves forward."""

    LINGERING = 1
    INSPECTING = 2
    ASKED = 3
    KILLED = 4


@dataclass(slots=True)
class _Stopping:
    launch: Launch
    grace: float
    inspect: bool
    phase: _Phase = _Phase.LINGERING
    timers: list[Timer] = field(default_factory=list)


class Reaper(Actor):
    """Ends an attempt's processes. Its requests go by way of the monitor, so none overtakes a launch."""

    def stop_signal(self, job: Job) -> int:
        """Hook: the signal that asks a job to stop. SIGKILL follows when the grace period is over."""
        return SIGTERM

    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        self._stopping: dict[int, _Stopping] = {}  # by launch id

    def _leftovers(self) -> list[object]:
        return list(self._stopping)

    def on_stop(self, message: Stop) -> None:
        launch_id = message.launch.attempt
        if (stopping := self._stopping.get(launch_id)) is not None:
            self._hurry(stopping, message.grace)
            return
        stopping = self._stopping[launch_id] = _Stopping(message.launch, message.grace, message.inspect)
        if message.linger:
            self._after(stopping, self.settings.linger_seconds, LingerExpired(launch_id))
        else:
            self._inspect(stopping)

    def on_linger_expired(self, message: LingerExpired) -> None:
        if stopping := self._in_phase(message.launch_id, _Phase.LINGERING):
            self._inspect(stopping)

    def on_answered(self, message: Answered | InspectionExpired) -> None:
        if stopping := self._in_phase(message.launch_id, _Phase.INSPECTING):
            self._ask(stopping)

    on_inspection_expired = on_answered

    def on_grace_expired(self, message: GraceExpired) -> None:
        if stopping := self._in_phase(message.launch_id, _Phase.ASKED):
            self._kill(stopping)

    def on_kill_expired(self, message: KillExpired) -> None:
        if message.launch_id in self._stopping:
            self._stage.monitor.tell(KillUnconfirmed(message.launch_id))

    def on_gone(self, message: Gone) -> None:
        for timer in self._stopping.pop(message.launch_id).timers:
            timer.cancel()

    def _in_phase(self, launch_id: int, phase: _Phase) -> _Stopping | None:
        # The attempt may have moved on, or exited, while the message was in flight.
        stopping = self._stopping.get(launch_id)
        return stopping if stopping is not None and stopping.phase is phase else None

    def _hurry(self, stopping: _Stopping, grace: float) -> None:
        """A cancellation on top of an earlier stop wants no evidence, and may shorten the grace."""
        shorter = grace < stopping.grace
        stopping.grace = min(grace, stopping.grace)
        if stopping.phase < _Phase.ASKED:
            self._ask(stopping)
        elif shorter and stopping.phase is _Phase.ASKED:
            # The earlier timer stays, since it may be nearly due. Whichever fires first kills.
            self._after(stopping, grace, GraceExpired(stopping.launch.attempt))

    def _inspect(self, stopping: _Stopping) -> None:
        if not stopping.inspect:
            self._ask(stopping)
            return
        stopping.phase = _Phase.INSPECTING
        self._stage.monitor.tell(Inspect(stopping.launch))
        self._after(stopping, self.settings.stack_timeout, InspectionExpired(stopping.launch.attempt))

    def _ask(self, stopping: _Stopping) -> None:
        if not stopping.grace:
            self._kill(stopping)
            return
        stopping.phase = _Phase.ASKED
        self._stage.monitor.tell(Signal(stopping.launch, self._signal_for(stopping.launch.job)))
        self._after(stopping, stopping.grace, GraceExpired(stopping.launch.attempt))

    def _signal_for(self, job: Job) -> int:
        try:
            if (number := expect(self.stop_signal(job), int)) not in valid_signals():
                raise ValueError(f"there is no signal {number}")
        except Exception as error:
            self._hook_failed("stop_signal", error, "SIGTERM is sent")
            return SIGTERM
        return number

    def _kill(self, stopping: _Stopping) -> None:
        stopping.phase = _Phase.KILLED
        self._stage.monitor.tell(Signal(stopping.launch, SIGKILL))
        self._after(stopping, self.settings.kill_timeout, KillExpired(stopping.launch.attempt))

    def _after(self, stopping: _Stopping, seconds: float, message: object) -> None:
        stopping.timers.append(self._stage.after(seconds, self._stage.reaper, message))
