"""The node agent: it starts, watches and ends processes on one host, for the application.

It runs no user code and loads no task's pickle, so whatever a task does, the agent can still answer a ping,
kill the task and say how it ended. It has one thread, because workers are forks of it. It decides nothing
about tasks: the application says what runs on which core, and the agent reports facts.
"""

import os
import socket
from collections.abc import Hashable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from callsheet._model.facts import Alive, Inspected, Withdrawn
from callsheet._model.requests import Ping, Withdraw
from callsheet.backends.node.agent.core_queue import CoreQueue
from callsheet.backends.node.agent.pool import Pool
from callsheet.backends.node.agent.ports import Ports
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.system import linux
from callsheet.backends.system.processes import kill_descendants
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.channel import Channel
from callsheet.backends.wire.frames import WireError
from callsheet.backends.wire.messages import (
    AgentConfig,
    Greeting,
    InspectRank,
    ModuleTexts,
    ReleasePort,
    ReservePort,
    SignalRank,
    StartRank,
)
from callsheet.backends.wire.mpi import AnswerPmi, CloseMpiPorts, OpenMpiPort

if TYPE_CHECKING:
    from callsheet.backends.node.agent.mpi_ports import MpiPorts


class Agent:
    """Serves until its link closes, or its watchdog or the watchdog's parent dies. Then it kills all."""

    def __init__(self, config: AgentConfig, watchdog_pipe: int) -> None:
        """`watchdog_pipe` becomes readable when the watchdog dies."""
        linux.adopt_orphans()
        os.chdir("/")  # so as not to keep the application's first directory busy
        os.dup(config.link)  # held until exit: the application takes the link's end to mean that all is dead
        self._host = config.host
        self._serving = True
        self._reactor = Reactor()
        sock = socket.socket(fileno=config.link)
        self._link = Channel(self._reactor, sock, config.settings.frame_bytes, self._on_messages, self._quit)
        self._shared = Shared(self._reactor, self._link, config.settings, config.remote)
        self._pool = Pool(self._shared)
        self._core_queues: dict[Hashable, CoreQueue] = {}
        self._ports = Ports()
        self._quit_when_readable(watchdog_pipe)
        try:
            # The link alone would stay open in any fork of the application.
            self._quit_when_readable(linux.open_pidfd(config.parent))
        except ProcessLookupError:
            self._serving = False
        except OSError as error:
            os.write(2, f"The agent relies on its link alone, since pidfd_open failed: {error}\n".encode())

    def serve(self) -> None:
        try:
            self._link.send(Greeting())
            while self._serving:
                self._reactor.run_deferred()
                self._reactor.poll(None)
            # Running tasks were killed by `_quit`. Idle workers may exit in peace, and then the rest die.
            self._pool.shut_down()
        finally:
            kill_descendants()

    def _quit_when_readable(self, fd: int) -> None:
        def on_readable() -> None:
            self._reactor.unwatch(fd)
            self._quit(None)

        self._reactor.watch(fd, on_readable)

    def _quit(self, error: WireError | None) -> None:
        self._serving = False
        self._link.close()
        for core_queue in list(self._core_queues.values()):
            core_queue.abort()
        if error is not None:
            raise error

    def _on_messages(self, messages: list[Any]) -> None:
        core_queues = self._core_queues
        for message in messages:
            if type(message) is StartRank:
                (core_queues.get(message.core_queue) or self._open_queue(message.core_queue)).add(message)
            else:
                self._on_request(message)

    def _open_queue(self, key: Hashable) -> CoreQueue:
        on_empty = partial(self._core_queues.pop, key)
        core_queue = self._core_queues[key] = CoreQueue(self._shared, self._pool, on_empty)
        return core_queue

    def _on_request(self, message: object) -> None:
        # A core queue is gone as soon as it is empty, so a request that crossed a result may find none.
        match message:
            case SignalRank(launch_id, key, number, stopping):
                if core_queue := self._core_queues.get(key):
                    core_queue.signal(launch_id, number, stopping)
            case InspectRank(launch_id, key, rank):
                core_queue = self._core_queues.get(key)
                if core_queue is None or not core_queue.inspect(launch_id):
                    self._link.send(Inspected(launch_id, rank, ""))
            case Withdraw(_, key):
                core_queue = self._core_queues.get(key)
                self._link.send(Withdrawn(core_queue.withdraw() if core_queue else (), key))
            case ModuleTexts(edition, texts):
                self._shared.texts.setdefault(edition, []).extend(texts)
            case Ping():
                self._link.send(Alive(self._host))
            case ReservePort(launch_id):
                self._link.send(self._ports.reserve(launch_id))
            case ReleasePort(launch_id):
                self._ports.release(launch_id)
            case OpenMpiPort() | AnswerPmi() | CloseMpiPorts():
                self._mpi_ports.serve(message)

    @cached_property
    def _mpi_ports(self) -> "MpiPorts":
        from callsheet.backends.node.agent.mpi_ports import MpiPorts  # most programs never need it

        return MpiPorts(self._shared)
