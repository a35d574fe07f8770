"""A host for the real node agent. Its descriptors are real, and its processes and its clock are not."""

import errno
import os
import resource
import select
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from signal import SIGKILL
from typing import Any, NamedTuple, cast

from callsheet._model.resources import Host
from callsheet.backends.node.agent.fork import AgentDescriptors, connect_worker
from callsheet.backends.node.agent.machine import Machine
from callsheet.backends.node.agent.memory.host import HostMemory
from callsheet.backends.node.worker.descriptors import Inheritance, WorkerDescriptors
from callsheet.backends.node.worker.setup import ResolvedSetup
from callsheet.backends.system.processes import Death, Process, Reaped
from callsheet.backends.system.reactor import Callback, Deferring, Reactor
from callsheet.testing._simulator.clusters.ranks import Rank
from callsheet.testing._simulator.parts import PORT_NUMBER
from callsheet.testing._simulator.stage import SimulatedStage

FIRST_PID = 2**22 + 1
"""Linux has no process with such an id, so a call that is not simulated reaches none."""
_NO_USAGE = resource.struct_rusage((0,) * resource.struct_rusage.n_sequence_fields)


class AgentTimer(NamedTuple):
    host: str
    purpose: str
    number: int

    @property
    def is_periodic(self) -> bool:
        return self.purpose == "WorkerWatch.expect_start"


class SimulatedReactor(Deferring):
    """Like a `Reactor`, but the simulator chooses which of the callbacks that are due comes next."""

    def __init__(self, stage: SimulatedStage, host: str) -> None:
        super().__init__()
        self._stage, self._host = stage, host
        self.now = stage.now
        self.readers: dict[int, Callback] = {}
        self._poller = select.poll()
        self._timers: dict[AgentTimer, tuple[Callback, Any]] = {}
        self._timers_made = 0

    def watch(self, fd: int, readable: Callback, writable: Callback | None = None) -> None:
        assert writable is None, "no simulated message is large enough to fill a socket"
        self.readers[fd] = readable
        self._poller.register(fd, select.POLLIN)

    def unwatch(self, fd: int) -> None:
        if self.readers.pop(fd, None):
            self._poller.unregister(fd)

    def readable(self) -> list[int]:
        return [fd for fd, _ in self._poller.poll(0)]

    def after(self, seconds: float, callback: Callback) -> "_Timer":
        self._timers_made += 1
        purpose = getattr(callback, "func", callback).__qualname__.partition(".<")[0]
        message = AgentTimer(self._host, purpose, self._timers_made)
        self._timers[message] = callback, self._stage.after(seconds, self._stage.backend, message)
        return _Timer(self, message)

    def fire(self, message: AgentTimer) -> None:
        if message in self._timers:
            callback, _ = self._timers.pop(message)
            callback()

    def cancel(self, *messages: AgentTimer) -> None:
        """Without messages, cancel all."""
        for message in self._timers.keys() & messages if messages else list(self._timers):
            _, timer = self._timers.pop(message)
            timer.cancel()


class _Timer(NamedTuple):
    reactor: SimulatedReactor
    message: AgentTimer

    def cancel(self) -> None:
        self.reactor.cancel(self.message)


@dataclass(slots=True, eq=False)
class SimulatedProcess:
    pid: int
    parent: int
    name: str
    rank: Rank | None = None
    """The one whose code it runs."""
    left_by: Rank | None = None
    signal: int = 0
    """One that will end it, unless its rank is deaf to that."""
    exit_code: int | None = None

    @property
    def is_doomed(self) -> bool:
        return self.exit_code is None and bool(self.signal) and (self.rank is None or self.rank.doomed)


