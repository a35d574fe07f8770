"""The Dragon process on each node. It carries messages between the application and the agent."""

import queue
import signal
import socket
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from callsheet._model.facts import Exited, Output
from callsheet.backends.dragon import calls
from callsheet.backends.dragon.messages import (
    AgentDied,
    Assignment,
    Dismiss,
    Farewell,
    Hello,
    ReleaseStandIns,
    StartStandIns,
)
from callsheet.backends.dragon.placeholders import StandIns
from callsheet.backends.node.start import AgentProcess
from callsheet.backends.system.allocation import this_host
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.system.threads import in_thread
from callsheet.backends.wire.flow import MOST_IN_FLIGHT, Link, Packet
from callsheet.backends.wire.frames import Receiver, WireError, send_blocking
from callsheet.backends.wire.messages import SignalRank
from callsheet.backends.wire.payloads import Blob

_SMALL_MESSAGE_BYTES = 64


class Relay:
    """Decides on its main thread. Each thing that can block has another: reading, and the two writings."""

    def __init__(self, job: Assignment, agent: AgentProcess) -> None:
        self._job = job
        self._settings = settings = job.settings
        self._agent: AgentProcess | None = agent
        self._socket = agent.socket
        self._receiver = Receiver(agent.socket, settings.frame_bytes)
        self._reactor = Reactor()
        self._inbox = calls.within(
            settings.start_timeout,
            "make a queue",
            partial(calls.Inbox, MOST_IN_FLIGHT, afar=not job.beside_application),
        )
        self._to_application: queue.SimpleQueue[Packet | Hello | Farewell] = queue.SimpleQueue()
        self._to_agent: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._link = Link(self._reactor, settings, self._to_application.put, self._regulate)
        self._stand_ins = StandIns(self._reactor, settings, self._link.send_urgently)
        self._listening = False
        self._obituary: AgentDied | None = None
        self._dismissal: Dismiss | None = None

    def serve(self, pmix_trouble: str | None) -> None:
        try:
            while not self._receiver.receive():
                pass  # until the agent's greeting is whole
            trouble = None
        except (EOFError, WireError):
            trouble = self._end_agent(kill=True)
        host = this_host(self._job.host)
        self._to_application.put(
            Hello(self._inbox.address, host, self._stand_ins.door, pmix_trouble, trouble)
        )
        writing = self._start(self._write_to_application)
        self._start(self._write_to_agent)
        self._start(self._read_from_application)
        self._regulate()
        while self._dismissal is None:
            self._reactor.run_deferred()
            self._reactor.poll(None)
        self._end_agent(self._dismissal.kill)
        self._stand_ins.close()
        self._stand_ins.wait(self._settings.call_timeout)
        calls.within(self._settings.start_timeout, "remove a queue", self._inbox.close)
        self._to_application.put(Farewell())
        self._stand_ins.wait(self._settings.start_timeout)
        writing.result(self._settings.close_timeout)

    def _start(self, work: Callable[[], None]) -> Future[None]:
        """Run a thread whose failure is the relay's."""
        running = in_thread("relay", work)
        running.add_done_callback(lambda done: self._reactor.call(done.result))
        return running

    def _write_to_application(self) -> None:
        timeout = max(self._settings.host_timeout, self._settings.start_timeout)
        outbox = calls.Outbox(self._job.address, timeout, afar=not self._job.beside_application)
        outbox.forward(self._job.station, self._to_application, Farewell)

    def _write_to_agent(self) -> None:
        try:
            while True:
                send_blocking(self._socket, self._to_agent.get())
        except ConnectionError:
            return  # reading finds the end, after whatever the agent last said

    def _read_from_application(self) -> None:
        while True:
            for message in self._next_batch():
                if isinstance(message, Dismiss):
                    self._reactor.call(partial(setattr, self, "_dismissal", message))
                    return
                self._reactor.call(partial(self._on_packet, message))

    def _next_batch(self) -> list[Packet | Dismiss]:
        is_running = partial(calls.is_running, self._job.application)
        while (mail := self._inbox.get(self._settings.host_timeout)) is None:
            # Dragon ends every process with its head process, but the application may be another one.
            if not calls.within(self._settings.start_timeout, "look up the application", is_running):
                return [Dismiss(kill=True)]
        return list(mail[1])

    def _on_packet(self, packet: Packet) -> None:
        for_agent = []
        for message in self._link.receive(packet):
            kind = type(message)
            if kind is StartStandIns:
                self._stand_ins.start(message)
            elif kind is ReleaseStandIns:
                self._stand_ins.release(message.attempt)
            else:
                if kind is SignalRank and message.number == signal.SIGKILL:
                    self._drop_results(message.attempt)
                for_agent.append(message)
        # Ranks that arrived together share their payloads, but each frame must stay within its limit.
        for frame in [for_agent] if packet.piece is None else [[message] for message in for_agent]:
            if frame and self._agent is not None:
                self._to_agent.put(frame)

    def _drop_results(self, attempt: int) -> None:
        """Confirm a kill now, and not after a long transfer of something that nobody wants any more."""
        for key in self._link.transfers():
            if isinstance(key, tuple) and key[0] == attempt and self._link.withdraw(key):
                self._link.send(Exited(attempt, key[1], None, stopped=True))

    def _read_from_agent(self) -> None:
        try:
            messages = self._receiver.receive(socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except (EOFError, WireError) as error:
            broken = isinstance(error, WireError)
            end = self._end_agent(kill=broken)
            self._obituary = AgentDied(str(error) if broken else end)
            messages = []
        send = self._link.send
        for message in messages:
            kind = type(message)
            if kind is tuple:
                send(message, _SMALL_MESSAGE_BYTES + len(message[2]), (message[0], 0))
            elif kind is Exited and isinstance(message.value, bytes | Blob):
                send(message, _SMALL_MESSAGE_BYTES + len(message.value), (message.attempt, message.rank))
            else:
                send(message, _SMALL_MESSAGE_BYTES + (len(message.data) if kind is Output else 0))
        self._regulate()

    def _regulate(self) -> None:
        """Read from the agent only while the link keeps up, so that in the end the tasks' writes wait."""
        wanted = self._agent is not None and self._link.backlog < self._settings.link_backlog_bytes / 4
        if wanted and not self._listening:
            self._reactor.watch(self._socket.fileno(), self._read_from_agent)
        elif self._listening and not wanted:
            self._reactor.unwatch(self._socket.fileno())
        self._listening = wanted
        if self._obituary is not None and self._link.drained:  # after the last of its results
            self._link.send(self._obituary)
            self._obituary = None

    def _end_agent(self, kill: bool) -> str:
        if self._agent is None:
            return ""
        agent, self._agent = self._agent, None
        if kill:
            agent.kill()
        self._socket.shutdown(socket.SHUT_RDWR)
        return agent.wait(self._settings.close_timeout)
