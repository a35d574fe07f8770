"""Signalling a worker with all that is below it, and killing what a dead worker leaves.

A living worker adopts its own orphans. When it dies they pass to the agent, and nothing then shows whose they
were. So each tree remembers the processes that it has signalled, and an orphan that no tree knows holds up
every worker that has just died.
"""

import signal
from collections.abc import Collection, Iterable, Set

from callsheet.backends.node.agent.machine import Processes
from callsheet.backends.system.processes import Process, one_scan


class ProcessTree:
    def __init__(self, processes: Processes, worker: int, is_program: bool) -> None:
        self._processes = processes
        self.worker = worker
        self.is_program = is_program
        self.has_worker = True
        """False once the worker has been reaped, when its id is no longer its own."""
        self.remains: set[Process] = set()
        """Descendants that must be dead before the worker is released."""
        self.spared: set[Process] = set()
        """Those of them that were asked to stop and may take their time."""
        self.spares_strangers = False
        """Whether that holds too for orphans that were not known when the worker died."""

    def signal(self, number: int) -> None:
        # Parents first, or one could see its child die and carry on as if nothing had been asked of it.
        below = self._below()
        self.remains.update(below)
        self.spared = set() if number == signal.SIGKILL else set(below)
        self.spares_strangers &= number != signal.SIGKILL
        # A command's worker must outlive the command, to say how it ended.
        if number == signal.SIGKILL or not self.is_program:
            self.signal_worker(number)
        self._processes.send_signal(below, number)

    def spare(self) -> None:
        """Someone else has asked them all to stop. If the worker dies of that, the rest keep their grace."""
        below = self._below()
        self.remains.update(below)
        self.spared = set(below)
        self.spares_strangers = True  # the worker may be dead already, and not yet reaped

    def stop_sparing(self) -> None:
        if self.has_worker:
            self.spared.clear()
            self.spares_strangers = False
        else:
            self.signal(signal.SIGKILL)

    def signal_worker(self, number: int) -> None:
        if self.has_worker:
            self._processes.signal_child(self.worker, number)

    def signal_member(self, pid: int, number: int) -> None:
        """Signal one process, unless it has ended. Its id may then be a stranger's."""
        if pid == self.worker:
            self.signal_worker(number)
        else:
            self._processes.send_signal([process for process in self._below() if process.pid == pid], number)

    def end_below(self, python: int | None, last_signal: int) -> None:
        """Keep all below the worker from running on. A Python among them writes its stack, and then dies."""
        below = self._below()
        writers = [process for process in below if process.pid == python]
        self._processes.send_signal(writers, last_signal)
        # A shell that died now would take its Python with it, before that had written anything.
        others = [process for process in below if process.pid != python]
        self._processes.send_signal(others, signal.SIGSTOP if writers else signal.SIGKILL)

    def _below(self) -> dict[Process, None]:
        found = self._processes.descendants(self.worker) if self.has_worker else ()
        return dict.fromkeys([*found, *self.remains])


class Orphans:
    """The agent's children that are not workers. Each is looked at once, however many deaths follow."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._by_id: dict[int, Process] = {}
        self._living: set[Process] = set()

    def hold_up(self, tree: ProcessTree) -> bool:
        return not self._living.isdisjoint(tree.remains)

    def forget(self, reaped: Iterable[int]) -> None:
        for pid in self._by_id.keys() & reaped:
            self._living.remove(self._by_id.pop(pid))

    def adopt(self, pids: Set[int], dead: Collection[ProcessTree]) -> None:
        """Kill those that are new, unless they have the rest of a grace period."""
        new = set(self._processes.identify(pids - self._by_id.keys()))
        if not new:
            return
        self._by_id.update((orphan.pid, orphan) for orphan in new)
        self._living |= new
        known = {orphan for tree in dead for orphan in tree.remains & new}
        spared = {orphan for tree in dead for orphan in tree.spared & new}
        if strangers := new - known:
            for tree in dead:
                tree.remains |= strangers
                if tree.spares_strangers:
                    spared |= strangers
        with one_scan():
            for orphan in new - spared:
                self._processes.kill_tree(orphan)