class ProcessTable:
    """The kernel's, as one agent sees it. A process stays in it until its parent has reaped it."""

    def __init__(self, on_signal: Callable[[SimulatedProcess, int], None]) -> None:
        self._on_signal = on_signal
        self.by_id: dict[int, SimulatedProcess] = {}
        self._last_pid = FIRST_PID

    def add(self, parent: int, name: str) -> SimulatedProcess:
        self._last_pid += 1
        process = self.by_id[self._last_pid] = SimulatedProcess(self._last_pid, parent, name)
        return process

    def end(self, process: SimulatedProcess, exit_code: int) -> None:
        process.exit_code = exit_code
        for child in self.by_id.values():
            if child.parent == process.pid:
                child.parent = FIRST_PID

    @property
    def has_news(self) -> bool:
        return any(each.parent == FIRST_PID and each.exit_code is not None for each in self.by_id.values())

    def child_ids(self, pid: int) -> Sequence[int]:
        return [each.pid for each in self.by_id.values() if each.parent == pid]

    def descendants(self, pid: int) -> list[Process]:
        return self.identify(self.child_ids(pid))  # none has a child of its own

    def identify(self, pids: Iterable[int]) -> list[Process]:
        return [Process(pid, 0) for pid in sorted(pids) if pid in self.by_id]

    def send_signal(self, processes: Iterable[Process], number: int) -> None:
        for process in processes:
            if process.pid in self.by_id:
                self.signal_child(process.pid, number)

    def signal_child(self, pid: int, number: int) -> None:
        if (process := self.by_id[pid]).exit_code is None:  # one that has been reaped could be a stranger
            self._on_signal(process, number)

    def kill_tree(self, root: Process) -> None:
        self.send_signal([root, *self.descendants(root.pid)], SIGKILL)

    def reap(self, on_stop: Callable[[int, int | None], None] | None = None) -> Reaped:
        children = [self.by_id[pid] for pid in self.child_ids(FIRST_PID)]
        deaths = {
            each.pid: Death(each.exit_code, _NO_USAGE) for each in children if each.exit_code is not None
        }
        for pid in deaths:
            del self.by_id[pid]
        return Reaped(deaths, len(deaths) < len(children))


class _NoCgroups(HostMemory):
    def __init__(self) -> None:
        self.total = 0

    def claim_kill(self, since: float) -> bool:
        return False

    def group_for(self, worker: int) -> None:
        return None


class SimulatedMachine(Machine):
    def __init__(
        self,
        stage: SimulatedStage,
        host: Host,
        table: ProcessTable,
        start_worker: Callable[[WorkerDescriptors, ResolvedSetup, Inheritance], SimulatedProcess],
    ) -> None:
        self.settings, self.pid, self.cores = stage.settings, FIRST_PID, host.cores
        self.turns = SimulatedReactor(stage, host.name)
        self.reactor = cast(Reactor, self.turns)
        self.processes = self.table = table
        self.memory = _NoCgroups()
        self.descriptor_limits = (0, 0)
        self._start_worker = start_worker
        self.most_workers: int | None = None
        """Beyond it, only one more can be had, out of what is kept spare."""
        self.sources: dict[int, str] = {}
        """What the agent does when it reads each descriptor, in the words of a story."""

    def start_worker(
        self, resolved: ResolvedSetup, inheritance: Inheritance
    ) -> tuple[int, socket.socket, AgentDescriptors]:
        pid, sock, fds = connect_worker(lambda given: self._start_worker(given, resolved, inheritance).pid)
        name = self.table.by_id[pid].name
        self.sources[sock.fileno()] = f"hears {name}"
        for pipe in ("stdout", "stderr", "answers", "faults"):
            self.sources[getattr(fds, pipe)] = f"reads the {pipe} of {name}"
        return pid, sock, fds

    @contextmanager
    def leaving_spare(self, descriptors: int, processes: int) -> Iterator[None]:
        is_from_spare = processes < self.settings.spare_processes
        if self.most_workers and len(self.table.child_ids(FIRST_PID)) >= self.most_workers + is_from_spare:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        yield

    def watch_children(self, on_news: Callable[[], None]) -> None:
        self.on_news_of_children = on_news

    def watch_memory(
        self, workers: Callable[[], Iterable[Any]], give_up_idle: Callable[[Any], None]
    ) -> Callable[[bool], None]:
        self.workers = workers
        return lambda is_measured: None

    def on_sigterm(self, handler: Callable[[], None]) -> None:
        pass  # no batch job ends here

    def hold_port(self) -> tuple[int, Callable[[], None]]:
        return PORT_NUMBER, lambda: None

    def close(self) -> None:
        """Close what the agent's exit would."""
        for worker in self.workers():
            worker.close_descriptors()
