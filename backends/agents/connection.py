"""The application's connection to the agent of one host: its greeting, its loss and its replacement.

These are the same however the agent is reached, and they are where a task could be lost or left hanging.
So they are written once, over a `Transport` that only starts, carries and kills. The states, and what each
does with a message, are in `statemachine/connection.py`.

Everything here belongs to the reactor's thread, and nothing may block.
"""

import pickle
from collections.abc import Callable
from typing import Any, Protocol

from callsheet._model.facts import Alive, HostLost, HostUp, LaunchFailed, Withdrawn
from callsheet._model.requests import Ping, Withdraw
from callsheet.backends.wire.messages import ReservePort, Setup, StartCall, StartRank
from callsheet.backends.wire.mpi import OpenMpiPort
from callsheet.statemachine.connection import CONNECTION, Connection, ConnectionEvent


class TransportListener(Protocol):
    """What a transport tells its connection. It may do so before the call that causes it has returned."""

    def on_greeting(self) -> None:
        """The agent is ready."""

    def on_messages(self, messages: list[Any]) -> None:
        """The agent said these, after its greeting."""

    def on_closed(self, reason: str) -> None:
        """The agent could not be started, or has ended, or can no longer be reached."""

    def on_killed(self, doubt: str | None) -> None:
        """The answer to `kill`. `doubt` says why something may still run on the host."""


class Transport(Protocol):
    """The way to one host. It has one agent at a time."""

    def open(self, listener: TransportListener) -> None:
        """Start an agent. Either `on_greeting` or `on_closed` must follow."""

    def send(self, message: object, size: int = 0) -> None:
        """Send to an agent that has greeted. `size` is that of the message's payloads."""

    def withdraw(self, launch_id: int) -> bool:
        """Keep a launch's `StartRank`s from arriving, and return whether that could be done.

        A transport on which a signal cannot overtake them may always say no.
        """

    def kill(self) -> None:
        """End the agent, if there still is one, with all that it started. `on_killed` must follow."""


class AgentConnection:
    send: Callable[[object, int], None]
    """Send, hold, refuse or drop a message and its size, as the state demands. Look it up each time."""

    def __init__(
        self,
        host: str,
        transport: Transport,
        on_messages: Callable[[str, list[Any]], None],
        *,
        start_attempts: int,
        offer_early: bool,
    ) -> None:
        """`on_messages` gets the host, and the agent's messages or the facts that are given in its place.

        With `offer_early`, a lost host is offered for tasks again while its new agent starts, and they fail
        with the reason if none does. That suits a runtime's only host. Otherwise tasks could pour into a
        host that fails them all, so it is offered only after the greeting.
        """
        self.host = host
        self._transport = transport
        self._pass_on = on_messages
        self._start_attempts = start_attempts
        self._offer_early = offer_early
        self._held: list[tuple[object, int]] = []
        self._failed_starts = 0  # since the last greeting
        self._start_error = ""
        self._enter(Connection.STARTING)

    def open(self) -> None:
        self._transport.open(self)

    def withdraw(self, launch_id: int) -> bool:
        """Return whether the launch's ranks were kept from reaching the agent, which then reports nothing."""
        return self.state is Connection.UP and self._transport.withdraw(launch_id)

    def abandon(self) -> None:
        """End all that is left on the host and start another agent. `HostUp` or `HostLost` follows."""
        if self._step(ConnectionEvent.ABANDON):
            self._held.clear()
            self._transport.kill()

    def retire(self) -> None:
        """Drop all further messages, and report nothing."""
        self._step(ConnectionEvent.RETIRE)

    def on_messages(self, messages: list[Any]) -> None:
        self._pass_on(self.host, messages)

    def on_greeting(self) -> None:
        was_awaited = self.state is Connection.RETURNING
        if not self._step(ConnectionEvent.GREET):
            return
        self._failed_starts = 0
        self._release_held()
        if was_awaited:
            self._report(HostUp(self.host))

    def on_closed(self, reason: str) -> None:
        if not self._step(ConnectionEvent.CLOSE):
            return
        if self.state is Connection.LOST:
            self._report(HostLost(self.host, reason, returning=True))
            return
        self._failed_starts += 1
        if self._failed_starts < self._start_attempts:
            self.open()
        else:
            self._give_up(reason)

    def on_killed(self, doubt: str | None) -> None:
        if doubt is not None:
            self._give_up(doubt)
        elif self._step(ConnectionEvent.OFFER if self._offer_early else ConnectionEvent.AWAIT):
            self.open()
            if self._offer_early:
                self._report(HostUp(self.host))

    def _step(self, event: ConnectionEvent) -> bool:
        """Return whether the event was allowed."""
        state = CONNECTION[self.state].get(event)
        if state is not None:
            self._enter(state)
        return state is not None

    def _enter(self, state: Connection) -> None:
        self.state = state
        # Chosen here, and not for each message, since every task passes through it.
        senders: dict[Connection, Callable[[object, int], None]] = {
            Connection.STARTING: self._hold,
            Connection.UP: self._transport.send,
            Connection.REFUSING: self._refuse,
        }
        self.send = senders.get(state, self._drop)

    def _give_up(self, reason: str) -> None:
        if not self._step(ConnectionEvent.GIVE_UP):
            return
        if self.state is Connection.REFUSING:
            self._start_error = f"the node agent failed to start {self._failed_starts} times: {reason}"
            self._release_held()
        else:
            self._report(
                HostLost(self.host, f"it stopped answering, and could not be brought back: {reason}")
            )

    def _hold(self, message: object, size: int) -> None:
        self._held.append((message, size))

    def _release_held(self) -> None:
        held, self._held = self._held, []
        for message, size in held:
            self.send(message, size)

    def _refuse(self, message: object, size: int) -> None:
        """Answer in place of an agent that cannot be had, so that nothing waits for it."""
        if isinstance(message, StartRank | StartCall):  # only that rank, since other hosts may start theirs
            self._report(LaunchFailed(message.launch_id, _rank_of(message), self._start_error))
        elif isinstance(message, ReservePort | OpenMpiPort):
            self._report(LaunchFailed(message.launch_id, None, self._start_error))
        elif isinstance(message, Withdraw) and isinstance(message.core_queue, int):  # a service ends anyway
            self._report(Withdrawn((), message.core_queue))
        elif isinstance(message, Ping):
            self._report(Alive(self.host))

    def _drop(self, message: object, size: int) -> None:
        """The monitor knows that the host is lost, and waits for no answer."""

    def _report(self, fact: object) -> None:
        self._pass_on(self.host, [fact])


def _rank_of(start: StartRank | StartCall) -> int:
    if isinstance(start, StartCall):
        return start.calls.rank
    setup: Setup = pickle.loads(start.setup)
    return setup.slot.rank
