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

from callsheet._model.facts import Alive, CallsWithdrawn, Inspected, LaunchFailed, Withdrawn
from callsheet._model.requests import Ping, Withdraw
from callsheet._model.serving import CallsOf
from callsheet.backends.node.agent.calls import ServiceCalls, not_started
from callsheet.backends.node.agent.core_queue import CoreQueue
from callsheet.backends.node.agent.direct import Lending
from callsheet.backends.node.agent.gauges import Gauges
from callsheet.backends.node.agent.job_end import JobEnd
from callsheet.backends.node.agent.machine import Machine
from callsheet.backends.node.agent.pool import Pool
from callsheet.backends.node.agent.ports import Ports
from callsheet.backends.node.agent.shared import Shared
from callsheet.backends.node.agent.waiting_list import WaitingList
from callsheet.backends.system import linux, processes
from callsheet.backends.wire.channel import Channel
from callsheet.backends.wire.frames import WireError
from callsheet.backends.wire.messages import (
    AgentConfig,
    CloseService,
    EndDirect,
    Gauge,
    Greeting,
    InspectRank,
    Leave,
    ModuleTexts,
    OpenDirect,
    ReleasePort,
    ReservePort,
    SignalRank,
    StartCall,
    StartRank,
    ToRank,
)
from callsheet.backends.wire.mpi import AnswerPmi, CloseMpiPorts, OpenMpiPort

if TYPE_CHECKING:
    from callsheet.backends.node.agent.mpi_ports import MpiPorts


