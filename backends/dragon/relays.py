"""The application's relays: starting, replacing and dismissing them. This is the part that blocks."""

import itertools
import logging
import os
import pickle
import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from callsheet._model.settings import Settings
from callsheet.backends.dragon import calls
from callsheet.backends.dragon.messages import Assignment, Dismiss, Farewell, Hello
from callsheet.backends.system.python import python_argv
from callsheet.backends.system.threads import in_thread
from callsheet.backends.wire.flow import MOST_IN_FLIGHT, Packet

logger = logging.getLogger("callsheet")

# The runtime's own deadline cannot name the node that is late, so ours comes a little before it.
_SHARE_OF_DEADLINE = 0.9


class Station:
    """The application's end of one relay."""

    def __init__(self, host: str, node: str) -> None:
        self.host = host
        self.node = node
        """Dragon's name for the host."""
        self.process: int | None = None
        self.hello: Future[Hello] = Future()
        self.unsent: queue.SimpleQueue[Packet | Dismiss] = queue.SimpleQueue()
        self.gone = False
        self.settled = threading.Event()
        """Set when it is gone, or no use waiting for."""

    def settle(self, gone: bool) -> None:
        self.gone |= gone
        self.settled.set()


class Fleet:
    """`on_mail` gets each packet, and the error if one cannot be sent. It is called from other threads."""

    def __init__(self, settings: Settings, on_mail: Callable[[Station, Packet | Exception], None]) -> None:
        self._settings = settings
        self._on_mail = on_mail
        self._stations: dict[int, Station] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._closed = False
        self._cluster = calls.within(settings.start_timeout, "list its nodes", calls.survey)
        nodes = len(self._cluster.nodes)
        inbox = partial(calls.Inbox, MOST_IN_FLIGHT * nodes, afar=nodes > 1)
        self._inbox = calls.within(settings.start_timeout, "make a queue", inbox)
        self._reading = in_thread("dragon-inbox", self._read)

    def open(self) -> list[Station]:
        nodes = self._cluster.nodes
        # Alone, Dragon calls the machine "localhost". A script's pins must not depend on its launcher.
        hosts = [socket.gethostname()] if len(nodes) == 1 else nodes
        starts = [
            in_thread("dragon-start", partial(self._start, host, node))
            for host, node in sorted(zip(hosts, nodes, strict=True))
        ]
        wait(starts)
        return [start.result() for start in starts]

    def replace(self, old: Station) -> Station:
        """Make sure that a relay has ended, with all that ran below it, and start another."""
        patience, process = self._settings.call_timeout, old.process
        assert process is not None
        old.unsent.put(Dismiss(kill=True))
        try:
            # Asked first, since a process that is killed may take a lock of Dragon's with it.
            running = calls.within(patience, "look up its agent", partial(calls.is_running, process))
            if running and not old.settled.wait(patience):
                calls.within(patience, "reach it", partial(calls.kill, process))
        except Exception:
            old.settle(gone=False)
            raise
        old.settle(gone=True)
        return self._start(old.host, old.node)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            stations = list(self._stations.values())
        for station in stations:
            station.unsent.put(Dismiss(kill=False))
        until = time.monotonic() + self._settings.close_timeout * _SHARE_OF_DEADLINE
        for station in stations:
            if not station.settled.wait(max(0, until - time.monotonic())):
                logger.warning("Host %s did not confirm that its processes have ended", station.host)
        if all(station.gone for station in stations):  # else one may yet write to the queue
            self._inbox.interrupt(self._settings.call_timeout)
            self._reading.result(self._settings.call_timeout)

    def _start(self, host: str, node: str) -> Station:
        station, number = Station(host, node), next(self._numbers)
        with self._lock:
            if self._closed:
                raise RuntimeError("the runtime is closing")
            self._stations = {key: kept for key, kept in self._stations.items() if not kept.gone}
            self._stations[number] = station
        here, me = node == self._cluster.here, self._cluster.me
        job = Assignment(number, host, me, self._inbox.address, tuple(os.environ), here, self._settings)
        argv = python_argv("callsheet.backends.dragon.relay_start", pickle.dumps(job).hex())
        try:
            if trouble := self._await_hello(station, argv).agent_trouble:
                raise RuntimeError(trouble)
        except Exception as error:
            if not station.hello.done():
                station.settle(gone=False)
            station.unsent.put(Dismiss(kill=True))
            raise RuntimeError(f"The node agent on {host} did not start: {error}") from error
        return station

    def _await_hello(self, station: Station, argv: list[str]) -> Hello:
        limit = self._settings.start_timeout * _SHARE_OF_DEADLINE
        until = time.monotonic() + limit
        process = station.process = calls.within(
            limit, "launch it", partial(calls.start_process, argv, station.node)
        )
        # Joining the process would be the event to wait for, but that turns garbage collection off.
        while (left := until - time.monotonic()) > 0:
            if wait([station.hello], min(left, self._settings.call_timeout)).done:
                return station.hello.result()
            if not calls.within(left, "look it up", partial(calls.is_running, process)):
                station.settle(gone=True)
                raise RuntimeError(
                    f"it exited, and the launcher shows its error. Every node needs {argv[0]} and callsheet."
                )
        raise TimeoutError(f"it was silent for {limit:g} s (Settings.start_timeout).")

    def _read(self) -> None:
        try:
            while (mail := self._inbox.get()) is not None:
                if station := self._stations.get(mail[0]):
                    for message in mail[1]:
                        self._sort(station, message)
        except Exception as error:
            for station in list(self._stations.values()):
                self._on_mail(station, error)
            raise
        self._inbox.close()

    def _sort(self, station: Station, message: Packet | Hello | Farewell) -> None:
        if isinstance(message, Packet):
            self._on_mail(station, message)
        elif isinstance(message, Hello):
            # A thread each, so that a dead node holds up nothing but its own messages.
            in_thread("dragon-outbox", partial(self._write, station, message.address))
            station.hello.set_result(message)
        else:
            station.settle(gone=True)

    def _write(self, station: Station, address: str) -> None:
        try:
            timeout = max(self._settings.host_timeout, self._settings.start_timeout)
            outbox = calls.Outbox(address, timeout, afar=station.node != self._cluster.here)
            try:
                outbox.forward(None, station.unsent, Dismiss)
            finally:
                outbox.close()
        except Exception as error:
            self._on_mail(station, error)
