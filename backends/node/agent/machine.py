"""What an agent asks of its host, beyond reading and writing descriptors.

The rest of the agent only decides. The race explorer gives it a machine whose processes and clock are
simulated, and so runs those very decisions.
"""

import os
import resource
import select
import signal
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from callsheet._model.settings import Settings
from callsheet.backends.node.agent.fork import AgentDescriptors, fork_worker
from callsheet.backends.node.agent.memory.host import HostMemory
from callsheet.backends.node.agent.memory.watch import MemoryWatch, Worker
from callsheet.backends.node.worker.descriptors import Inheritance
from callsheet.backends.node.worker.setup import ResolvedSetup
from callsheet.backends.system import limits, linux, processes
from callsheet.backends.system.allocation import this_host
from callsheet.backends.system.processes import Process, Reaped
from callsheet.backends.system.reactor import Reactor


class Processes(Protocol):
    """As in `system/processes.py`."""

    def child_ids(self, pid: int) -> Sequence[int]: ...

    def descendants(self, pid: int) -> list[Process]: ...

    def identify(self, pids: Iterable[int]) -> list[Process]: ...

    def send_signal(self, processes: Iterable[Process], number: int) -> None: ...

    def signal_child(self, pid: int, number: int) -> None: ...

    def kill_tree(self, root: Process) -> None: ...

    def reap(self, on_stop: Callable[[int, int | None], None] | None = None) -> Reaped: ...


class Machine:
    def __init__(self, settings: Settings) -> None:
        """Make this process fit to be an agent."""
        linux.adopt_orphans()
        processes.keep_spare_descriptor()
        os.chdir("/")  # so as not to keep the application's first directory busy
        self.settings = settings
        self.pid = os.getpid()
        self.cores = this_host("").cores
        self.reactor = Reactor()
        self.processes: Processes = processes
        self.memory = HostMemory(settings)
        # A worker takes ten of the agent's descriptors. Tasks get the usual limit back.
        self.descriptor_limits = _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def start_worker(
        self, resolved: ResolvedSetup, inheritance: Inheritance
    ) -> tuple[int, socket.socket, AgentDescriptors]:
        return fork_worker(resolved, inheritance)

    def leaving_spare(self, descriptors: int, processes: int) -> AbstractContextManager[None]:
        return limits.leaving_spare(descriptors, processes)

    def watch_children(self, on_news: Callable[[], None]) -> None:
        """Have the reactor call back when a child has died, stopped or continued."""
        signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

        def on_signal() -> None:
            os.read(signals, select.PIPE_BUF)
            on_news()

        # The handler does nothing, but with one in place Python writes to the pipe, and wakes the reactor.
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.reactor.watch(signals, on_signal)

    def watch_memory(
        self, workers: Callable[[], Iterable[Worker]], give_up_idle: Callable[[Any], None]
    ) -> Callable[[bool], None]:
        """Return what to call when a worker that had no ranks is given some."""
        watch = MemoryWatch(self.memory, self.reactor, self.settings, self.cores, workers, give_up_idle)
        return watch.note_start

    def on_sigterm(self, handler: Callable[[], None]) -> None:
        signal.signal(signal.SIGTERM, lambda *_: handler())

    def hold_port(self) -> tuple[int, Callable[[], None]]:
        """Return a free port, and what lets it go."""
        holder = socket.socket()
        try:
            holder.bind(("", 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        except OSError:
            holder.close()
            raise
        _, port = holder.getsockname()
        return port, holder.close
