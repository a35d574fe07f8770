"""The local backend: one node agent, a child of the application, on the other end of a socket.

It needs no relay and no flow control, since the socket is fast and passes large values as descriptors.
"""

import socket
import sys
from collections.abc import Sequence
from typing import Any

from callsheet._model.requests import Launch, Plan
from callsheet._model.resources import Host
from callsheet._model.settings import Settings
from callsheet.backends.agents.connected import ConnectedBackend
from callsheet.backends.agents.connection import TransportListener
from callsheet.backends.agents.direct import DirectPath
from callsheet.backends.agents.rendezvous import Launcher
from callsheet.backends.node.start import AgentProcess
from callsheet.backends.system.allocation import is_in_batch_job, this_host
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.channel import Channel
from callsheet.backends.wire.frames import WireError
from callsheet.backends.wire.messages import Greeting

# A core queue holds about half of this much work. That outlasts a worker's batch of results and a busy
# turn of the application's loop, and is still too short for anyone to notice a task waiting behind it.
_LOOKAHEAD_SECONDS = 0.12


class LocalBackend(ConnectedBackend):
    """Runs tasks on this machine. An agent that dies is replaced."""

    _lookahead = _LOOKAHEAD_SECONDS

    def _attach(self, *args: Any) -> None:
        """Start the agent now, so that its interpreter loads while this one does the rest."""
        super()._attach(*args)
        self._name = socket.gethostname()
        self._transport = LocalTransport(self._name, self._reactor, self.settings, self._grace)
        self._connect(
            self._name, self._transport, start_attempts=self.settings.start_attempts, offer_early=True
        )

    def _detach(self) -> None:
        self.stop()

    def start(self) -> Sequence[Host]:
        return [this_host(self._name)]

    def stop(self) -> None:
        self._transport.close()

    def _obstacle(self, plan: Plan) -> str | None:
        if not plan.options.mpi:
            return None
        from callsheet.backends.agents.mpiexec import MISSING, find_launchers  # few programs need it

        return None if any(find_launchers(plan)) else MISSING

    def _launcher(self, launch: Launch) -> Launcher | None:
        if not launch.job.options.mpi:
            return None
        from callsheet.backends.agents.mpiexec import mpiexec_for
        from callsheet.backends.agents.pmix import PmixLauncher

        server = mpiexec_for(launch, sys.executable)
        return PmixLauncher(launch, server, self._ranks, self._own_programs, self._reactor, self.settings)


class LocalTransport:
    """The socket ends only when the agent and all that it started are dead, so its end confirms a kill."""

    def __init__(self, host: str, reactor: Reactor, settings: Settings, grace: float) -> None:
        self._host = host
        self._grace = grace
        self._reactor = reactor
        self._settings = settings
        self._agent: AgentProcess | None = None

    def open(self, listener: TransportListener) -> None:
        self._listener = listener
        self._greeted = self._killing = False
        try:
            self._agent = self._start_agent()
        except OSError as error:
            listener.on_closed(str(error))
            return
        limit = self._settings.frame_bytes
        self._channel = Channel(self._reactor, self._agent.socket, limit, self._on_messages, self._on_closed)
        self._direct = DirectPath(self._reactor, self._settings, self._channel.send, listener.on_messages)
        # The agent counts a worker's tasks, and must be the first to tell of the end of a batch job.
        may_go_directly = self._settings.tasks_per_worker is None and not self._is_in_batch_job()
        self._send = self._direct.send if may_go_directly else self._channel.send

    def send(self, message: object, size: int = 0) -> None:
        self._send(message, size)

    def withdraw(self, launch_id: int) -> bool:
        return False  # messages arrive in order, and the agent drops a rank that has not started

    def kill(self) -> None:
        if self._agent is None:
            self._listener.on_killed(None)
        else:
            self._killing = True
            self._direct.hand_over()
            self._agent.kill()

    def close(self) -> None:
        """Have the agent end everything and exit, and wait for that."""
        if self._agent is not None:
            agent, self._agent = self._agent, None
            self._direct.hand_over()  # or its worker would be killed, and not asked to exit
            self._channel.flush()
            self._channel.stop_sending()
            self._channel.close()
            agent.wait(self._settings.close_timeout)

    def _start_agent(self) -> AgentProcess:
        return AgentProcess(self._host, self._settings, self._grace)

    def _is_in_batch_job(self) -> bool:
        return is_in_batch_job()

    def _on_messages(self, messages: list[Any]) -> None:
        if not self._greeted and messages and type(messages[0]) is Greeting:
            del messages[0]
            self._greeted = True
            self._listener.on_greeting()
        self._direct.hear(messages)

    def _on_closed(self, error: WireError | None) -> None:
        assert self._agent is not None
        agent, self._agent = self._agent, None
        self._direct.hand_over()
        if error is not None:
            agent.kill()
        end = agent.wait(self._settings.close_timeout)
        if self._killing:
            self._listener.on_killed(None)
        elif self._greeted:
            self._listener.on_closed(f"its agent died: {error or end}")
        else:
            self._listener.on_closed(end)
