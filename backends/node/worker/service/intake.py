"""Where a service's calls come from, and where their starts and ends go: the agent, or the direct path."""

import select
from contextlib import AbstractContextManager
from typing import Any

from callsheet._model.requests import make
from callsheet.backends.node.worker.intake import Intake
from callsheet.backends.node.worker.outcome import Outcome
from callsheet.backends.node.worker.reporter import Reporter
from callsheet.backends.node.worker.tickets import TicketHolder
from callsheet.backends.wire.messages import (
    SERVING,
    STARTED,
    CloseService,
    OpenDirect,
    RecallDirect,
    StartCall,
)


class CallIntake:
    """One thread at a time may `take`. Any may `begin` or `end` a call, while it holds the lock."""

    def __init__(
        self, intake: Intake, reporter: Reporter, lock: AbstractContextManager[Any], brief_seconds: float
    ) -> None:
        self._intake = intake
        self._direct = intake.direct
        self._reporter = reporter
        self._lock = lock
        self._brief_seconds = brief_seconds
        self.tickets = TicketHolder(intake.tickets)

    def take(self) -> StartCall | CloseService | None:
        """Go one step, which may block, towards a call that may start."""
        if (incoming := self._direct.incoming) is not None:
            return self._take_directly(incoming)
        if not self._intake.queue:
            with self._lock:
                self._reporter.flush()
            self._intake.listen()
            return None
        message: StartCall | CloseService | OpenDirect = self._intake.queue.popleft()
        if type(message) is StartCall:
            return message if self.tickets.claim_next() else None
        if isinstance(message, OpenDirect):
            with self._lock:
                self._direct.open(message)
            return None
        return message

    def begin(self, launch_id: int) -> None:
        """Make a call's start safe."""
        self._reporter.add((launch_id,))
        self._reporter.enter(SERVING)

    def end(self, launch_id: int, seconds: float, outcome: Outcome, flush: bool) -> None:
        """Without `flush`, the end is made safe when this thread goes on to the next call."""
        ended, exit_code, payload, failed = outcome
        reporter = self._reporter
        if launch_id == self._direct.in_hand and not failed and self._direct.answer(seconds, payload):
            return
        reporter.add((launch_id, seconds, ended, exit_code, payload, failed))
        reporter.expects_brief = seconds < self._brief_seconds
        if flush or self._direct.incoming is not None:  # no call comes that way until this one has ended
            reporter.send()

    def on_recall(self, _: RecallDirect) -> None:
        with self._lock:
            self._direct.leave()

    def close(self) -> None:
        """From now on the worker's news is of the service itself. Hold the lock, as for `end`."""
        self._direct.close()
        self._reporter.send()
        self._reporter.phase = STARTED

    def _take_directly(self, incoming: "select.poll") -> StartCall | None:
        self._intake.wait_for(incoming)
        with self._lock:
            if (row := self._direct.take()) is None:
                return None
            self._reporter.expects_brief = True
        _, launch_id, task_id, arguments, inputs, (work, stall_timeout) = row
        fields = (launch_id, self._direct.like.calls, work, arguments, inputs, task_id, 1, "", stall_timeout)
        return make(StartCall, fields)
