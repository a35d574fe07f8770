"""A future that follows a task, and the way that it takes a call back.

`Future.cancel()` may succeed only if the call never runs. Holding calls back until a worker is free would
make that easy, and cost a round trip per call. So all go to the runtime at once, and `cancel` asks for
one back, even from a worker's own queue.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from callsheet._model.facts import HostLost, Withdrawn
from callsheet._model.requests import Launch
from callsheet._runtime.handle import error_of
from callsheet.actors import Submitter
from callsheet.actors.actor import Stage
from callsheet.actors.messages import Cancel
from callsheet.actors.submitter.queues import JobQueue
from callsheet.actors.task import TaskActor
from callsheet.statemachine.lifecycle import State

if TYPE_CHECKING:
    from callsheet._sync.executor.pool import Pool


class CancelUnstarted(NamedTuple):
    """Cancel those of the tasks that are sure never to start. Call `granted` for each, then `answered`."""

    tasks: list[int]
    granted: Callable[[int], None]
    answered: Callable[[], None]


class _Request(NamedTuple):
    message: CancelUnstarted
    wanted: set[int]
    core_queues: dict[int, str]
    """Those that have yet to give back what waits in them, with their hosts."""


class WithdrawingSubmitter(Submitter):
    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        self._requests: list[_Request] = []

    def on_cancel_unstarted(self, message: CancelUnstarted) -> None:
        request = _Request(message, set(message.tasks), {})
        for task in message.tasks:
            where = self._where.get(task)
            if isinstance(where, Launch) and (
                core_queue := self._bookings.backed_up.get(where.core_queue or 0)
            ):
                request.core_queues[core_queue.id] = core_queue.host
                self._withdraw(core_queue)
        self._requests.append(request)
        self._cancel_queued(message, message.tasks)
        self._answer()

    def on_withdrawn(self, message: Withdrawn) -> None:
        jobs = [self._launches[attempt].job for attempt in message.attempts]
        super().on_withdrawn(message)
        for request in self._requests:
            unstarted = [job.id for job in jobs if job.id in request.wanted and job.attempt == 1]
            self._cancel_queued(request.message, unstarted)
            request.core_queues.pop(message.core_queue or 0, None)
        self._answer()

    def on_host_lost(self, message: HostLost) -> None:
        super().on_host_lost(message)
        for request in self._requests:
            for core_queue in [
                core_queue for core_queue, host in request.core_queues.items() if host == message.host
            ]:
                del request.core_queues[core_queue]
        self._answer()

    def _cancel_queued(self, message: CancelUnstarted, tasks: list[int]) -> None:
        for task in tasks:
            if isinstance(self._where.get(task), JobQueue):
                self.on_cancel(Cancel(task))
                message.granted(task)

    def _answer(self) -> None:
        for request in self._requests:
            if not request.core_queues:
                request.message.answered()
        self._requests = [request for request in self._requests if request.core_queues]


class TaskFuture(Future[Any]):
    """The runtime's thread moves it on, but a thread that cancels it runs its callbacks, as is usual."""

    def __init__(self, pool: Pool, task: TaskActor) -> None:
        super().__init__()
        self._pool = pool
        self._id = task.job.id
        self._handle = task.handle  # which keeps alive the classes that the outcome may refer to
        self._withdrawn = False
        self._notified = False
        self._cancelers = 0

    def cancel(self) -> bool:
        """Cancel the call unless it has started, and return whether it is cancelled."""
        if not (self.running() or self.done()):
            cancel_together(self._pool, [self])
        return self.cancelled()

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        super().add_done_callback(partial(self._pool.call_back, fn))

    def _start(self) -> None:
        with self._condition:
            if not self._withdrawn:
                self._notify()

    def _end(self, task: TaskActor, instead: Exception | None) -> None:
        with self._condition:
            self._withdrawn |= task.state is State.CANCELED and not self._notified and instead is None
        if self._withdrawn:
            if not self._cancelers:
                self._drop()
        else:
            self._start()
            if task.state is State.DONE:
                self.set_result(task.value)
            else:
                self.set_exception(instead or error_of(task))
        self._handle = None

    def _drop(self) -> None:
        try:
            super().cancel()
        finally:
            self._notify()

    def _notify(self) -> None:
        with self._condition:
            if not self._notified:
                self._notified = True
                self.set_running_or_notify_cancel()


def cancel_together(pool: Pool, futures: list[TaskFuture]) -> None:
    """Leave each future cancelled, running or done."""
    for future in futures:
        with future._condition:
            future._cancelers += 1
    try:
        pool.withdraw_and_wait(futures)
    finally:
        for future in futures:
            with future._condition:
                future._cancelers -= 1
                future._start()  # one that could not be had back is as good as running
        for future in futures:
            if future._withdrawn:
                future._drop()
