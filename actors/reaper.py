"""The reaper: ask, wait, kill, confirm."""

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
        self._stopping: dict[int, _Stopping] = {}

    def _leftovers(self) -> list[object]:
        return list(self._stopping)

    def on_stop(self, message: Stop) -> None:
        attempt = message.launch.attempt
        if (stopping := self._stopping.get(attempt)) is not None:
            self._hurry(stopping, message.grace)
            return
        stopping = self._stopping[attempt] = _Stopping(message.launch, message.grace, message.inspect)
        if message.linger:
            self._after(stopping, self.settings.linger_seconds, LingerExpired(attempt))
        else:
            self._inspect(stopping)

    def on_linger_expired(self, message: LingerExpired) -> None:
        if stopping := self._in_phase(message.attempt, _Phase.LINGERING):
            self._inspect(stopping)

    def on_answered(self, message: Answered | InspectionExpired) -> None:
        if stopping := self._in_phase(message.attempt, _Phase.INSPECTING):
            self._ask(stopping)

    on_inspection_expired = on_answered

    def on_grace_expired(self, message: GraceExpired) -> None:
        if stopping := self._in_phase(message.attempt, _Phase.ASKED):
            self._kill(stopping)

    def on_kill_expired(self, message: KillExpired) -> None:
        if message.attempt in self._stopping:
            self._stage.monitor.tell(KillUnconfirmed(message.attempt))

    def on_gone(self, message: Gone) -> None:
        for timer in self._stopping.pop(message.attempt).timers:
            timer.cancel()

    def _in_phase(self, attempt: int, phase: _Phase) -> _Stopping | None:
        # The attempt may have moved on, or exited, while the message was in flight.
        stopping = self._stopping.get(attempt)
        return stopping if stopping is not None and stopping.phase is phase else None

    def _hurry(self, stopping: _Stopping, grace: float) -> None:
        """A cancellation on top of an earlier stop wants no evidence, and may shorten the grace."""
        shorter, stopping.grace = grace < stopping.grace, min(grace, stopping.grace)
        if stopping.phase < _Phase.ASKED:
            self._ask(stopping)
        elif shorter and stopping.phase is _Phase.ASKED:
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
