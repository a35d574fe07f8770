"""The ranks that are to run on one booked core, in order, and the worker that is serving them.

The application sends brief tasks ahead, so that a core does not stand idle for a round trip after each. The
queue outlives its workers: when one dies, the ranks that it had not started go to the next. A rank that
was not sent ahead has a queue to itself.
"""

import signal
from collections import deque
from collections.abc import Callable

from callsheet._model.facts import Exited, LaunchFailed
from callsheet.backends.node.agent.pool import Pool
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.node.agent.worker_process import WorkerProcess
from callsheet.backends.wire.messages import StartRank


class CoreQueue:
    def __init__(self, shared: Shared, pool: Pool, on_empty: Callable[[], object]) -> None:
        self._shared = shared
        self._pool = pool
        self._on_empty: Callable[[], object] | None = on_empty
        self._waiting: deque[StartRank] = deque()  # those that no worker has been given
        self._worker: WorkerProcess | None = None
        self._failed_starts = 0

    def add(self, start: StartRank) -> None:
        if not self._waiting:
            self.advance_soon()
        self._waiting.append(start)

    def signal(self, launch_id: int, number: int, stopping: bool) -> None:
        # First, so that the worker cannot move on to another task and have that one get the signal.
        self.withdraw_from_worker()
        if self._worker is not None and self._worker.has(launch_id):
            self._worker.signal(launch_id, number, stopping)
        elif stopping:
            self._drop(launch_id)

    def inspect(self, launch_id: int) -> bool:
        """Have the rank's stack reported, and return whether it will be."""
        return self._worker is not None and self._worker.inspect(launch_id)

    def withdraw(self) -> tuple[int, ...]:
        """Give up the ranks that wait behind another, and return their launch ids."""
        self.withdraw_from_worker()
        kept = 0 if self._worker is not None and self._worker.busy else 1
        return tuple(self._waiting.pop().launch_id for _ in range(len(self._waiting) - kept))

    def abort(self) -> None:
        """Kill what runs and start nothing more, since the application is gone."""
        self.withdraw_from_worker()
        self._waiting.clear()
        if self._worker is not None:
            self._worker.signal_now(signal.SIGKILL)

    def advance_soon(self) -> None:
        # Not at once, since the rest of the frame may add to the queue or cancel part of it.
        self._shared.reactor.defer(self._advance)

    def withdraw_from_worker(self) -> None:
        if self._worker is not None:
            self._waiting.extendleft(reversed(self._worker.withdraw()))
        self.advance_soon()

    def worker_gone(self, unstarted: list[StartRank], start_error: str | None) -> None:
        self._worker = None
        self._waiting.extendleft(reversed(unstarted))
        if start_error is not None and unstarted:
            self._failed_starts += 1
            if self._failed_starts >= self._shared.settings.start_attempts:
                self._fail_first(f"its worker failed to start {self._failed_starts} times: {start_error}")
            elif self._pool.make_room(self.advance_soon):  # it may have hit a limit on processes or threads
                return
        self.advance_soon()

    def _drop(self, launch_id: int) -> None:
        for start in reversed(self._waiting):  # cancelling everything starts with the newest
            if start.launch_id == launch_id:
                self._waiting.remove(start)
                rank = self._shared.rank_of(start)
                self._shared.link.send(Exited(launch_id, rank, None, started=False, stopped=True))
                return

    def _fail_first(self, reason: str) -> None:
        start = self._waiting.popleft()
        self._failed_starts = 0
        self._shared.link.send(LaunchFailed(start.launch_id, self._shared.rank_of(start), reason))

    def _advance(self) -> None:
        """Give the waiting ranks to a worker that suits them, or close the queue if nothing is left."""
        waiting, worker = self._waiting, self._worker
        if worker is not None:
            if not worker.serving:
                return  # the core is its own until it is released
            if not worker.busy and not (waiting and worker.suits(waiting[0])):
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
