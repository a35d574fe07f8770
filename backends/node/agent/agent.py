"""The node agent: the application's hands on one host. It runs no user code."""

import os
import socket
from collections.abc import Hashable
from functools import partial
from typing import Any

from callsheet._model.facts import Alive, Inspected, LaunchFailed, Withdrawn
from callsheet._model.requests import Ping, Withdraw
from callsheet._model.settings import Settings
from callsheet.backends.node.agent.core_queue import CoreQueue
from callsheet.backends.node.agent.pool import Pool
from callsheet.backends.system import linux
from callsheet.backends.system.processes import kill_descendants
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.frames import Channel, WireError
from callsheet.backends.wire.messages import (
    Greeting,
    InspectRank,
    ModuleTexts,
    PortReserved,
    ReleasePort,
    ReservePort,
    SignalRank,
)


class Agent:
    """Serves until its link to the application closes, and then kills everything."""

    def __init__(
        self, link: int, lifeline: int, application: int, host: str, settings: Settings, remote: bool
    ) -> None:
        linux.adopt_orphans()
        os.chdir("/")  # so as not to keep the application's first directory busy
        os.dup(link)  # held until exit: the application takes the link's end to mean that all is dead
        self._host = host
        self._settings = settings
        self._serving = True
        self._reactor = Reactor()
        self._link = Channel(
            self._reactor, socket.socket(fileno=link), settings.frame_bytes, self._on_messages, self._quit
        )
        self._pool = Pool(self._reactor, self._link, settings, dict(os.environ) if remote else None)
        self._core_queues: dict[Hashable, CoreQueue] = {}
        self._ports: dict[int, socket.socket] = {}
        self._watch_end(lifeline)
        try:
            # The link alone would stay open in any fork of the application.
            self._watch_end(linux.open_pidfd(application))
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
            self._pool.shut_down()
        finally:
            kill_descendants()

    def _watch_end(self, fd: int) -> None:
        def ended() -> None:
            self._reactor.unwatch(fd)
            self._quit(None)

        self._reactor.watch(fd, ended)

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
            if type(message) is tuple:
                key = message[1]
                if key not in core_queues:
                    core_queues[key] = CoreQueue(
                        self._pool, self._link, self._reactor, partial(core_queues.pop, key)
                    )
                core_queues[key].add(message)
            else:
                self._on_request(message)

    def _on_request(self, message: object) -> None:
        match message:
            case SignalRank(attempt, key, number, stopping):
                if key in self._core_queues:
                    self._core_queues[key].signal(attempt, number, stopping)
            case InspectRank(attempt, key, rank):
                if key not in self._core_queues or not self._core_queues[key].inspect(attempt):
                    self._link.send(Inspected(attempt, rank, ""))
            case Withdraw(_, key):
                self._link.send(
                    Withdrawn(self._core_queues[key].withdraw() if key in self._core_queues else (), key)
                )
            case ModuleTexts(edition, texts):
                self._pool.texts.setdefault(edition, []).extend(texts)
            case Ping():
                self._link.send(Alive(self._host))
            case ReservePort(attempt):
                self._reserve_port(attempt)
            case ReleasePort(attempt):
                if attempt in self._ports:
                    self._ports.pop(attempt).close()

    def _reserve_port(self, attempt: int) -> None:
        """Hold a port without listening on it. The kernel then gives it to nobody else, while the job's
        own server, which asks for it by number with SO_REUSEADDR, can still have it."""
        try:
            holder = self._ports[attempt] = socket.socket()
            holder.bind(("", 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        except OSError as error:
            self._link.send(LaunchFailed(attempt, None, f"no port could be reserved for its ranks: {error}"))
        else:
            self._link.send(PortReserved(attempt, holder.getsockname()[1]))
