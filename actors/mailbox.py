"""Delivery of messages over an anyio stream.

Messages for one actor gather in a batch, and the stream carries batches, so its cost is shared.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import anyio

from callsheet.actors.actor import Actor

_BETWEEN_LOOKS_AT_THE_CLOCK = 64


class Mailbox:
    """An actor's address. While a batch is open `tell` is its `append`, so look it up for each message."""

    __slots__ = ("_office", "actor", "tell")

    tell: Callable[[Any], None]

    def __init__(self, actor: Actor, office: "Dispatcher") -> None:
        self.actor = actor
        self._office = office
        self.tell = self.open_batch

    def open_batch(self, message: Any) -> None:
        batch = [message]
        if self._office.post(self, batch):
            self.tell = batch.append


class Dispatcher:
    """Delivers batches in the order they were begun. `wake` asks for a call of `deliver`."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._closed = False
        self._unfinished: tuple[Mailbox, list[Any], int] | None = None  # a long batch, and how far it got
        self.backlog = 0

    def open(self) -> None:
        """Make the stream. The first time, that loads much of anyio."""
        self._sender, self._receiver = anyio.create_memory_object_stream[tuple[Mailbox, list[Any]]](math.inf)

    def mailbox(self, actor: Actor) -> Mailbox:
        return Mailbox(actor, self)

    def post(self, mailbox: Mailbox, batch: list[Any]) -> bool:
        if self._closed:
            return False  # tasks that are being settled from the table may still have something to say
        self._sender.send_nowait((mailbox, batch))
        self.backlog += 1
        if self.backlog == 1:
            self._wake()
        return True

    def deliver(self, until: float) -> None:
        """Deliver something, and go on while there is more and the monotonic clock is before `until`."""
        while self.backlog:
            if self._unfinished is None:
                mailbox, batch = self._receiver.receive_nowait()
                mailbox.tell = mailbox.open_batch
                start = 0
            else:
                (mailbox, batch, start), self._unfinished = self._unfinished, None
            if (end := start + _BETWEEN_LOOKS_AT_THE_CLOCK) < len(batch):
                self._unfinished = mailbox, batch, end
            mailbox.actor._receive_batch(batch[start:end])
            if self._closed:
                return
            if self._unfinished is None:
                self.backlog -= 1
            if time.monotonic() > until:
                return

    def recount(self) -> None:
        """Put the backlog right after an exception from outside, such as a Ctrl-C, cut `post` short."""
        if not self._closed:
            self.backlog = self._receiver.statistics().current_buffer_used + (self._unfinished is not None)

    def close(self) -> None:
        self._closed, self._unfinished = True, None
        self._sender.close()
        self._receiver.close()
        self.backlog = 0
