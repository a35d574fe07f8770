"""The local backend: one node agent, a child of the application."""

import socket
from collections.abc import Callable, Sequence
from typing import Any

from callsheet._model.facts import (
    Alive,
    Exited,
    Fact,
    HostLost,
    HostUp,
    LaunchFailed,
    Output,
    Started,
    Withdrawn,
)
from callsheet._model.requests import Abandon, Launch, Ping, Plan, Withdraw
from callsheet._model.resources import Host
from callsheet.backends.agents.backend import AgentBackend
from callsheet.backends.agents.rendezvous import Sponsor
from callsheet.backends.node.start import AgentProcess
from callsheet.backends.system.allocation import this_host
from callsheet.backends.wire.frames import Channel, WireError
from callsheet.backends.wire.messages import Greeting, ReservePort


class LocalBackend(AgentBackend):
    """Runs tasks on this machine. An agent that dies is replaced."""

    _lookahead = 0.12

    def _attach(self, *args: Any) -> None:
        """Start the agent now, so that its interpreter loads while this one does the rest."""
        super()._attach(*args)
        self._name = socket.gethostname()
        self._agent: AgentProcess | None = None
        self._errands: dict[int, Callable[[Fact], None]] = {}
        """Who hears of each program that is run for the backend itself, as `mpiexec` is."""
        self._failed_starts = 0
        self._start_error: str | None = None
        self._abandoned = False
        # Until an agent has greeted us, messages are held, so that they can go to another if it fails.
        self._held: list[tuple[object, int]] | None = []
        self._start_agent()

    def _detach(self) -> None:
        self.stop()

    def start(self) -> Sequence[Host]:
        return [this_host(self._name)]

    def stop(self) -> None:
        if self._agent is not None:
            agent, self._agent = self._agent, None
            self._channel.stop_sending()
            self._channel.close()
            agent.wait(self.settings.close_timeout)

    def on_abandon(self, abandon: Abandon) -> None:
        super().on_abandon(abandon)
        for attempt, hear in list(self._errands.items()):
            hear(LaunchFailed(attempt, None, f"host {abandon.host} was lost"))
        self._abandoned = True
        if self._agent is None:
            self._replace_agent()
        else:
            self._agent.kill()

    def _obstacle(self, plan: Plan) -> str | None:
        if not plan.options.mpi:
            return None
        from callsheet.backends.agents.mpiexec import MISSING, find_mpiexec

        return MISSING if find_mpiexec(plan) is None else None

    def _sponsor(self, launch: Launch) -> Sponsor | None:
        if not launch.job.options.mpi:
            return None
        from callsheet.backends.agents.mpiexec import MpiexecSponsor

        return MpiexecSponsor(self, launch)

    def _route(self, fact: Any) -> None:
        if isinstance(fact, Started | Output | Exited | LaunchFailed) and fact.attempt in self._errands:
            self._errands[fact.attempt](fact)
        else:
            super()._route(fact)

    def _send(self, host: str, message: object, size: int = 0) -> None:
        if self._held is None:
            self._channel.send(message, size)
        elif self._start_error is None:
            self._held.append((message, size))
        else:
            self._refuse(message)

    def _start_agent(self) -> None:
        try:
            self._agent = AgentProcess(self._name, self.settings)
        except OSError as error:
            self._note_failed_start(str(error))
            return
        limit = self.settings.frame_bytes
        self._channel = Channel(self._reactor, self._agent.socket, limit, self._on_messages, self._on_closed)

    def _on_messages(self, messages: list[Any]) -> None:
        if self._held is not None and messages and type(messages[0]) is Greeting:
            held, self._held, self._failed_starts = self._held, None, 0
            for message, size in held:
                self._channel.send(message, size)
            del messages[0]
        self._hear(messages)

    def _on_closed(self, error: WireError | None) -> None:
        assert self._agent is not None
        agent, self._agent = self._agent, None
        if error is not None:
            agent.kill()
        end = agent.wait(self.settings.close_timeout)
        if self._abandoned:
            self._replace_agent()
        elif self._held is not None:
            self._note_failed_start(end)
        else:
            self._deliver(HostLost(self._name, f"its agent died: {error or end}", returning=True))

    def _replace_agent(self) -> None:
        self._abandoned, self._held = False, []
        self._start_agent()
        self._deliver(HostUp(self._name))

    def _note_failed_start(self, error: str) -> None:
        self._failed_starts += 1
        if self._failed_starts < self.settings.start_attempts:
            self._start_agent()
            return
        self._start_error = f"the node agent failed to start {self._failed_starts} times: {error}"
        held, self._held = self._held or [], []
        for message, _ in held:
            self._refuse(message)

    def _refuse(self, message: Any) -> None:
        """Answer in place of an agent that cannot be had."""
        if type(message) in (tuple, ReservePort):
            self._route(LaunchFailed(message[0], None, str(self._start_error)))
        elif isinstance(message, Withdraw):
            self._deliver(Withdrawn((), message.core_queue))
        elif isinstance(message, Ping):
            self._deliver(Alive(message.host))
