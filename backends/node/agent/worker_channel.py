"""An agent's end of the socket to a worker, joined with the worker's journal into one line of news.

The same `Report` can come by both ways, and a journal can hold old ones. What a worker has said only ever
grows, so this keeps how far it has heard, and passes on only what lies beyond.
"""

import socket
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from callsheet._model.settings import Settings
from callsheet.backends.node.agent.pause import Pause
from callsheet.backends.node.worker.journal import JournalReader
from callsheet.backends.system.reactor import Reactor
from callsheet.backends.wire.channel import Channel
from callsheet.backends.wire.frames import WireError
from callsheet.backends.wire.messages import NOT_BEGUN, SERVING, DrainPipes, LeftDirect, PipesDrained, Report
from callsheet.backends.wire.rows import finished_of

# A worker stops noting one `batch_seconds` after it last sent. The second leaves room for its delays.
_BATCHES_BEFORE_LOOKING = 2


class WorkerListener(Protocol):
    def on_news(self, messages: list[Any], phase: int) -> None:
        """Take messages that are new, and the phase of the rank after them."""

    def on_request(self, message: Any) -> None:
        """Take something that the running rank has said."""

    def on_file(self) -> None:
        """The worker has handed over a large value."""

    def on_closed(self, error: WireError | None) -> None:
        """The worker has closed its socket, or with `error`, written something else than frames to it."""


class WorkerChannel:
    def __init__(
        self,
        reactor: Reactor,
        settings: Settings,
        sock: socket.socket,
        journal: int,
        listener: WorkerListener,
        drain_pipes: Callable[[], None],
        pause: Pause,
    ) -> None:
        self._channel = Channel(reactor, sock, settings.frame_bytes, self._on_messages, self._on_closed)
        self._pause = pause
        self.send = self._channel.send
        self.send_all = self._channel.send_all
        self.stop_sending = self._channel.stop_sending
        self.close = self._channel.close
        self._channel.receiver.on_file = listener.on_file
        self._reactor = reactor
        self._journal = JournalReader(journal)
        self._listener = listener
        self._drain_pipes = drain_pipes
        self._heard = 0  # how many messages
        self._phase = NOT_BEGUN  # of the rank after them
        self._silence_limit = _BATCHES_BEFORE_LOOKING * settings.batch_seconds
        self._last_read = 0.0
        self._look_due = False

    @property
    def is_open(self) -> bool:
        return self._channel.open

    def catch_up(self) -> None:
        """Hear all that the worker has sent or noted so far."""
        if self._pause.is_on:
            return
        self._channel.read_all()
        for report in self._journal.new_reports():
            self._hear(report)
        self._channel.read_all()  # it may have sent, and begun the journal anew, in between

    def skip(self, answered: int) -> None:
        """The worker has given so many ends to the application itself, and may have noted a start since."""
        self._heard += answered
        self._look_after_silence()

    def _on_closed(self, error: WireError | None) -> None:
        self._pause.run_after(partial(self._listener.on_closed, error))

    def _on_messages(self, messages: list[Any]) -> None:
        if self._pause.is_on:
            self._pause.run_after(partial(self._on_messages, messages))
            if left := next((each for each in messages if type(each) is LeftDirect), None):
                self._reactor.defer(partial(self._pause.end_early, left.answered))
            return
        for message in messages:
            if type(message) is Report:
                self._hear(message)
            elif type(message) is DrainPipes:
                self._drain_pipes()
                self.send(PipesDrained())
            elif type(message) is not LeftDirect:
                self._listener.on_request(message)
        self._look_after_silence()

    def _look_after_silence(self) -> None:
        self._last_read = self._reactor.now()
        if not self._look_due:
            self._look_due = True
            self._reactor.after(self._silence_limit, self._look)

    def _look(self) -> None:
        """Find results that are stuck behind a task that turned out not to be brief.

        A worker notes without sending only just after it last sent, so one look after that finds all.
        """
        left = self._last_read + self._silence_limit - self._reactor.now()
        if left > 0:
            self._reactor.after(left, self._look)
            return
        self._look_due = False
        if self._channel.open:  # else the worker is dying, and its death is when the journal is read
            self.catch_up()

    def _hear(self, report: Report) -> None:
        known = self._heard - report.first
        if known < 0:
            return  # messages before these are still in the socket, and these will follow them there
        messages = report.rows if report.phase == SERVING else finished_of(report.rows)
        if known < len(messages) or (known == len(messages) and report.phase > self._phase):
            self._heard = report.first + len(messages)
            self._phase = report.phase
            self._listener.on_news(messages[known:], report.phase)
