"""The ranks that are to run on one booked core, in order, and the worker that is serving them.

The application sends brief tasks ahead, so that a core does not stand idle for a round trip after each. The
queue outlives its workers: when one dies, the ranks that it had not started go to the next. A rank that
was not sent ahead has a queue to itself.
"""

import signal
from collections import deque
from collections.abc import Callable

from callsheet._model.facts import Exited, LaunchFailed, Withdrawn
from callsheet.backends.node.agent.pool import Pool
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.node.agent.waiting_list import WaitingList
from callsheet.backends.node.agent.worker_process import WorkerProcess
from callsheet.backends.wire.messages import StartRank, ToRank


class CoreQueue:
    def __init__(
        self, shared: Shared, pool: Pool, waiting_list: WaitingList, on_empty: Callable[[], object]
    ) -> None:
        self._shared = shared
        self._pool = pool
        self._waiting_list = waiting_list
        self._on_empty: Callable[[], object] | None = on_empty
        self._waiting: deque[StartRank] = deque()  # those that no worker has been given
        self._worker: WorkerProcess | None = None
        self._is_listed = False  # whether it is on the waiting list, for the first of those
        self._failed_starts = 0
        self._failing_launch = 0  # whose starts those were

    def add(self, start: StartRank) -> None:
        if not self._waiting:
            self.advance_soon()
        self._waiting.append(start)

    def adopt(self, worker: WorkerProcess) -> None:
        """Begin with a worker that has been given the first rank directly."""
        self._worker, worker.owner = worker, self
        self.advance_soon()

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

    def answer(self, message: ToRank) -> None:
        if self._worker is not None:  # the worker drops what is for a rank that has ended
            self._worker.send_on_line(message)

    def withdraw(self) -> tuple[int, ...]:
        """Give up the ranks that wait behind another, and return their launch ids."""
        self.withdraw_from_worker()
        kept = 0 if self._worker is not None and self._worker.busy else 1
        return tuple(self._waiting.pop().launch_id for _ in range(len(self._waiting) - kept))

    def abort(self) -> None:
        """Kill what runs and start nothing more, since the application is gone."""
        self.withdraw_from_worker()
        self._leave_list()
        self._waiting.clear()
        if self._worker is not None:
            self._worker.tree.signal(signal.SIGKILL)

    def ask_to_stop(self) -> None:
        """Give the rank that runs its SIGTERM. Call `withdraw_from_worker` first."""
        if self._worker is not None and self._worker.busy:
            self._worker.signal_last_rank()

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
        if self._is_listed:
            self._waiting_list.lose_worker(self)
        if start_error is not None and (unstarted or self._is_listed):
            self._failed_starts = self._failed_starts + 1 if self.needs_new_worker else 1
            self._failing_launch = self.first.launch_id
            if self._failed_starts >= self._shared.settings.start_attempts:
                self._leave_list()
                self.refuse(f"its worker failed to start {self._failed_starts} times: {start_error}")
        self.advance_soon()

    # For the waiting list

    @property
    def first(self) -> StartRank:
        return self._waiting[0]

    @property
    def needs_new_worker(self) -> bool:
        """After a failed start, since only making a worker shows that the host has processes to spare."""
        return self._waiting[0].launch_id == self._failing_launch

    def hold(self, worker: WorkerProcess) -> None:
        self._worker = worker

    def begin(self) -> None:
        assert self._worker is not None
        self._is_listed = False
        self._worker.feed(self._waiting)

    def refuse(self, reason: str) -> None:
        self._is_listed = False
        start = self._waiting.popleft()
        self._shared.link.send(LaunchFailed(start.launch_id, self._shared.rank_of(start), reason))
        self.advance_soon()

    def give_back(self) -> None:
        self._is_listed = False
        self._shared.link.send(Withdrawn(tuple(start.launch_id for start in self._waiting)))
        self._waiting.clear()
        self.advance_soon()

    def _leave_list(self) -> None:
        if self._is_listed:
            self._is_listed = False
            self._waiting_list.leave(self)

    def _drop(self, launch_id: int) -> None:
        for start in reversed(self._waiting):  # cancelling everything starts with the newest
            if start.launch_id == launch_id:
                if start is self.first:
                    self._leave_list()
                self._waiting.remove(start)
                rank = self._shared.rank_of(start)
                self._shared.link.send(Exited(launch_id, rank, None, started=False, stopped=True))
                return

    def _advance(self) -> None:
        """Give the waiting ranks to a worker that suits them, or close the queue if nothing is left."""
        if self._shared.is_leaving:
            while self._waiting:
                self._drop(self._waiting[-1].launch_id)
        if self._is_listed:
            return
        waiting, worker = self._waiting, self._worker
        if worker is not None:
            # While others lack a worker it gets no more, or a stream of brief tasks could keep it for ever.
            is_wanted = self._shared.is_short
            if not worker.serving or (is_wanted and worker.busy):
                return  # the core is its own until it is released
            if not worker.busy and (is_wanted or not (waiting and worker.suits(waiting[0]))):
                self._pool.put_back(worker)
                worker = self._worker = None
        if worker is None and waiting and not (self._shared.is_short or self._failed_starts):
            start = waiting[0]
            # Most ranks need not wait their turn for a warm worker. Those of one job start together.
            if type(start.core_queue) is int or self._shared.resolve(start.setup).setup.size is None:
                worker = self._worker = self._pool.take_idle(start, self)
        if worker is not None:
            worker.feed(waiting)
        elif waiting:
            self._is_listed = True
            self._waiting_list.join(self)
        elif self._on_empty is not None:
            self._on_empty()
            self._on_empty = None
