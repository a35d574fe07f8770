"""When a worker sends its news to the agent, and when it only notes it in the journal.

The rule is that all news is safe, in one place or the other, before any code of the next task runs. It is
sent at once, unless the next task is likely to be brief. Then it gathers for `Settings.batch_seconds`.
"""

import socket
import time
from collections.abc import Callable, Sized

from callsheet._model.requests import make
from callsheet.backends.node.worker.journal import Journal
from callsheet.backends.wire.frames import send_blocking
from callsheet.backends.wire.messages import NOT_BEGUN, SERVING, Report
from callsheet.backends.wire.rows import Row

# Sending fewer results than this ahead of time would cost more than the refill that it brings about.
_LEAST_EARLY_BATCH = 128


class Reporter:
    def __init__(
        self,
        sock: socket.socket,
        journal: int,
        batch_seconds: float,
        queue: Sized,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        """`queue` holds the ranks that wait in this worker."""
        self._socket = sock
        self._now = now
        self._journal = Journal(journal)
        self._batch_seconds = batch_seconds
        self._queue = queue
        self._unsent: list[Row] = []
        self._sent = 0  # how many messages have been sent, and so the number of the first unsent one
        self._sent_before_direct = 0
        self._noted = 0  # how many of the unsent ones are in the journal
        self._send_by = 0.0
        self._last_words: list[object] = []
        self.frames_sent = 0
        self.phase = NOT_BEGUN
        """How far the current rank has come."""
        self.expects_brief = False
        """Whether the current rank is likely to end before its start would be worth sending."""

    def enter(self, phase: int) -> None:
        """Make the results so far and this phase safe, before the rank's code can crash or block."""
        if phase <= self.phase != SERVING:
            return  # as for each item of a run but the first
        if not self.expects_brief:
            self.phase = phase
            self.send()
            return
        # Results are sent early when a good part of the queue is done, so that the application refills it
        # in time. The new phase stays behind: the rank's end will probably make it needless to send.
        noted = self._noted
        refill_due = noted > _LEAST_EARLY_BATCH and 2 * noted > len(self._queue)
        if refill_due or self._now() >= self._send_by:
            self.send()
            noted = 0
        self.phase = phase
        unsent = self._unsent
        # The agent looks in the journal once, soon after `_send_by`, so the time is checked after writing.
        if self._journal.note(self._sent + noted, unsent[noted:], phase) and self._now() < self._send_by:
            self._noted = len(unsent)
        else:
            self.send()

    def finish(self, finished: Row) -> None:
        """Take the current rank's end, as a `Finished` row. The next `enter` or `send` makes it safe."""
        self._unsent.append(finished)
        self.phase = NOT_BEGUN

    def begin_directly(self, sent_at: float) -> None:
        """The agent may be told of this rank at any time after that, and then looks in the journal."""
        self._send_by = sent_at + self._batch_seconds
        self._sent_before_direct = self._sent

    def finish_directly(self) -> None:
        """The application has the end of the rank or call, and tells the agent how many such there were."""
        self._sent = self._sent_before_direct + 1  # even if a finalizer has just had its start sent
        self._noted = self._journal.end = 0
        if self.phase == SERVING:
            self._unsent.clear()  # the call's start
        else:
            self.phase = NOT_BEGUN

    def say_before_end(self, request: object) -> None:
        """Have the next frame begin with a request of the current rank, whose start has been sent."""
        self._last_words.append(request)
        self._send_by = 0.0  # so that the rank's end does not reach the journal first

    def add(self, row: Row) -> None:
        """Take news of a service's call, which the next `enter` or `send` makes safe."""
        self._unsent.append(row)

    def flush(self) -> None:
        if self._unsent:
            self.send()

    def send(self, *requests: object) -> None:
        """Send the news, if there is any. `requests` follow it, and need a rank to be under way."""
        if not self._unsent and self.phase == NOT_BEGUN:
            return
        self._send_by = self._now() + self._batch_seconds
        report = make(Report, (self._sent, self._unsent, self.phase))
        send_blocking(self._socket, [*self._last_words, report, *requests])
        self._last_words.clear()
        self.frames_sent += 1
        self._sent += len(self._unsent)
        self._unsent = []
        self._noted = self._journal.end = 0
