"""The way to one node's agent through Dragon's queues.

Starting and ending a relay block, so each is done on a thread, whose answer comes back by the reactor.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from callsheet._model.settings import Settings
from callsheet.backends.agents.connection import TransportListener
from callsheet.backends.agents.relay_link import RelayLink
from callsheet.backends.dragon.relays import RelayProcess, Relays
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.system.threads import in_thread
from callsheet.backends.wire.flow import LinkError, Packet

T = TypeVar("T")


class DragonTransport:
    def __init__(self, relays: Relays, first: RelayProcess, reactor: Reactor, settings: Settings) -> None:
        """`first` is ready already: the runtime could not start without knowing what each host has."""
        self.relay = first
        """The newest that became ready."""
        self._relays = relays
        self._reactor = reactor
        self._settings = settings
        self._link: RelayLink | None = None
        self._opened_before = False

    def open(self, listener: TransportListener) -> None:
        self._listener = listener
        if self._opened_before:
            self._in_thread(partial(self._relays.start, self.relay.host, self.relay.node), self._on_started)
        else:
            self._opened_before = True
            self._use(self.relay)

    def send(self, message: object, size: int = 0) -> None:
        assert self._link is not None
        self._link.send(message, size)

    def withdraw(self, launch_id: int) -> bool:
        assert self._link is not None
        return self._link.withdraw(launch_id)

    def kill(self) -> None:
        self._link = None
        self._in_thread(partial(self._relays.end, self.relay), self._on_ended)

    def receive(self, sender: RelayProcess, packet: Packet | Exception) -> None:
        """Take a packet, or the error that kept one from being sent or read."""
        if sender is not self.relay or self._link is None:
            return  # from a relay that has been given up
        if isinstance(packet, Exception):
            self._listener.on_closed(f"Dragon's queue failed: {packet!r}")
            return
        try:
            self._link.receive(packet)
        except LinkError as error:
            self.receive(sender, error)

    def _use(self, relay: RelayProcess) -> None:
        self.relay = relay
        self._link = RelayLink(relay.host, self._reactor, self._settings, relay.unsent.put, self._listener)
        self._listener.on_greeting()  # the relay is ready only once its agent has greeted it

    def _on_started(self, starting: Future[RelayProcess]) -> None:
        if error := starting.exception():
            self._listener.on_closed(str(error))
        else:
            self._use(starting.result())

    def _on_ended(self, ending: Future[None]) -> None:
        error = ending.exception()
        self._listener.on_killed(None if error is None else str(error))

    def _in_thread(self, work: Callable[[], T], then: Callable[[Future[T]], None]) -> None:
        running = in_thread("dragon-replace", work)
        running.add_done_callback(lambda done: self._reactor.call(partial(then, done)))
