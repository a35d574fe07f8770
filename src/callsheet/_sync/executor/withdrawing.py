"""Taking back calls that have not started, for `Future.cancel`.

`Future.cancel()` may succeed only if the call never runs. Holding calls back until a worker is free would
make that easy, and cost a round trip per call. So all go to the runtime at once, and `cancel` asks for
one back, even from a worker's own queue.
"""

from typing import NamedTuple

from callsheet._model.facts import HostLost, Withdrawn
from callsheet._model.requests import Launch
from callsheet.actors import Submitter
from callsheet.actors.actor import Address, Stage
from callsheet.actors.messages import Cancel
from callsheet.actors.submitter.queues import JobQueue


class CancelUnstarted(NamedTuple):
    """Cancel those of the tasks that are sure never to start, and tell `asker` `UnstartedCanceled`."""

    tasks: list[int]
    asker: Address
    question: int


class UnstartedCanceled(NamedTuple):
    tasks: list[int]
    question: int


class _Request(NamedTuple):
    message: CancelUnstarted
    wanted: set[int]
    canceled: list[int]
    core_queues: dict[int, str]
    """Those that have yet to give back what waits in them, with their hosts."""


class WithdrawingSubmitter(Submitter):
    def _join(self, stage: Stage) -> None:
        super()._join(stage)
        self._requests: list[_Request] = []

    def on_cancel_unstarted(self, message: CancelUnstarted) -> None:
        request = _Request(message, set(message.tasks), [], {})
        for task in message.tasks:
            where = self._where.get(task)
            if isinstance(where, Launch) and where.core_queue in self._bookings.backed_up:
                core_queue = self._bookings.backed_up[where.core_queue]
                if self._bookings.is_up(core_queue.host):  # else it would never answer
                    request.core_queues[core_queue.id] = core_queue.host
                    self._withdraw(core_queue)
        self._requests.append(request)
        self._cancel_queued(request, message.tasks)
        self._answer()

    def on_withdrawn(self, message: Withdrawn) -> None:
        jobs = [self._launches[launch_id].job for launch_id in message.attempts]
        super().on_withdrawn(message)  # which puts them back in the submitter's own queues
        for request in self._requests:
            # A later attempt belongs to a call that has run.
            self._cancel_queued(
                request, [job.id for job in jobs if job.id in request.wanted and job.attempt == 1]
            )
            if message.core_queue is not None:
                request.core_queues.pop(message.core_queue, None)
        self._answer()

    def on_host_lost(self, message: HostLost) -> None:
        super().on_host_lost(message)
        for request in self._requests:
            for core_queue, host in list(request.core_queues.items()):
                if host == message.host:  # it will never answer
                    del request.core_queues[core_queue]
        self._answer()

    def _cancel_queued(self, request: _Request, tasks: list[int]) -> None:
        for task in tasks:
            if isinstance(self._where.get(task), JobQueue):
                self.on_cancel(Cancel(task))
                request.canceled.append(task)

    def _answer(self) -> None:
        for request in self._requests:
            if not request.core_queues:
                request.message.asker.tell(UnstartedCanceled(request.canceled, request.message.question))
        self._requests = [request for request in self._requests if request.core_queues]
