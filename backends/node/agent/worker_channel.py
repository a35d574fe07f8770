"""An agent's end of the socket to a worker, joined with the worker's journal into one line of messages."""

import socket
import time
from collections.abc import Callable
from typing import Any

from callsheet._model.settings import Settings
from callsheet.backends.node.worker.journal import read_journal
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.frames import Channel, WireError


class WorkerChannel:
    """Passes each message to `on_news` once and in order, by whichever way it comes first."""

    def __init__(
        self,
        reactor: Reactor,
        settings: Settings,
        sock: socket.socket,
        journal: int,
        on_news: Callable[[list[Any]], None],
        on_closed: Callable[[WireError | None], None],
    ) -> None:
        self.channel = Channel(reactor, sock, settings.frame_bytes, self._on_batches, on_closed)
        self.count = 0
        self._reactor = reactor
        self._journal = journal
        self._on_news = on_news
        self._patience = 2 * settings.batch_seconds
        self._last_batch = 0.0
        self._look_due = False

    def catch_up(self) -> None:
        """Hear all that the worker has sent or noted so far."""
        self.channel.read_all()
        for first, messages in read_journal(self._journal):
            self._hear(first, messages)
        self.channel.read_all()  # it may have sent, and begun the journal anew, in between

    def _on_batches(self, batches: list[Any]) -> None:
        for first, messages in batches:
            self._hear(first, messages)
        self._last_batch = time.monotonic()
        if not self._look_due:
            self._look_due = True
            self._reactor.after(self._patience, self._look)

    def _look(self) -> None:
        """A worker notes without sending only just after it last sent, so one look after that finds all."""
        if (left := self._last_batch + self._patience - time.monotonic()) > 0:
            self._reactor.after(left, self._look)
            return
        self._look_due = False
        if self.channel.open:  # else the worker is dying, and its death is when the journal is read
            self.catch_up()

    def _hear(self, first: int, messages: list[Any]) -> None:
        if first <= self.count < first + len(messages):
            news, self.count = messages[self.count - first :], first + len(messages)
            self._on_news(news)
