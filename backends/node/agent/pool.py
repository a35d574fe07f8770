"""An agent's workers: making them, keeping some warm, and releasing the dead once nothing of them is left.

This is the only place in the agent that reaps while it serves. A process id cannot be used again until its
process has been reaped, so a worker that the pool has not called dead can be signalled by its id safely.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

from callsheet.backends.node.agent.process_tree import Orphans
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.node.agent.worker_process import Owner, WorkerProcess
from callsheet.backends.system import limits
from callsheet.backends.wire import store
from callsheet.backends.wire.messages import StartRank

_MOST_SPARE_SHARE = 8  # under a low limit, no more than one descriptor in this many is kept spare
_OWN_THREADS = 2  # a worker has a probe and may open a line, or else it starts a program


class Pool:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._processes = shared.machine.processes
        self._living: dict[int, WorkerProcess] = {}  # by process id
        self._idle: dict[WorkerProcess, None] = {}  # the one that has been idle longest comes first
        self._dead: list[WorkerProcess] = []  # until their descendants are dead too
        self._orphans = Orphans(self._processes)
        self._making_room: set[WorkerProcess] = set()
        self._from_spare: set[WorkerProcess] = set()
        self.on_death: Callable[[WorkerProcess], None] = lambda worker: None
        """Called before the worker's orphans are looked for."""
        self._cores = shared.machine.cores
        self._most_busy = 0  # which is more than the cores if the runtime oversubscribes them
        shared.on_work = shared.machine.watch_memory(lambda: self.workers, self._give_up_idle)
        shared.machine.watch_children(self._on_news_of_children)

    @property
    def workers(self) -> Iterator[WorkerProcess]:
        """All that have not been released. One that is lent counts only if it is a living service."""
        living = (each for each in self._living.values() if each.busy or not each.pause.is_on)
        return itertools.chain(living, (each for each in self._dead if not each.pause.is_on))

    @property
    def uses_spare(self) -> bool:
        return bool(self._from_spare)

    def take_idle(self, start: StartRank, owner: Owner | None) -> WorkerProcess | None:
        """Return the most recently used idle worker that suits the rank."""
        for worker in reversed(self._idle):
            if worker.suits(start):
                del self._idle[worker]
                return self._hand_over(worker, owner)
        return None

    def make(self, start: StartRank, owner: Owner, siblings: int, from_spare: bool) -> WorkerProcess:
        """Fork a worker, or raise `OSError` if that would leave too little for the tasks that run already.

        They may start processes and threads, open a line, or return a large value. With `from_spare`, only
        what the workers themselves need is left. `siblings` of them have yet to start their ranks.
        """
        shared, settings, count = self._shared, self._shared.settings, len(self._living) + 1
        spare_descriptors = max(count - shared.lines, 0)
        spare_processes = min(count, _OWN_THREADS) + siblings
        if not from_spare:
            spare_descriptors += min(
                settings.spare_descriptors, limits.most_descriptors() // _MOST_SPARE_SHARE
            )
            receiver = shared.link.receiver
            if receiver.has_had_files:  # more come with the tasks that wait, whether there is room or not
                spare_descriptors += max(store.most_files(settings) - len(receiver.files), 0)
            spare_processes += settings.spare_processes * count
        resolved = shared.resolve(start.setup)
        with shared.machine.leaving_spare(spare_descriptors, spare_processes):
            worker = WorkerProcess(shared, resolved)
        self._living[worker.pid] = worker
        if from_spare:
            self._from_spare.add(worker)
        return self._hand_over(worker, owner)

    def put_back(self, worker: WorkerProcess) -> None:
        worker.owner = None
        if worker.fresh or worker in self._from_spare:
            worker.retire()
            return
        self._idle[worker] = None
        most_idle = self._shared.settings.idle_workers_per_core * max(self._cores, self._most_busy)
        if len(self._idle) > most_idle:
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            oldest.retire()
        if self._shared.is_short:
            self._shared.on_room()

    def make_room(self) -> bool:
        """Give up the idle workers' processes and descriptors, and return whether any are still to go."""
        while self._idle:
            worker, _ = self._idle.popitem()
            self._making_room.add(worker)
            worker.retire()
        lent = [each for each in (*self._living.values(), *self._dead) if each.pause.is_on]
        for worker in lent:
            worker.pause.run_after(self._shared.on_room)
        return bool(self._making_room or lent)

    def shut_down(self) -> None:
        """Let idle workers run their exit handlers, within the time for that."""
        self.make_room()
        until = time.monotonic() + self._shared.settings.exit_timeout
        while self._living and (left := until - time.monotonic()) > 0:
            self._shared.reactor.poll(left)

    def _give_up_idle(self, worker: WorkerProcess) -> None:
        """Its memory is needed at once, so it gets no time for exit handlers."""
        self._idle.pop(worker, None)
        worker.kill()

    def _hand_over(self, worker: WorkerProcess, owner: Owner | None) -> WorkerProcess:
        worker.owner = owner
        if (busy := len(self._living) - len(self._idle)) > self._most_busy:
            self._most_busy = busy
        return worker

    def _on_news_of_children(self) -> None:
        self._reap()
        # This runs too when only an orphan died, which may have been the last of some worker's.
        while not all(worker.left_nothing for worker in self._dead):
            children = set(self._processes.child_ids(self._shared.machine.pid))
            if not self._reap():  # else the list may have the orphans of a worker not known to be dead
                self._orphans.adopt(children - self._living.keys(), [worker.tree for worker in self._dead])
                break
        dead, self._dead = self._dead, []
        for worker in dead:
            if worker.pause.is_on:
                self._dead.append(worker)
                worker.pause.run_after(partial(self._shared.reactor.defer, self._on_news_of_children))
            elif self._orphans.hold_up(worker.tree):
                self._dead.append(worker)
            else:
                self._release(worker)

    def _reap(self) -> bool:
        """Return whether any child had died."""
        stops: dict[int, int | None] = {}
        deaths = self._processes.reap(stops.__setitem__).deaths
        self._orphans.forget(deaths)
        for pid, death in deaths.items():
            if worker := self._living.pop(pid, None):
                self._idle.pop(worker, None)
                self._dead.append(worker)
                worker.died(death)
                self.on_death(worker)
        for pid, number in stops.items():  # only now, since a stopped worker may be killed by its id
            if worker := self._living.get(pid):
                worker.pause.run_after(partial(self._note_stop, worker, number))
        return bool(deaths)

    def _note_stop(self, worker: WorkerProcess, number: int | None) -> None:
        if worker.pid in self._living:
            worker.watch.on_continued() if number is None else worker.watch.on_stopped(number)

    def _release(self, worker: WorkerProcess) -> None:
        self._making_room.discard(worker)
        self._from_spare.discard(worker)
        worker.release()
        if self._shared.is_short:
            self._shared.on_room()
