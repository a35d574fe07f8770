"""An agent's workers: making them, keeping some warm, and seeing that the dead leave nothing behind.

This is the only place in the agent that reaps while it serves. A process id cannot be used again until its
process has been reaped, so a worker that the pool has not called dead can be signalled by its id safely.
"""

import os
import select
import signal
import time
from collections.abc import Callable

from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.node.agent.worker_process import Owner, WorkerProcess
from callsheet.backends.system import processes
from callsheet.backends.system.allocation import this_host
from callsheet.backends.wire.messages import StartRank


class Pool:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._living: dict[int, WorkerProcess] = {}  # by process id
        self._idle: list[WorkerProcess] = []  # the one that has been idle longest comes first
        self._dead: list[WorkerProcess] = []  # until their descendants are dead too
        self._making_room: set[WorkerProcess] = set()
        self._waiting_for_room: list[Callable[[], None]] = []
        self._cores = this_host("").cores
        self._most_busy = 0  # which is more than the cores if the runtime oversubscribes them

        # The handler does nothing, but with one in place Python writes to the pipe, and wakes the reactor.
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        shared.reactor.watch(self._signals, self._reap)

    def take(self, start: StartRank, owner: Owner) -> WorkerProcess:
        """Return the most recently used idle worker that suits the rank, or else a new one."""
        for worker in reversed(self._idle):
            if worker.suits(start):
                self._idle.remove(worker)
                break
        else:
            worker = WorkerProcess(self._shared, self._shared.resolve(start.setup))
            self._living[worker.pid] = worker
        worker.owner = owner
        self._most_busy = max(self._most_busy, len(self._living) - len(self._idle))
        return worker

    def put_back(self, worker: WorkerProcess) -> None:
        worker.owner = None
        if worker.fresh:
            worker.retire()
            return
        self._idle.append(worker)
        most_idle = self._shared.settings.idle_workers_per_core * max(self._cores, self._most_busy)
        if len(self._idle) > most_idle:
            self._idle.pop(0).retire()

    def make_room(self, then: Callable[[], None]) -> bool:
        """Give up the idle workers' processes and descriptors, and call `then` once they are gone.

        Returns False if there are none.
        """
        while self._idle:
            worker = self._idle.pop()
            self._making_room.add(worker)
            worker.retire()
        if self._making_room:
            self._waiting_for_room.append(then)
        return bool(self._making_room)

    def shut_down(self) -> None:
        """Let idle workers run their exit handlers, within the time for that."""
        for worker in self._idle:
            worker.retire()
        until = time.monotonic() + self._shared.settings.exit_timeout
        while self._living and (left := until - time.monotonic()) > 0:
            self._shared.reactor.poll(left)

    def _reap(self) -> None:
        os.read(self._signals, select.PIPE_BUF)
        deaths = processes.reap().deaths
        for pid in deaths.keys() & self._living.keys():
            worker = self._living.pop(pid)
            if worker in self._idle:
                self._idle.remove(worker)
            self._dead.append(worker)
            worker.died(deaths[pid])
        if self._dead:  # also when only an orphan died, which may have been the last of some worker's
            self._release_dead()

    def _release_dead(self) -> None:
        """Kill the orphans of dead workers, and release each worker that has none left."""
        orphans = self._find_orphans()
        for orphan in orphans:
            self._deal_with(orphan)
        for worker in [worker for worker in self._dead if worker.remains.isdisjoint(orphans)]:
            self._dead.remove(worker)
            self._making_room.discard(worker)
            worker.release()
        while self._waiting_for_room and not self._making_room:
            self._waiting_for_room.pop()()

    def _find_orphans(self) -> list["processes.Process"]:
        """A living worker adopts its own orphans, so any other child of the agent is a dead worker's."""
        if all(worker.left_nothing for worker in self._dead):
            return []  # the search reads all of /proc
        children = processes.descendants(os.getpid(), recursive=False)
        return [child for child in children if child.pid not in self._living]

    def _deal_with(self, orphan: "processes.Process") -> None:
        parents = [worker for worker in self._dead if orphan in worker.remains]
        if not parents:
            for worker in self._dead:
                worker.remains.add(orphan)  # it could be any one's, so they all wait for it
        if not any(orphan in worker.spared for worker in parents):  # else it has the rest of its grace
            processes.send_signal([orphan, *processes.descendants(orphan.pid)], signal.SIGKILL)
