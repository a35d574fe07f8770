"""Delivery of messages: each actor is fed from its own anyio stream, and from nowhere else.

Sending one message through a stream costs more than handling most messages does. So `tell` only puts a
message in the receiver's outbox, and the dispatcher works in rounds. It sends what the outboxes hold to the
streams, in batches, and then has each actor handle the batches in its stream. What the actors say meanwhile
waits for the next round.

Nothing here awaits. An `await` for each batch would cost several microseconds, and the last messages of a
runtime are delivered when its event loop has already ended.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import anyio

from callsheet.actors.actor import Actor

# The clock is read between batches, so this bounds how far a turn can overrun its time.
_BATCH_SIZE = 64


class Mailbox:
    """An actor's address, its outbox and its stream."""

    __slots__ = ("_announce", "_receiver", "_sender", "actor", "outbox", "tell")

    tell: Callable[[Any], None]
    """Look it up for each message. Once the dispatcher knows of mail, it is the outbox's own `append`."""

    def __init__(self, actor: Actor, announce: Callable[[], None]) -> None:
        self.actor = actor
        self.outbox: list[Any] = []
        self.tell = self._tell_first
        self._announce = announce

    def open(self) -> None:
        self._sender, self._receiver = anyio.create_memory_object_stream[list[Any]](math.inf)

    def send_outbox(self, due: deque["Mailbox"]) -> None:
        """Send what has gathered to the stream, and add this mailbox to `due` once for each batch."""
        # In this order, since the garbage collector can run a finalizer that tells a message between the two.
        messages, self.outbox = self.outbox, []
        self.tell = self._tell_first
        if len(messages) <= _BATCH_SIZE:  # as for every message of a lone task, which has many to wait for
            self._sender.send_nowait(messages)
            due.append(self)
            return
        for start in range(0, len(messages), _BATCH_SIZE):
            self._sender.send_nowait(messages[start : start + _BATCH_SIZE])
            due.append(self)

    def feed_actor(self) -> None:
        """Have the actor handle the next batch in its stream."""
        self.actor._receive_batch(self._receiver.receive_nowait())

    def close(self) -> None:
        self.tell = _discard  # tasks that are being ended without the other actors still have things to say
        self.outbox = []
        self._sender.close()
        self._receiver.close()

    def _tell_first(self, message: Any) -> None:
        self.outbox.append(message)
        self._announce()
        self.tell = self.outbox.append  # last, so that after a Ctrl-C the next message announces them both


def _discard(message: object) -> None:
    pass


class Dispatcher:
    """Delivers messages in rounds. Within a round, actors are served in the order their mailboxes were made.

    `wake` is called when there is mail after a time without any. It must arrange for a call of `deliver`.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self.has_mail = False
        self._wake = wake
        self._mailboxes: list[Mailbox] = []
        self._due: deque[Mailbox] = deque()
        self._outboxes_filled = False
        self._is_open = False

    def mailbox(self, actor: Actor) -> Mailbox:
        mailbox = Mailbox(actor, self._note_mail)
        if self._is_open:
            mailbox.open()
        self._mailboxes.append(mailbox)
        return mailbox

    def open(self) -> None:
        """Make the streams. It is a step of its own because the first stream loads much of anyio."""
        for mailbox in self._mailboxes:
            mailbox.open()
        self._is_open = True

    def deliver(self, until: float) -> None:
        """Deliver a batch, and go on while there is mail and the monotonic clock is before `until`."""
        due = self._due
        while self.has_mail:
            if not due:
                self._begin_round()
            if due:
                due.popleft().feed_actor()
            if not (due or self._outboxes_filled):
                self.has_mail = False
            elif time.monotonic() > until:
                return

    def close(self) -> None:
        """Drop the messages that are left, and all later ones. A handler may call this."""
        for mailbox in self._mailboxes:
            mailbox.close()
        self._due.clear()
        self.has_mail = self._outboxes_filled = False

    def _begin_round(self) -> None:
        self._outboxes_filled = False
        for mailbox in self._mailboxes:
            if mailbox.outbox:
                mailbox.send_outbox(self._due)

    def _note_mail(self) -> None:
        self._outboxes_filled = True
        if not self.has_mail:
            self.has_mail = True
            self._wake()
