"""The calls on one rank of a service, as its agent sees them.

They wait as the ranks of a core queue do, and are taken back by their tickets in the same way. But a call has
no process of its own. To ask it to stop, the worker is told to interrupt it. To kill it, the service must
die.
"""

import signal
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, Protocol

from callsheet._model.facts import CallsWithdrawn, Exited, Started
from callsheet._model.requests import make
from callsheet._model.serving import SERVICE_ENDED, CallsOf
from callsheet.backends.node.agent.pause import Pause
from callsheet.backends.node.worker.tickets import MOST_TICKETS, TicketIssuer
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.channel import Channel
from callsheet.backends.wire.messages import (
    CloseService,
    InterruptCall,
    Returned,
    ShowCall,
    StartCall,
    ToRank,
)
from callsheet.backends.wire.results import PROBLEM_IN_PAYLOAD


class ServiceWorker(Protocol):
    """What the calls need of the worker that runs them."""

    pause: Pause

    def catch_up(self) -> None:
        """Hear all that the worker has said."""

    def give(self, messages: list[Any]) -> None:
        """Send on the worker's own socket, after any modules that it lacks."""

    def send_on_line(self, message: object) -> None: ...

    def ask_probe(self, launch_id: int) -> None: ...

    def kill(self, reason: str = "") -> None: ...


