"""The port on which each MPI rank's library asks for its world. It listens on loopback only.

A library that speaks PMI, as MPICH does, is answered by the application, which knows all the job's hosts.
One that speaks PMIx, as Open MPI does, is put through to its launcher, and only watched for an abort.
"""

import errno
import itertools
import os
import socket
import time
from collections.abc import Callable
from functools import partial

from callsheet._model.facts import LaunchFailed
from callsheet.backends.node.agent.pmix_abort import GREETING, AbortFinder
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.wire.mpi import (
    AnswerPmi,
    CloseMpiPorts,
    MpiPortOpened,
    MpiRequest,
    MpiUnserved,
    OpenMpiPort,
    PmiSaid,
    PmixAborted,
)

_PMIX_STATUS_BYTES = 4  # a server that accepts a client says more than this


class MpiPorts:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._ports: dict[int, dict[int, _Port]] = {}  # by launch id and rank

    def serve(self, request: MpiRequest) -> None:
        match request:
            case OpenMpiPort(launch_id, rank):
                try:
                    listener = socket.create_server(("127.0.0.1", 0))
                except OSError as error:
                    self._shared.link.send(LaunchFailed(launch_id, None, f"no port could be had: {error}"))
                    return
                self._ports.setdefault(launch_id, {})[rank] = _Port(self._shared, request, listener)
                self._shared.link.send(MpiPortOpened(launch_id, rank, listener.getsockname()[1]))
            case AnswerPmi(launch_id, rank, client, data):
                if port := self._ports.get(launch_id, {}).get(rank):
                    port.answer(client, data)
            case CloseMpiPorts(launch_id):
                for each in self._ports.pop(launch_id, {}).values():
                    each.close()


class _Stream:
    """A connection that never blocks. `on_data` gets empty bytes once, when the other side has gone."""

    def __init__(self, shared: Shared, sock: socket.socket, on_data: Callable[[bytes], None]) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.on_data = on_data
        self._reactor = shared.reactor
        self._read_bytes = shared.settings.line_bytes
        self._sock = sock
        self._unsent = bytearray()
        self._closing = False
        self._reactor.watch(sock.fileno(), self._read)

    @property
    def is_open(self) -> bool:
        return self._sock.fileno() >= 0

    def send(self, data: bytes) -> None:
        """Empty bytes close the connection, once the rest is sent."""
        if self.is_open:
            self._unsent += data
            self._closing |= not data
            self._write()

    def close(self) -> None:
        if self.is_open:
            self._reactor.unwatch(self._sock.fileno())
            self._sock.close()

    def _write(self) -> None:
        try:
            del self._unsent[: self._sock.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # reading finds the end, after whatever was last said
        if self._closing and not self._unsent:
            self.close()
        else:
            self._reactor.watch(self._sock.fileno(), self._read, self._write if self._unsent else None)

    def _read(self) -> None:
        # All of it, so that a program's hanging up is heard before the next program's first words.
        while self.is_open:
            try:
                data = self._sock.recv(self._read_bytes)
            except BlockingIOError:
                return
            except OSError:
                data = b""  # a reset, as from a process that was killed
            if not data:
                self.close()
            self.on_data(data)


class _Port:
    def __init__(self, shared: Shared, request: OpenMpiPort, listener: socket.socket) -> None:
        self._shared = shared
        self._launch_id, self._rank, self._pmix_server = request
        self._listener = listener
        self._numbers = itertools.count()
        self._streams: dict[int, _Stream] = {}
        listener.setblocking(False)
        shared.reactor.watch(listener.fileno(), self._accept)

    def answer(self, client: int, data: bytes) -> None:
        if stream := self._streams.get(client):
            stream.send(data)

    def close(self) -> None:
        self._shared.reactor.unwatch(self._listener.fileno())
        self._listener.close()
        for stream in self._streams.values():
            stream.close()

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            self._shared.reactor.unwatch(self._listener.fileno())
            self._report_unserved(f"its connection could not be accepted: {error}")
            return
        self._streams = {number: stream for number, stream in self._streams.items() if stream.is_open}
        client = next(self._numbers)
        self._streams[client] = _Stream(self._shared, sock, partial(self._on_first_data, client))

    def _on_first_data(self, client: int, data: bytes) -> None:
        stream = self._streams[client]
        stream.on_data = (
            self._put_through(stream) if data.startswith(GREETING) else partial(self._pmi, client)
        )
        stream.on_data(data)

    def _pmi(self, client: int, data: bytes) -> None:
        self._shared.link.send(PmiSaid(self._launch_id, self._rank, client, data, time.monotonic()))

    def _put_through(self, client: _Stream) -> Callable[[bytes], None]:
        """Return what is to get a PMIx client's bytes.

        A client that finds no server carries on as a world of one. So it is not hung up on, but left to
        wait until the application has stopped it. So is one that aborts, since a launcher that heard of it
        would make the other ranks fail too.
        """
        finder, heard = AbortFinder(), 0

        def from_client(data: bytes) -> None:
            if (code := finder.feed(data)) is not None:
                self._shared.link.send(PmixAborted(self._launch_id, self._rank, code, time.monotonic()))
            else:
                server.send(data)

        def from_server(data: bytes) -> None:
            nonlocal heard
            heard += len(data)
            if data or heard > _PMIX_STATUS_BYTES:
                client.send(data)
            else:
                self._report_unserved("its launcher's PMIx server has gone, or turned it away")

        if self._pmix_server is None:
            self._report_unserved(None)
            return lambda data: None
        try:
            sock = _start_connecting(self._pmix_server)
        except OSError as error:
            self._report_unserved(f"its launcher's PMIx server could not be reached: {error}")
            return lambda data: None
        server = self._streams[next(self._numbers)] = _Stream(self._shared, sock, from_server)
        return from_client

    def _report_unserved(self, error: str | None) -> None:
        self._shared.link.send(MpiUnserved(self._launch_id, self._rank, error, time.monotonic()))


def _start_connecting(address: tuple[str, int]) -> socket.socket:
    sock = socket.socket()
    sock.setblocking(False)
    if (code := sock.connect_ex(address)) not in (0, errno.EINPROGRESS):
        sock.close()
        raise OSError(code, os.strerror(code))
    return sock
