"""What an agent does when the batch job that it runs in is ended.

A batch system sends SIGTERM to a whole job, and the tasks may get it before the application does. The agent
survives it and says so at once, or a task that saves its work and exits with 0 would count as DONE. Some
systems signal only the relay, which then sends `Leave`, and the agent passes the signal on itself. Neither
waits for the application, which may be busy or already dead, while the batch system's SIGKILL draws near.
"""

import os
from collections.abc import Callable, Hashable, Mapping

from callsheet.backends.node.agent.core_queue import CoreQueue
from callsheet.backends.node.agent.pool import Pool
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.node.agent.worker_process import WorkerProcess
from callsheet.backends.system.allocation import is_in_batch_job
from callsheet.backends.wire.messages import JobSignalled


class JobEnd:
    def __init__(self, shared: Shared, pool: Pool, core_queues: Mapping[Hashable, CoreQueue]) -> None:
        self._shared = shared
        self._pool = pool
        self._core_queues = core_queues
        self._grace = shared.grace
        self._grace_ends = 0.0
        self.has_news = False
        """Set by the signal. `note_signal` must then come before anything else is sent."""
        shared.machine.on_sigterm(self._on_sigterm)
        pool.on_death = self._on_death

    def note_signal(self) -> None:
        self.has_news = False
        self._shared.link.send_first(JobSignalled())
        self._begin_grace()
        # Slurm signals a process below its own task only if it signals all of them.
        reached_all = "SLURM_JOB_ID" in os.environ
        for worker in self._pool.workers:
            if worker.busy:
                worker.tree.spare()
                worker.has_had_sigterm |= reached_all

    def leave(self) -> None:
        shared = self._shared
        if shared.is_leaving:
            return
        shared.is_leaving = True
        if not self._is_in_grace:
            self._begin_grace()
        queues = list(self._core_queues.values())
        for queue in queues:
            queue.withdraw_from_worker()
        for worker in list(self._pool.workers):
            worker.catch_up()  # so that the tasks which have ended keep their results
        shared.link.send(JobSignalled())
        for queue in queues:
            queue.ask_to_stop()

    def wait_out_grace(self, then: Callable[[], None]) -> bool:
        """The application has gone. Return whether ranks have grace left, after which `then` is called."""
        if self.has_news:
            self.note_signal()
        if (left := self._grace_ends - self._shared.reactor.now()) <= 0 or not self._core_queues:
            return False
        self.leave()
        self._shared.reactor.after(left, then)
        return True

    def _begin_grace(self) -> None:
        self._grace_ends = self._shared.reactor.now() + self._grace
        self._shared.reactor.after(self._grace + self._shared.settings.signal_seconds, self._forget_signal)

    def _on_sigterm(self) -> None:
        self.has_news = True

    @property
    def _is_in_grace(self) -> bool:
        return self.has_news or self._shared.reactor.now() < self._grace_ends

    def _on_death(self, worker: WorkerProcess) -> None:
        """A shell dies of the signal while its program saves, perhaps before the signal has come this far."""
        if not worker.busy or worker.is_being_stopped:
            return
        if self._is_in_grace or (worker.was_terminated and is_in_batch_job()):
            worker.tree.spares_strangers = True
            self._shared.reactor.after(self._shared.settings.signal_seconds, self._forget_signal)

    def _forget_signal(self) -> None:
        """Ranks that the application has not stopped by now are not being ended with their job."""
        if self._is_in_grace:
            return  # and a later timer is set
        for worker in self._pool.workers:
            if not worker.is_being_stopped:
                worker.has_had_sigterm = False
                worker.tree.stop_sparing()
