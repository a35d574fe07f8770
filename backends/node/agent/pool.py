"""An agent's workers: making them, keeping some warm, and seeing that the dead leave nothing behind."""

import os
import resource
import signal
import time
from collections.abc import Callable, Mapping

from callsheet._model.requests import ModuleText
from callsheet._model.settings import Settings
from callsheet.backends.node.agent.core_queue import CoreQueue
from callsheet.backends.node.agent.worker_process import WorkerProcess
from callsheet.backends.node.worker.descriptors import Inheritance
from callsheet.backends.node.worker.setup import profile_reader
from callsheet.backends.system import processes
from callsheet.backends.system.allocation import out_of_memory_kills, this_host
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.frames import Channel
from callsheet.backends.wire.messages import Run


class Pool:
    def __init__(
        self, reactor: Reactor, link: Channel, settings: Settings, host_env: Mapping[str, str] | None
    ) -> None:
        self.reactor = reactor
        self.link = link
        self.settings = settings
        self.read_profile = profile_reader(host_env)
        self.texts: dict[int, list[ModuleText]] = {}
        """The user's modules, by edition."""
        self.paused: set[WorkerProcess] = set()
        """Workers whose output is not being read, because the application is behind."""
        self._living: dict[int, WorkerProcess] = {}
        self._dead: list[WorkerProcess] = []
        self._idle: list[WorkerProcess] = []
        self._shedding: set[WorkerProcess] = set()
        self._waiting_for_room: list[Callable[[], None]] = []
        self._cores = this_host("").cores
        self._most_busy = 0
        self._memory_kills = out_of_memory_kills()
        link.on_caught_up = self._resume

        # A worker takes ten of the agent's descriptors. Tasks get the usual limit back.
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        self.inheritance = Inheritance(settings, host_env, limits, os.getpid())

        self._signals, ring = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(ring, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        reactor.watch(self._signals, self._on_signals)

    def take(self, run: Run, core_queue: CoreQueue) -> WorkerProcess:
        profile = self.read_profile(run[2])
        for worker in reversed(self._idle):
            if worker.suits(run):
                self._idle.remove(worker)
                break
        else:
            worker = WorkerProcess(self, profile)
            self._living[worker.pid] = worker
        worker.core_queue = core_queue
        self._most_busy = max(self._most_busy, len(self._living) - len(self._idle))
        return worker

    def put_back(self, worker: WorkerProcess) -> None:
        worker.core_queue = None
        if worker.fresh:
            worker.retire()
            return
        self._idle.append(worker)
        if len(self._idle) > self.settings.idle_workers_per_core * max(self._cores, self._most_busy):
            self._idle.pop(0).retire()

    def make_room(self, then: Callable[[], None]) -> bool:
        """Give up the idle workers' processes and descriptors, and call `then` once they are gone.

        Returns False if there are none.
        """
        while self._idle:
            self._shedding.add(worker := self._idle.pop())
            worker.retire()
        if self._shedding:
            self._waiting_for_room.append(then)
        return bool(self._shedding)

    def shut_down(self) -> None:
        """Let idle workers run their exit handlers, within the time for that."""
        for worker in self._idle:
            worker.retire()
        until = time.monotonic() + self.settings.exit_timeout
        while self._living and (left := until - time.monotonic()) > 0:
            self.reactor.poll(left)

    def killed_for_memory(self) -> bool:
        """Whether the kernel has made a kill for want of memory that no other death accounts for."""
        unexplained = out_of_memory_kills() > self._memory_kills
        self._memory_kills += unexplained
        return unexplained

    def sweep(self) -> None:
        """Kill the orphans of dead workers, and report each worker that has none left.

        A living worker adopts its own orphans, so a child of the agent that is no worker comes from a dead
        one. Those that were asked to stop have the rest of their grace.
        """
        orphans = []
        if any(not worker.left_nothing for worker in self._dead):
            orphans = [
                p for p in processes.descendants(os.getpid(), recursive=False) if p.pid not in self._living
            ]
        for orphan in orphans:
            owners = [worker for worker in self._dead if orphan in worker.remains]
            for worker in () if owners else self._dead:
                worker.remains.add(orphan)  # it could be any one's, so they all wait for it
            if not any(orphan in worker.spared for worker in owners):
                processes.send_signal([orphan, *processes.descendants(orphan.pid)], signal.SIGKILL)
        for worker in [worker for worker in self._dead if worker.remains.isdisjoint(orphans)]:
            self._dead.remove(worker)
            self._shedding.discard(worker)
            worker.bury()
        while self._waiting_for_room and not self._shedding:
            self._waiting_for_room.pop()()

    def _on_signals(self) -> None:
        os.read(self._signals, 4096)
        codes, _ = processes.reap()
        for pid in codes.keys() & self._living.keys():
            worker = self._living.pop(pid)
            if worker in self._idle:
                self._idle.remove(worker)
            self._dead.append(worker)
            worker.died(*codes[pid])
        if self._dead:
            self.sweep()

    def _resume(self) -> None:
        while self.paused:
            self.paused.pop().watch_pipes()
