"""A line of runs on one booked core, and the worker that is serving it."""

from __future__ import annotations

import signal
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from callsheet._model.facts import Exited, LaunchFailed
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.frames import Channel
from callsheet.backends.wire.messages import Run

if TYPE_CHECKING:
    from callsheet.backends.node.agent.pool import Pool
    from callsheet.backends.node.agent.worker_process import WorkerProcess


class CoreQueue:
    def __init__(self, pool: Pool, link: Channel, reactor: Reactor, on_empty: Callable[[], object]) -> None:
        self._pool = pool
        self._link = link
        self._reactor = reactor
        self._on_empty: Callable[[], object] | None = on_empty
        self._waiting: deque[Run] = deque()
        self._worker: WorkerProcess | None = None
        self._failed_starts = 0

    def add(self, run: Run) -> None:
        if not self._waiting:
            self.advance_soon()
        self._waiting.append(run)

    def advance_soon(self) -> None:
        # Not at once, since the rest of the frame may add to the line or cancel part of it.
        self._reactor.defer(self._advance)

    def signal(self, attempt: int, number: int, stopping: bool) -> None:
        self.take_back()
        if self._worker is not None and self._worker.has(attempt):
            self._worker.signal(attempt, number, stopping)
        elif stopping:
            for run in reversed(self._waiting):  # cancelling everything starts with the newest
                if run[0] == attempt:
                    self._waiting.remove(run)
                    rank = self._pool.read_profile(run[2]).setup.slot.rank
                    self._link.send(Exited(attempt, rank, None, started=False, stopped=True))
                    return

    def inspect(self, attempt: int) -> bool:
        """Have the run's stack reported, and return whether that will be."""
        return self._worker is not None and self._worker.inspect(attempt)

    def withdraw(self) -> tuple[int, ...]:
        """Give up the runs that wait behind another."""
        self.take_back()
        kept = 0 if self._worker is not None and self._worker.busy else 1
        return tuple(self._waiting.pop()[0] for _ in range(len(self._waiting) - kept))

    def abort(self) -> None:
        self.take_back()
        self._waiting.clear()
        if self._worker is not None:
            self._worker.signal_now(signal.SIGKILL)

    def worker_gone(self, unstarted: list[Run], start_error: str | None) -> None:
        self._worker = None
        self._waiting.extendleft(reversed(unstarted))
        if start_error is not None and unstarted:
            self._failed_starts += 1
            if self._failed_starts >= self._pool.settings.start_attempts:
                self._fail_first(f"its worker failed to start {self._failed_starts} times: {start_error}")
            elif self._pool.make_room(self.advance_soon):
                return
        self.advance_soon()

    def take_back(self) -> None:
        if self._worker is not None:
            self._waiting.extendleft(reversed(self._worker.revoke()))
        self.advance_soon()

    def _fail_first(self, reason: str) -> None:
        run = self._waiting.popleft()
        self._failed_starts = 0
        self._link.send(LaunchFailed(run[0], self._pool.read_profile(run[2]).setup.slot.rank, reason))

    def _advance(self) -> None:
        waiting, worker = self._waiting, self._worker
        if worker is not None and worker.leaving:
            return  # the core is its own until it is dead
        if worker is not None and not worker.busy and not (waiting and worker.suits(waiting[0])):
            self._pool.put_back(worker)
            worker = self._worker = None
        while worker is None and waiting:
            try:
                worker = self._worker = self._pool.take(waiting[0], self)
            except OSError as error:
                if self._pool.make_room(self.advance_soon):
                    return
                self._fail_first(f"no process could be made for it: {error}")
        if worker is not None:
            worker.feed(waiting)
        elif self._on_empty is not None:
            self._on_empty()
            self._on_empty = None