class Agent:
    """Serves until its link closes, or its watchdog or the watchdog's parent dies. Then it kills all."""

    def __init__(self, config: AgentConfig, machine: Machine) -> None:
        self._host = config.host
        self._parent = config.parent
        self._serving = True
        self._reactor = machine.reactor
        sock = socket.socket(fileno=config.link)
        self._link = Channel(self._reactor, sock, config.settings.frame_bytes, self._on_messages, self._quit)
        self._shared = Shared(machine, self._link, config)
        self._pool = Pool(self._shared)
        self._waiting_list = WaitingList(self._shared, self._pool)
        self._core_queues: dict[Hashable, CoreQueue] = {}
        self._lending = Lending(self._shared, self._pool, self._empty_queue_for, self._on_messages)
        self._gauges = Gauges()
        self._ports = Ports(self._shared)
        self._job_end = JobEnd(self._shared, self._pool, self._core_queues)
        self._link.send(Greeting())

    def serve(self, watchdog_pipe: int) -> None:
        """`watchdog_pipe` becomes readable when the watchdog dies."""
        self._quit_when_readable(watchdog_pipe)
        try:
            # The link alone would stay open in any fork of the application.
            self._quit_when_readable(linux.open_pidfd(self._parent))
        except ProcessLookupError:
            self._serving = False
        except OSError as error:
            os.write(2, f"The agent relies on its link alone, since pidfd_open failed: {error}\n".encode())
        try:
            job_end = self._job_end
            while self._serving:
                if job_end.has_news:
                    job_end.note_signal()
                self._reactor.run_deferred()
                if self._serving:
                    self._reactor.poll(None)
            # Running tasks were killed by `_abort`. Idle workers may exit in peace, and then the rest die.
            self._pool.shut_down()
        finally:
            processes.kill_descendants()
            self._shared.memory.close()

    def _quit_when_readable(self, fd: int) -> None:
        def on_readable() -> None:
            self._reactor.unwatch(fd)
            self._quit(None)

        self._reactor.watch(fd, on_readable)

    def _quit(self, error: WireError | None) -> None:
        self._link.close()
        if error is not None or not self._job_end.wait_out_grace(self._abort):
            self._abort()
        if error is not None:
            raise error

    def _abort(self) -> None:
        self._serving = False
        with processes.one_scan():
            self._lending.abort()
            for core_queue in list(self._core_queues.values()):
                core_queue.abort()

    def _on_messages(self, messages: list[Any]) -> None:
        if self._job_end.has_news:  # these may be the application's answer to the same signal
            self._job_end.note_signal()
        core_queues = self._core_queues
        for position, message in enumerate(messages):
            if type(message) is StartRank:
                if core_queue := core_queues.get(message.core_queue):
                    core_queue.add(message)
                else:
                    self._open_queue(message)
            elif type(message) is SignalRank and not processes.shares_scan():
                with processes.one_scan():  # the frame may have a signal for every task
                    self._on_messages(messages[position:])
                return
            elif type(message) is not StartCall:
                self._on_request(message)
            elif calls := self._shared.calls.get(message.calls):
                calls.add(message)
            else:
                self._link.send(not_started(message))

    def _open_queue(self, first: StartRank) -> None:
        key, setup = first.core_queue, self._shared.resolve(first.setup).setup
        if setup.service is not None and setup.is_program:
            from callsheet.backends.node.agent.servers import Server  # most programs never need it

            servers = self._shared.servers
            try:
                servers[key] = Server(
                    first, setup, {each.port for each in servers.values()}, self._link, self._reactor
                )
            except OSError as error:
                self._link.send(
                    LaunchFailed(first.launch_id, setup.slot.rank, f"no port could be found: {error}")
                )
                return
            first = servers[key].start
        self._empty_queue_for(first).add(first)

    def _empty_queue_for(self, first: StartRank) -> CoreQueue:
        key = first.core_queue
        core_queue = self._core_queues[key] = CoreQueue(
            self._shared, self._pool, self._waiting_list, partial(self._close_queue, key)
        )
        return core_queue

    def _close_queue(self, key: Hashable) -> None:
        del self._core_queues[key]
        if server := self._shared.servers.pop(key, None):
            server.close()
        if not (self._link.open or self._core_queues):  # the last rank has had its grace
            self._serving = False

    def _on_request(self, message: object) -> None:
        # A core queue is gone as soon as it is empty, so a request that crossed a result may find none.
        match message:
            case SignalRank(launch_id, key, number, stopping):
                if queue := self._queue_of(key):
                    queue.signal(launch_id, number, stopping)
            case InspectRank(launch_id, key, rank):
                queue = self._queue_of(key)
                if queue is None or not queue.inspect(launch_id):
                    self._link.send(Inspected(launch_id, rank, ""))
            case Withdraw(_, CallsOf() as key):
                calls = self._shared.calls.get(key)
                self._link.send(calls.withdraw() if calls else CallsWithdrawn(key.task, key.service, ()))
            case Withdraw(_, int() as key):
                core_queue = self._core_queues.get(key)
                self._link.send(Withdrawn(core_queue.withdraw() if core_queue else (), key))
            case ToRank(_, key, _):
                if queue := self._queue_of(key):
                    queue.answer(message)
            case CloseService(key):
                if calls := self._shared.calls.get(key):
                    calls.close(message)
            case ModuleTexts(edition, texts):
                self._shared.texts.setdefault(edition, []).extend(texts)
            case OpenDirect():
                self._lending.begin(message)
            case EndDirect():
                self._lending.end(message)
            case Ping():
                self._link.send_first(Alive(self._host))  # even while other news gathers
            case Gauge():
                self._link.send(self._gauges.answer(message, list(self._pool.workers)))
            case Leave():
                with processes.one_scan():
                    self._job_end.leave()
            case ReservePort(launch_id):
                self._ports.reserve(launch_id)
            case ReleasePort(launch_id):
                self._ports.release(launch_id)
            case OpenMpiPort() | AnswerPmi() | CloseMpiPorts():
                self._mpi_ports.serve(message)

    def _queue_of(self, key: Hashable) -> CoreQueue | ServiceCalls | None:
        return self._shared.calls.get(key) if isinstance(key, CallsOf) else self._core_queues.get(key)

    @cached_property
    def _mpi_ports(self) -> "MpiPorts":
        from callsheet.backends.node.agent.mpi_ports import MpiPorts  # most programs never need it

        return MpiPorts(self._shared)