class ServiceCalls:
    def __init__(
        self,
        key: CallsOf,
        concurrency: int,
        worker: ServiceWorker,
        tickets: TicketIssuer,
        link: Channel,
        reactor: Reactor,
    ) -> None:
        self.key = key
        self._worker = worker
        self._concurrency = concurrency
        self._tickets = tickets
        self._link = link
        self._defer: Callable[[Callable[[], None]], None] = reactor.defer
        self._now = reactor.now
        self._waiting: deque[StartCall] = deque()  # the worker has not been given these
        self._given: deque[StartCall] = deque()  # it has, and has not been heard to start them
        self._running: dict[int, StartCall] = {}
        self._began: dict[int, float] = {}  # for those whose start has been reported
        self._stopped: set[int] = set()
        self._killed: set[int] = set()  # those of them for which the service has been killed
        self._paused = False

    @property
    def running(self) -> Collection[int]:
        """The launch ids of the calls that have started and not ended."""
        return self._running

    @property
    def is_idle(self) -> bool:
        """Whether it has no calls, and would start one."""
        return not (self._paused or self._running or self._given or self._waiting)

    def adopt(self, start: StartCall) -> None:
        """Take over a call that the worker has read on the direct path, as if it had drawn a ticket."""
        self._given.append(start)

    def add(self, start: StartCall) -> None:
        if not self._waiting:
            self._defer(self._feed)  # not at once, since the rest of the frame may add to them
        self._waiting.append(start)

    def signal(self, launch_id: int, number: int, stopping: bool) -> None:
        if not stopping:
            return  # a signal that the application passes on reaches the service itself
        if launch_id not in self._running or number == signal.SIGKILL:
            self._take_back()  # first, or the next call could start between the look and the kill
        self._worker.catch_up()
        start = self._running.get(launch_id) or _find(self._given, launch_id)
        if start is None:
            if (start := _find(self._waiting, launch_id)) is not None:
                self._waiting.remove(start)
                self._link.send(Exited(launch_id, self.key.rank, None, started=False, stopped=True))
            return
        self._stopped.add(launch_id)
        if number == signal.SIGKILL:
            self.pause()  # so that no other call starts, only to die with this one
            self._killed.add(launch_id)
            self._worker.kill(
                f'its call "{start.name}" (task {start.task_id}) did not end when it was interrupted'
            )
        elif launch_id in self._running:  # else it has its ticket, and is interrupted once it has started
            self._worker.send_on_line(InterruptCall(launch_id))

    def inspect(self, launch_id: int) -> bool:
        """Have the call's stack reported, and return whether it will be."""
        self._worker.catch_up()
        if launch_id not in self._running:
            return False
        if self._concurrency == 1:
            self._worker.ask_probe(launch_id)  # which answers even if the call holds the GIL
        else:
            self._worker.send_on_line(ShowCall(launch_id))
        return True

    def answer(self, message: ToRank) -> None:
        self._worker.send_on_line(message)

    def close(self, message: CloseService) -> None:
        self._worker.give([message])

    def withdraw(self) -> CallsWithdrawn:
        self._take_back()
        withdrawn = tuple(start.launch_id for start in self._waiting)
        self._waiting.clear()
        return CallsWithdrawn(self.key.task, self.key.service, withdrawn)

    def pause(self) -> None:
        """The service is being ended, so let no further call start."""
        self._paused = True
        self._worker.pause.run_after(self._take_back)  # which also ends the direct path

    def owner_of_output(self) -> int | None:
        """Return the call whose output is in the pipes, or None if it is the service's own."""
        return next(iter(self._running), None) if self._concurrency == 1 else None

    def on_news(self, rows: list[Any]) -> None:
        running, link, stopped = self._running, self._link, self._stopped
        for row in rows:
            if len(row) == 1:
                start = self._given.popleft()
                running[start.launch_id] = start
                if stopped and start.launch_id in stopped:
                    self._worker.send_on_line(InterruptCall(start.launch_id))
                continue
            launch_id, seconds, clock, exit_code, payload, failed = row
            if stopped and launch_id in self._killed:
                continue  # it ends with the service, since only its timer notices a kill that does not work
            del running[launch_id]
            if self._began:
                self._began.pop(launch_id, None)
            if not (failed or stopped or self.key.rank):  # as most calls end
                link.send(make(Returned, (launch_id, seconds, payload, None, 0)), len(payload))
                continue
            problem = PROBLEM_IN_PAYLOAD if failed else None
            exited = Exited(launch_id, self.key.rank, exit_code, payload, seconds, problem, clock=clock)
            link.send(exited._replace(stopped=launch_id in stopped), len(payload))
            stopped.discard(launch_id)
        if running:
            self._defer(self._report_starts)  # unless their ends, which imply them, come first
        if self._waiting:
            self._defer(self._feed)

    def end(self, died_at: float) -> None:
        """Nothing of the worker is left."""
        self._paused = True
        for launch_id in self._running:
            was_stopped = launch_id in self._stopped
            # Its start may have been heard only after the death.
            seconds = max(died_at - self._began.get(launch_id, died_at), 0.0)
            problem = None if was_stopped else SERVICE_ENDED
            self._link.send(
                Exited(
                    launch_id, self.key.rank, None, None, seconds, problem, stopped=was_stopped, clock=died_at
                )
            )
        for start in (*self._given, *self._waiting):
            self._link.send(not_started(start))
        for calls in (self._running, self._given, self._waiting):
            calls.clear()

    def _feed(self) -> None:
        count = 0 if self._paused else min(len(self._waiting), MOST_TICKETS - len(self._given))
        if count > 0:
            starts = [self._waiting.popleft() for _ in range(count)]
            self._given += starts
            self._tickets.issue(count)  # first, or the worker would take the calls for withdrawn
            self._worker.give(starts)

    def _take_back(self) -> None:
        for _ in range(self._tickets.withdraw()):
            self._waiting.appendleft(self._given.pop())
        self._defer(self._feed)

    def _report_starts(self) -> None:
        for launch_id in self._running.keys() - self._began.keys():
            self._began[launch_id] = self._now()
            self._link.send(Started(launch_id, self.key.rank))


def not_started(start: StartCall) -> Exited:
    """Return the end of a call whose service is gone. The application queues it again."""
    return Exited(
        start.launch_id, start.calls.rank, None, problem=SERVICE_ENDED, started=False, stopped=False
    )


def _find(calls: deque[StartCall], launch_id: int) -> StartCall | None:
    # From the end, since cancelling everything starts with the newest.
    return next((start for start in reversed(calls) if start.launch_id == launch_id), None)
